"""A kernel's digest: of its class, and of every definition that the class reaches by name.

That takes in its launcher, device code and tile tables, wherever they are in `rocmfx/kernels/`, and
leaves out the rest of those files. The files are parsed and never run, so any checkout will do.
"""

import ast
import hashlib
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[2]

_FOLLOWED = ("rocmfx.kernels.", "rocmfx._triton.intrinsics.")
# These put kernels into graphs, and have no part in what any of them computes.
_NOT_FOLLOWED = tuple(f"rocmfx.kernels.{name}." for name in ("base", "ops", "registry"))
# These methods say when a kernel is used, and in which words.
_RULES = ("why_", "refusal", "is_relevant", "dynamic_sizes")

_DEFINITIONS = ast.FunctionDef, ast.ClassDef


class _Module(NamedTuple):
    imports: dict[str, list[str]]
    """The dotted paths that each imported name may stand for."""
    statements: dict[str, list[ast.stmt]]
    """The top-level statements that define or may change each name."""


class Sources:
    """The kernels' source in one checkout. Each file is read once."""

    def __init__(self, root: Path = ROOT) -> None:
        self._root = root
        self._modules: dict[str, _Module] = {}
        self._read: dict[str, tuple[str, set[str]]] = {}

    def digest(self, path: str) -> str:
        """The digest of a class, such as `rocmfx.kernels.router.triton_kernel.TritonRouter`."""
        if not (reached := self.reached(path)):
            raise LookupError(f"{path} is not defined in {self._root / 'rocmfx' / 'kernels'}")
        return hashlib.sha256(repr(sorted(reached.items())).encode()).hexdigest()[:16]

    def reached(self, path: str) -> dict[str, str]:
        """The normal form of each definition that counts towards that digest, by its path."""
        found, waiting = {}, list(self._definitions(path))
        while waiting:
            if (each := waiting.pop()) not in found:
                found[each], used = self._form_and_uses(each)
                waiting += used
        return found

    def _form_and_uses(self, path: str) -> tuple[str, set[str]]:
        if path not in self._read:
            home, _, name = path.rpartition(".")
            module = self._module(home)
            statements = module.statements[name]
            names = {dotted for statement in statements for dotted in _names(statement)}
            # Which library a name comes from counts too: `tl` and `gl` have the same functions.
            origins = {x: module.imports.get(x) for x in sorted(x.split(".")[0] for x in names)}
            used = {x for dotted in names for x in self._definitions(f"{home}.{dotted}")}
            self._read[path] = f"{_form(statements)} {origins}", used
        return self._read[path]

    def _definitions(self, path: str) -> Iterator[str]:
        """Where a dotted path is defined, through any imports. A module gives all its names."""
        if not _is_followed(path):
            return
        home, *rest = path.split(".")
        while rest and self._file(f"{home}.{rest[0]}"):
            home = f"{home}.{rest.pop(0)}"
        module = self._module(home)
        if not rest:
            yield from (f"{home}.{name}" for name in module.statements)
            return
        origins = module.imports.get(rest[0], [])
        if rest[0] in module.statements and all(map(_is_followed, origins)):
            yield f"{home}.{rest[0]}"
        for origin in origins:
            if (further := ".".join([origin, *rest[1:]])) != path:
                yield from self._definitions(further)

    def _file(self, module: str) -> Path | None:
        stem = self._root.joinpath(*module.split("."))
        return next(
            (x for x in (stem.with_suffix(".py"), stem / "__init__.py") if x.exists()), None
        )

    def _module(self, name: str) -> _Module:
        if name not in self._modules:
            file = self._file(name)
            self._modules[name] = _parse(file) if file else _Module({}, {})
        return self._modules[name]


def _is_followed(path: str) -> bool:
    return f"{path}.".startswith(_FOLLOWED) and not f"{path}.".startswith(_NOT_FOLLOWED)


def _parse(file: Path) -> _Module:
    tree = ast.parse(file.read_bytes(), file)
    imports, statements = defaultdict(list), defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            if node.level or node.names[0].name == "*":
                raise ValueError(f"{file}:{node.lineno}: import by full name, for the digests")
            for alias in node.names:
                imports[alias.asname or alias.name].append(f"{node.module}.{alias.name}")
        elif isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                imports[alias.asname or package].append(alias.name if alias.asname else package)
        elif isinstance(node, (ast.Module, *_DEFINITIONS)):
            node.body = [x for x in node.body if not (_is_text(x) or isinstance(x, ast.Pass))]
        if isinstance(node, ast.ClassDef):
            _drop_rules(node)
    for statement in tree.body:
        for name in _changed_by(statement):
            statements[name].append(statement)
    return _Module({name: sorted(set(x)) for name, x in imports.items()}, dict(statements))


def _is_text(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _drop_rules(cls: ast.ClassDef) -> None:
    """Remove its rules, unless another of its methods calls one."""
    rules = [x for x in cls.body if isinstance(x, ast.FunctionDef) and x.name.startswith(_RULES)]
    others = [x for x in cls.body if x not in rules]
    called = {name.split(".")[1] for x in others for name in _names(x) if name.startswith("self.")}
    if called.isdisjoint(rule.name for rule in rules):
        cls.body = others


def _changed_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, _DEFINITIONS):
        return {statement.name}
    changing: list[ast.AST] = [statement]  # a call or a loop may change whatever it names
    if isinstance(statement, ast.Assign):
        changing = list(statement.targets)
    elif isinstance(statement, ast.AnnAssign | ast.AugAssign):
        changing = [statement.target]
    nodes = [node for each in changing for node in ast.walk(each)]
    defined = {node.name for node in nodes if isinstance(node, _DEFINITIONS)}
    return defined | {node.id for node in nodes if isinstance(node, ast.Name)}


def _names(node: ast.AST) -> Iterator[str]:
    """Each name under `node` with the attributes that follow it, such as `tiles.TABLE.get`."""
    inner, attributes = node, ""
    while isinstance(inner, ast.Attribute):
        inner, attributes = inner.value, f".{inner.attr}{attributes}"
    if isinstance(inner, ast.Name):
        yield inner.id + attributes
    else:
        for child in ast.iter_child_nodes(node):
            yield from _names(child)


def _form(node: object) -> str:
    """`ast.dump`, but the same on every version of Python, each of which adds empty fields."""
    if isinstance(node, list):
        return f"[{','.join(map(_form, node))}]"
    if isinstance(node, ast.JoinedStr):  # some versions put empty strings between its parts
        return f"f{_form([x for x in node.values if getattr(x, 'value', None) != ''])}"
    if not isinstance(node, ast.AST):
        return ascii(node)
    fields = (f"{name}={_form(x)}" for name, x in ast.iter_fields(node) if x not in (None, []))
    return f"{type(node).__name__}({','.join(fields)})"
