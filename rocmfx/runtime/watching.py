"""Counting the writes to a weight. Any write clears the copy-on-write flag of its storage.

Nothing here takes a lock: `packs.py` holds its own around every call.
"""

import contextlib
import contextvars
import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from rocmfx._torch import holding, silent_writes, writes

# torch does not expect two threads to clear one flag at the same moment. So while there are other
# threads, the flag is set only on a weight that lies still, and only now and then.
_BURST, _SECONDS_BETWEEN = 8, 0.5
_GLANCES, _WARY_GLANCES, _SECONDS_BETWEEN_GLANCES = 4, 32, 1e-4
_SECONDS_OF_DOUBT = 0.5
_WORDS = 1024  # of 8 bytes, in each sum of a checksum

_is_sole_user = contextvars.ContextVar("is_sole_user", default=False)


@contextlib.contextmanager
def as_sole_user() -> Iterator[None]:
    """For a caller that knows that no other thread touches the weights."""
    with holding(_is_sole_user, True):
        yield


class Watch:
    """One storage's record. `on_free` is called just before the storage is freed."""

    def __init__(self, tensor: Tensor, on_free: Callable[[], None]) -> None:
        storage = tensor.untyped_storage()
        self.write_count = 0
        """One flag serves many packs, so the times that it was found clear are counted."""
        self.possible_writers = 0
        """The tensors on this storage when the flag was set, if another thread may have been
        writing through one. That write cleared the flag before it was set, and ends unseen."""
        self._storage, self._rested = weakref.ref(storage), 0.0
        self._checksum: Tensor | None = None
        self._doubted_until, self._holders, self._has_moved = 0.0, writes.holders(storage), False
        silent_writes.expose(storage.device, tensor.is_inference())
        weakref.finalize(storage, _free, storage.device, on_free).atexit = False
        storage.resize_ = functools.partial(_resize, self._storage)  # type: ignore[method-assign]

    def look(self, tensor: Tensor, before_counting: Callable[[], None]) -> None:
        """Count a write if there may have been one, and get ready to see the next."""
        is_first, now = not self.write_count, time.monotonic()
        is_flagged = writes.is_unwritten(tensor)
        if is_flagged and not (is_first or self.has_lost_a_writer() or self._has_changed(tensor)):
            return
        before_counting()
        self.write_count += 1
        is_alone = threading.active_count() == 1 or _is_sole_user.get()
        if not is_flagged and (is_alone or now >= self._rested):
            self._rested = max(self._rested, now - _BURST * _SECONDS_BETWEEN) + _SECONDS_BETWEEN
            self._rested = min(self._rested, now + _SECONDS_BETWEEN)
            if is_alone or is_first or self._lies_still(tensor):
                writes.watch(tensor)
                self._holders = writes.holders(tensor.untyped_storage())
        holders = writes.holders(tensor.untyped_storage())
        self.possible_writers = 0 if is_alone or holders == 1 else holders
        # A write that is still under way may also end with no trace but in the values: through an
        # alias that stays, or on an inference tensor, which has no version counter.
        is_doubted = not (is_first or is_alone) and (holders > 1 or tensor.is_inference())
        self._checksum = (
            _checksum(tensor) if is_doubted and not is_capturing(tensor.device) else None
        )
        self._doubted_until = now + _SECONDS_OF_DOUBT

    def _lies_still(self, tensor: Tensor) -> bool:
        """Whether other threads, given some turns, leave the tensor as it is."""
        if is_capturing(tensor.device):
            return False
        storage = tensor.untyped_storage()

        def glance() -> object:
            time.sleep(_SECONDS_BETWEEN_GLANCES)
            return writes.versions([tensor]), _checksum(tensor).tolist(), writes.holders(storage)

        # A thread in the middle of `weight.data.add_()` holds an alias, however slow its turn is.
        is_wary, first = self._has_moved or writes.holders(storage) > self._holders, glance()
        turns = range(_WARY_GLANCES if is_wary else _GLANCES)
        self._has_moved = any(glance() != first for _ in turns)
        return not self._has_moved

    @property
    def is_doubted(self) -> bool:
        """Whether the next call has to `look`, even if the flag is still set."""
        return self._checksum is not None

    def _has_changed(self, tensor: Tensor) -> bool:
        if self._checksum is None or is_capturing(tensor.device):
            return False
        is_last_look = time.monotonic() > self._doubted_until
        if not torch.equal(self._checksum, _checksum(tensor)):
            return True
        self._checksum = None if is_last_look else self._checksum
        return False

    def has_lost_a_writer(self) -> bool:
        """Whether one of the `possible_writers` has gone, as `weight.data` does after a write."""
        storage = self._storage() if self.possible_writers else None
        return storage is not None and writes.holders(storage) < self.possible_writers


def _checksum(tensor: Tensor) -> Tensor:
    """Sums over stretches of the tensor's whole storage. It only reads, and so keeps the flag."""
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    raw = tensor.detach().as_strided((length,), (1,), 0).view(torch.uint8)
    whole = len(raw) // (8 * _WORDS) * (8 * _WORDS)
    return torch.cat([raw[:whole].view(torch.int64).view(-1, _WORDS).sum(1), raw[whole:]]).cpu()


def is_capturing(device: torch.device) -> bool:
    """Whether work on this device is being recorded in a CUDA graph, and not run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def wait_for(device: torch.device) -> None:
    """Let every stream finish what it has been given."""
    if device.type == "cuda" and not is_capturing(device):
        torch.cuda.synchronize(device)


def _free(device: torch.device, on_free: Callable[[], None]) -> None:
    # The allocator ignores `record_stream` for flagged memory, and would hand it out while
    # another stream still reads it.
    wait_for(device)
    on_free()


def _resize(reference: Callable[[], Any], nbytes: int) -> Any:
    """Offloading frees a weight by resizing its storage, which does not pass the dispatcher."""
    storage = reference()
    wait_for(storage.device)
    storage.data_ptr()  # clears the flag
    return type(storage).resize_(storage, nbytes)
