"""What Dynamo knows of a graph's symbolic sizes, and the guards that rocmfx adds to that."""

from dataclasses import dataclass
from typing import Any

import sympy
from torch._guards import TracingContext
from torch.utils._sympy import functions

from rocmfx import _torch

_SYMPY = "Add Mul Pow Mod Max Min And Or Not Equality Unequality".split()  # noqa: SIM905
_SYMPY += ["LessThan", "StrictLessThan", "GreaterThan", "StrictGreaterThan"]

Tree = int | float | str | tuple[Any, ...]
"""A number, a symbol's name, or a function's module and name before its arguments."""


def _env() -> Any:
    return TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]


def depend_on_values() -> bool:
    """Whether any symbol stands for something that is not known until the graph runs."""
    known = _torch.first_values(_env())
    return any(x not in known for x in _env().var_to_range)


def described() -> list[str]:
    """All that comparing the sizes can depend on, their values in this call included."""
    guards = sorted(str(guard.expr) for guard in _env().guards)
    values = {symbol: float(x).hex() for symbol, x in _torch.first_values(_env()).items()}
    return [*guards, *_bounds(), *_lines(values)]


def _bounds() -> tuple[str, ...]:
    env = _env()
    return (
        *_lines(env.var_to_range),
        *_lines(env.replacements),
        f"{env.num_deferred_runtime_asserts}",
    )


def _lines(table: dict[Any, Any]) -> list[str]:
    return sorted(f"{symbol}: {value}" for symbol, value in table.items())


def count() -> int:
    return len(_env().guards)


@dataclass(frozen=True)
class Added:
    guards: tuple[Tree, ...]
    bounds: tuple[str, ...]
    """What was known of each symbol afterwards."""

    @staticmethod
    def since(start: int) -> "Added | None":
        """Those added since `count` gave `start`. None unless all can be built again."""
        expressions = [guard.expr for guard in _env().guards[start:]]
        trees = tuple(map(_tree, expressions))
        try:
            is_exact = list(map(_expression, trees)) == expressions and not depend_on_values()
        except (LookupError, TypeError):
            is_exact = False
        return Added(trees, _bounds()) if is_exact else None

    def install(self) -> bool:
        """Add them to the graph being compiled. False if that does not lead to the same bounds."""
        holds = all(_env().evaluate_expr(_expression(tree)) for tree in self.guards)
        return holds and _bounds() == self.bounds


def _tree(expression: Any) -> Tree:
    if expression.is_Symbol:
        return str(expression)
    if isinstance(expression, sympy.Integer):
        return int(expression)
    if isinstance(expression, sympy.Float):
        return float(expression)
    kind = type(expression)
    return kind.__module__.partition(".")[0], kind.__name__, *map(_tree, expression.args)


def _expression(tree: Tree) -> Any:
    if isinstance(tree, int):
        return sympy.Integer(tree)
    if isinstance(tree, float):
        return sympy.Float(tree)
    if isinstance(tree, str):
        return {str(symbol): symbol for symbol in _env().var_to_range}[tree]
    library, name, *arguments = tree
    kind = vars(functions if library == "torch" else sympy)[name]
    if not (name in _SYMPY or (library == "torch" and issubclass(kind, sympy.Basic))):
        raise LookupError(name)
    return kind(*map(_expression, arguments))
