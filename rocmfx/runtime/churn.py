"""Telling when a graph's weights are repacked so often that their packs cannot pay."""

import contextlib
import contextvars
import weakref
from collections.abc import Iterator, Sequence

import torch

from rocmfx._torch import holding

_MOST_OWED = 16  # repacks
# A repack moves each weight about six times, and a pack saves part of one read.
_CALLS_TO_REPAY = 64

_is_excused = contextvars.ContextVar("is_excused", default=False)


@contextlib.contextmanager
def excused() -> Iterator[None]:
    """Count nothing, while graphs that read the same weights take turns to be timed."""
    with holding(_is_excused, True):
        yield


class Churn:
    """One graph's account: each repack is a debt, which calls that need none repay."""

    def __init__(self) -> None:
        self.calls = 0
        """Since the last repack."""
        self.storages = weakref.WeakSet[torch.UntypedStorage]()
        """Of every call's weights. Blocks that share the graph each bring their own."""
        self._owed, self._most_held = 0.0, 0

    def is_too_much(self, storages: Sequence[torch.UntypedStorage], is_repack: bool) -> bool:
        """Count a call whose packs were not at hand. A further block's first is no repack."""
        self.storages.update(storages)
        is_further = len(self.storages) > self._most_held
        self._most_held = max(self._most_held, len(self.storages))
        self.calls += not is_repack
        if is_further or not is_repack or _is_excused.get():
            return False
        share = len(set(storages)) / len(self.storages)
        self._owed = max(self._owed - share * self.calls / _CALLS_TO_REPAY, 0) + share
        self.calls = 0
        return self._owed >= _MOST_OWED
