"""Packs: copies derived from weights, which follow them.

A weight's storage carries torch's copy-on-write flag, which any write clears. Each call checks
the flags of the weights that it was really given, and repacks in place where one is gone.
"""

import functools
import math
import operator
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rocmfx import _torch, messages, strided
from rocmfx._torch import foreach, writes

Tensors = tuple[Tensor, ...]

_CALLS_BEFORE_WARNING = 16
_PADDING = 512  # bytes of a storage that may lie unused


@dataclass(frozen=True)
class Recipe:
    key: str
    """Equal for recipes that give the same result, so that graphs share their packs."""
    make: Callable[..., Tensors] = field(compare=False)
    nbytes: int = 0
    """What its packs count against the budget."""


@dataclass
class _Watched:
    write_count: int = 0
    """How often the flag was found cleared. One flag serves many packs, so it is counted."""
    packs: set[tuple[Any, ...]] = field(default_factory=set)


@dataclass
class _Pack:
    tensors: Tensors
    stamp: object
    recipe: Recipe
    sources: list[Callable[[], Tensor | None]]


_lock = threading.RLock()
_watched: dict[int, _Watched] = {}  # by the id of a storage, for as long as it lives
_packs: dict[tuple[Any, ...], _Pack] = {}
_ruled_out = weakref.WeakKeyDictionary[torch.UntypedStorage, str]()
_lookups: weakref.WeakSet["Lookup"] = weakref.WeakSet()


class OverBudget(Exception):
    """A call's weights have no packs yet, and there is no room for them."""


class Failed(Exception):
    """Making a call's packs raised `error`. The graph itself has not run."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


def rule_out(weight: Tensor, reason: str) -> None:
    """Make `why_unwatchable` give this reason, for as long as the weight's storage lives."""
    for part in _torch.inner_tensors(weight):
        _ruled_out[part.untyped_storage()] = reason


def why_unwatchable(weight: Tensor) -> str | None:
    for part in _torch.inner_tensors(weight):
        if reason := _ruled_out.get(part.untyped_storage()):
            return reason
        if part.untyped_storage().nbytes() > strided.footprint(part) + _PADDING:
            # The flag is the storage's, so reading a neighbour would look like a write.
            return "its weight is a slice of a larger buffer, so is not packed: clone it"
        is_known = id(part.untyped_storage()) in _watched
        if not (_watch(part) if is_known else writes.can_watch(part)):
            return (
                "its weight is memory-mapped, shared or owned by NumPy, "
                "so a packed copy could go stale: clone it"
            )
    return None


def total_bytes() -> int:
    with _lock:
        return sum(tensor.nbytes for pack in list(_packs.values()) for tensor in pack.tensors)


def exists(recipe: Recipe, weights: Sequence[Tensor]) -> bool:
    return _key(recipe, _parts(weights)) in _packs


def packed(recipe: Recipe, weights: Sequence[Tensor]) -> Tensors:
    """`recipe.make(*weights)`, computed again only if a weight may have changed."""
    parts = _parts(weights)
    with _lock:
        watching = [_watch(part) for part in parts]
        records = [_watched[id(part.untyped_storage())] for part in parts]
        stamp = [record.write_count for record in records], writes.versions(parts)
        key = _key(recipe, parts)
        if (pack := _packs.get(key)) is None:
            if parts[0].is_cuda:
                foreach.expose_writes()
            pack = _packs[key] = _Pack(_make(recipe, weights), stamp, recipe, [])
            for record in records:
                record.packs.add(key)
        elif pack.stamp != stamp or not all(watching):
            _repack(pack, weights)
        else:
            return pack.tensors
        pack.sources = list(map(_reference, weights))
        # A recipe that launches a kernel clears the flag just by reading.
        watching = [_watch(part) for part in parts]
        pack.stamp = [record.write_count for record in records], writes.versions(parts)
        return pack.tensors


def refresh() -> None:
    """Repack every weight now, in place.

    Needed only after a write that torch cannot see (through a pointer or NumPy view taken
    earlier, or by another process), and between changing weights and replaying a CUDA graph
    that you captured yourself.
    """
    with _lock:
        for key, pack in list(_packs.items()):
            pack.stamp = None
            weights = [weight for source in pack.sources if (weight := source()) is not None]
            if len(weights) == len(pack.sources) and _key(pack.recipe, _parts(weights)) == key:
                packed(pack.recipe, weights)
        _forget_lookups()


def checkpoint() -> Callable[[], None]:
    """A function that frees the packs made from now on. Any that is needed is made again."""
    with _lock:
        before = set(_packs)

    def discard() -> None:
        with _lock:
            for key in _packs.keys() - before:
                del _packs[key]
            _forget_lookups()

    return discard


