"""Dumps: a folder for each graph, with its code on both sides of each pass, its report and a page.

No name from a model is ever part of a path.
"""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from torch import Tensor
from torch.fx import GraphModule, Node

from rocmfx import messages
from rocmfx.problems import dtype_name
from rocmfx.reporting import page
from rocmfx.reporting.decisions import Decision, Report


class Dump:
    """Does nothing without a folder."""

    def __init__(self, root: Path | None) -> None:
        self._root, self._files = root, dict[str, str]()
        self._steps: list[page.Step] = []
        self._marks: dict[str, Decision] = {}
        self._passes: dict[str, tuple[list[str], list[str]]] = {}

    def graph(self, name: str, module: GraphModule) -> None:
        if self._root:
            code = module.graph.python_code("self", verbose=True, include_stride=True)
            self._files[f"{name}.py"] = code.src.lstrip()

    @contextlib.contextmanager
    def around(self, pass_name: str, module: GraphModule) -> Iterator[None]:
        if not self._root:
            yield
            return
        if not self._passes:
            self._steps = [_step(node) for node in module.graph.nodes if node.op == "call_function"]
        start = f"{len(self._passes)}_{pass_name}"
        if start not in self._passes:  # neighbours with one name are shown as one pass
            start = f"{len(self._passes) + 1}_{pass_name}"
            self.graph(f"{start}_before", module)
        before = self._passes[start][0] if start in self._passes else _lines(module)
        yield
        self.graph(f"{start}_after", module)
        self._passes[start] = before, _lines(module)

    def mark(self, decision: Decision, nodes: Iterable[Node]) -> None:
        if self._root:
            self._marks |= {node.name: decision for node in nodes}

    def write(self, report: Report) -> None:
        if not self._root:
            return
        self._files["report.json"] = report.to_json()
        self._files["graph.html"] = page.render(self._steps, self._marks, self._passes, report)
        try:
            folder = _new_folder(self._root)
            for name, text in self._files.items():
                (folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")
        except (OSError, ValueError) as error:
            mend = "Set dump_dir to a folder that can be written."
            trouble = f"no dump was written to {self._root} ({messages.one_line(error)})"
            messages.warn_once("dump", f"{trouble}. {mend}")


def _op(node: Node) -> str:
    return str(getattr(getattr(node.target, "overloadpacket", node.target), "__name__", node.op))


def _step(node: Node) -> page.Step:
    value = node.meta.get("val")
    shape = f"{dtype_name(value.dtype)}{list(value.shape)}" if isinstance(value, Tensor) else ""
    operands = tuple(x.name for x in node.all_input_nodes)
    return page.Step(node.name, _op(node), node.meta.get("module", ""), shape, operands)


def _lines(module: GraphModule) -> list[str]:
    calls = (node for node in module.graph.nodes if node.op != "placeholder")
    return [f"{x} = {_op(x)}({', '.join(map(repr, [*x.args, *x.kwargs.values()]))})" for x in calls]


def _new_folder(root: Path) -> Path:
    """The next free number, which other graphs, processes and earlier runs may be taking too."""
    root.mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        with contextlib.suppress(FileExistsError):
            (folder := root / f"graph_{number}").mkdir()
            break
    return folder
