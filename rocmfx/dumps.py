"""Dumps: a folder for each graph, with its code on both sides of each pass, and its report.

No name from a model is ever part of a path.
"""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from torch.fx import GraphModule

from rocmfx import messages
from rocmfx.decisions import Report


class Dump:
    """Does nothing without a folder, or once writing has failed."""

    def __init__(self, root: Path | None) -> None:
        self._root, self._files, self._passes = root, dict[str, str](), 0

    def graph(self, name: str, module: GraphModule) -> None:
        if self._root:
            self._files[f"{name}.py"] = _code(module)

    @contextlib.contextmanager
    def around(self, pass_name: str, module: GraphModule) -> Iterator[None]:
        self._passes += 1
        self.graph(f"{self._passes}_{pass_name}_before", module)
        yield
        self.graph(f"{self._passes}_{pass_name}_after", module)

    def write(self, report: Report) -> None:
        if not self._root:
            return
        try:
            folder = _new_folder(self._root)
            for name, text in (self._files | {"report.json": report.to_json()}).items():
                (folder / name).write_text(text, encoding="utf-8", errors="backslashreplace")
        except (OSError, ValueError) as error:
            mend = "Set dump_dir to a folder that can be written."
            trouble = f"no dump was written to {self._root} ({messages.one_line(error)})"
            messages.warn_once("dump", f"{trouble}. {mend}")


def _code(module: GraphModule) -> str:
    return module.graph.python_code("self", verbose=True, include_stride=True).src.lstrip()


def _new_folder(root: Path) -> Path:
    """The next free number, which other graphs, processes and earlier runs may be taking too."""
    root.mkdir(parents=True, exist_ok=True)
    for number in itertools.count():
        with contextlib.suppress(FileExistsError):
            (folder := root / f"graph_{number}").mkdir()
            break
    return folder
