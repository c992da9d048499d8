"""The symbols in dynamic sizes, and other values that they may take."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from rocmfx import _torch


def symbols_in(sizes: Iterable[Any]) -> set[Any]:
    return {x for size in sizes if _torch.is_symbolic(size) for x in size.node.expr.free_symbols}


class Symbols:
    """Those in some tensors' shapes. Nothing here adds a guard."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        sizes = [n for tensor in tensors for n in tensor.shape if _torch.is_symbolic(n)]
        self._env: Any = sizes[0].node.shape_env if sizes else None
        found = sorted(symbols_in(sizes), key=str)
        known = _torch.first_values(self._env) if self._env else {}
        self.values: dict[Any, int] = {x: int(known[x]) for x in found if x in known}
        """In the call being compiled."""

    def allow(self, changed: dict[Any, int]) -> bool:
        """Whether the graph being compiled would also serve a call with these values."""
        if not all(value in self._env.var_to_range[x] for x, value in changed.items()):
            return False
        values = _torch.first_values(self._env) | changed
        # A symbol that was found equal to another is no longer free, and follows that one.
        values |= {x: same.xreplace(values) for x, same in self._env.replacements.items()}
        guards = (guard.expr for guard in self._env.guards)
        return not any(
            guard.subs(values) == False  # noqa: E712 (it may be neither)
            for guard in guards
            if not guard.free_symbols.isdisjoint(changed)
        )