class Lookup:
    """The packs of one compiled graph, found on each call from the weights in its arguments."""

    def __init__(
        self,
        wanted: Sequence[tuple[Recipe, Sequence[int]]],
        example: Sequence[Any],
        limit: float = math.inf,
    ) -> None:
        """`wanted` gives each recipe its weights' positions. All packs must fit in `limit`."""
        self._wanted, self._limit = wanted, limit
        positions = sorted({position for _, sources in wanted for position in sources})
        self._weights = picker(positions)
        self._has_wrappers = not all(map(_torch.is_plain, self._weights(example)))
        self._known: dict[tuple[object, ...], tuple[list[int], Tensors]] = {}
        self._misses = 0
        _lookups.add(self)

    def __call__(self, args: Sequence[Any]) -> Tensors:
        # This runs for every weight on every call, so the loops stay inside `map`.
        parts = _parts(self._weights(args)) if self._has_wrappers else self._weights(args)
        addresses = writes.addresses(parts)
        known = self._known.get(addresses)
        if known and all(map(writes.is_unwritten, parts)) and known[0] == writes.versions(parts):
            self._misses = 0
            return known[1]
        with _lock:
            calls = [(recipe, [args[i] for i in sources]) for recipe, sources in self._wanted]
            needed = sum(recipe.nbytes for recipe, weights in calls if not exists(recipe, weights))
            if needed and total_bytes() + needed > self._limit:  # as when many blocks share a graph
                raise OverBudget
            stale = not all(map(writes.is_unwritten, parts))
            try:
                tensors = tuple(tensor for call in calls for tensor in packed(*call))
            except Exception as error:
                raise Failed(error) from error
            self._known[addresses] = writes.versions(parts), tensors
        self._misses += stale
        if self._misses == _CALLS_BEFORE_WARNING:
            messages.warn_once(
                "repacking",
                "weights are being repacked on every call, because something writes to, moves or "
                "takes the address of them. Results are right but slow: set max_packed_bytes=0.",
            )
        return tensors


def picker(positions: Sequence[int]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`operator.itemgetter`, but always giving a sequence."""
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return lambda items: [items[position] for position in positions]


def _parts(weights: Sequence[Tensor]) -> list[Tensor]:
    return [part for weight in weights for part in _torch.inner_tensors(weight)]


def _key(recipe: Recipe, parts: Sequence[Tensor]) -> tuple[Any, ...]:
    places = (
        (id(x.untyped_storage()), x.storage_offset(), x.shape, x.stride(), x.dtype) for x in parts
    )
    return recipe.key, *places


def _reference(weight: Tensor) -> Callable[[], Tensor | None]:
    """A way back to a weight while it lives. A weakref to it would break `swap_tensors`."""
    if not _torch.is_plain(weight):
        return weakref.ref(weight)
    storage, empty = weakref.ref(weight.untyped_storage()), weight.new_empty(0).detach()
    geometry = weight.storage_offset(), weight.shape, weight.stride()
    return lambda: (
        None if (alive := storage()) is None else empty.new_empty(0).set_(alive, *geometry)
    )


def _make(recipe: Recipe, weights: Sequence[Tensor]) -> Tensors:
    with torch.inference_mode(False), torch.no_grad(), _torch.without_autocast():
        sources = _torch.storages(weights)
        made = recipe.make(*(weight.detach() for weight in weights))
        # A view of its weight would keep that alive for ever.
        return tuple(x.clone() if _torch.storages(x) & sources else x for x in made)


def _repack(pack: _Pack, weights: Sequence[Tensor]) -> None:
    """In place, because CUDA graphs hold the address."""
    for kept, fresh in zip(pack.tensors, _make(pack.recipe, weights)):
        kept.copy_(fresh)


def _watch(tensor: Tensor) -> bool:
    """Count a write if there may have been one, and be ready to see the next."""
    storage = tensor.untyped_storage()
    with _lock:
        if (record := _watched.get(id(storage))) is None:
            record = _watched[id(storage)] = _Watched()
            weakref.finalize(storage, _release, id(storage), tensor.device).atexit = False
            storage.resize_ = functools.partial(_resize, weakref.ref(storage))  # type: ignore[method-assign]
        elif writes.is_unwritten(tensor):
            return True
        record.write_count += 1
        if record.packs:
            _forget_lookups()
        return writes.watch(tensor)


def _release(storage_id: int, device: torch.device) -> None:
    """Runs just before a watched storage is freed."""
    _finish_reads(device)
    with _lock:
        for key in _watched.pop(storage_id).packs:
            _packs.pop(key, None)
        _forget_lookups()


def _resize(reference: Callable[[], Any], nbytes: int) -> Any:
    """Offloading frees a weight by resizing its storage, which torch 2.14 botches if flagged."""
    storage = reference()
    _finish_reads(storage.device)
    storage.data_ptr()  # clears the flag
    return type(storage).resize_(storage, nbytes)


def _finish_reads(device: torch.device) -> None:
    # The allocator ignores `record_stream` for flagged memory, and would hand it out while
    # another stream still reads it.
    if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize(device)


def _forget_lookups() -> None:
    for lookup in list(_lookups):
        lookup._known.clear()
