"""Packs: copies derived from weights, which follow them.

Each call checks the weights that it was really given, and repacks in place where one may have
been written to. `watching.py` sees the writes.
"""

import functools
import math
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from rocmfx import _torch, messages, strided
from rocmfx._torch import writes
from rocmfx._torch.each_call import glance
from rocmfx.runtime import watching
from rocmfx.runtime.churn import Churn
from rocmfx.runtime.watching import Watch

Tensors = tuple[Tensor, ...]

IN_TRAINING = "its weight is being trained, so is not packed"
GIVEN_UP = "its weight had to be repacked too often, so is no longer packed"
_CAPTURED_STALE = (
    "a CUDA graph was captured before the packed weights were up to date, so every replay packs "
    "them. Results are right but slow: call the model once before capturing it."
)
_CHURNING = (
    "weights are being repacked on every call or nearly so, because something writes to, moves or "
    "takes the address of them. Results are right but slow: set max_packed_bytes=0."
)
_PADDING = 512  # bytes of a storage that may lie unused


@dataclass(frozen=True)
class Recipe:
    key: str
    """Equal for recipes that give the same result, so that graphs share their packs."""
    make: Callable[..., Tensors] = field(compare=False)
    nbytes: int = 0
    """What its packs count against the budget."""


@dataclass
class _Pack:
    tensors: Tensors
    recipe: Recipe
    stamp: object = None
    """Its weights' counts of writes and version counters, when it was made."""
    versions: object = None
    """Those counters alone, which `refresh` does not forget."""
    sources: list[Callable[[], Tensor | None]] = field(default_factory=list)
    is_captured: bool = False


_lock = threading.RLock()
_watches: dict[int, Watch] = {}  # by the id of a storage, for as long as it lives
_packs: dict[tuple[Any, ...], _Pack] = {}
_ruled_out = weakref.WeakKeyDictionary[torch.UntypedStorage, str]()
_trained = weakref.WeakSet[torch.UntypedStorage]()
_given_up = weakref.WeakSet[torch.UntypedStorage]()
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


def note_training(weight: Tensor) -> None:
    """Keep a weight from being packed while it requires gradients, as between training steps."""
    _trained.update(part.untyped_storage() for part in _torch.inner_tensors(weight))


def give_up(weights: Iterable[Tensor]) -> None:
    """Keep these from being packed for speed, for as long as their storages live."""
    _given_up.update(part.untyped_storage() for part in _parts(list(weights)))


def why_unwatchable(weight: Tensor) -> str | None:
    for part in _torch.inner_tensors(weight):
        if weight.requires_grad and part.untyped_storage() in _trained:
            return f"{IN_TRAINING}: to serve it, call requires_grad_(False)"
        if reason := _ruled_out.get(part.untyped_storage()):
            return reason
        if part.untyped_storage().nbytes() > strided.footprint(part) + _PADDING:
            # The flag is the storage's, so reading a neighbour would look like a write.
            return "its weight is a slice of a larger buffer, so is not packed: clone it"
        # Trying sets the flag, which is not safe under a thread that writes.
        is_known = id(storage := part.untyped_storage()) in _watches and storage.resizable()
        if not (is_known or writes.is_unwritten(part) or writes.can_watch(part)):
            return (
                "its weight is memory-mapped, shared or owned by NumPy, "
                "so a packed copy could go stale: clone it"
            )
        if storage in _given_up:
            return GIVEN_UP
    return None


def total_bytes() -> int:
    with _lock:
        return sum(tensor.nbytes for pack in list(_packs.values()) for tensor in pack.tensors)


def exists(recipe: Recipe, weights: Sequence[Tensor]) -> bool:
    return _key(recipe, _parts(weights)) in _packs


def packed(recipe: Recipe, weights: Sequence[Tensor]) -> Tensors:
    """`recipe.make(*weights)`, computed again only if a weight may have changed."""
    parts = _parts(weights)
    device, key = parts[0].device, _key(recipe, parts)
    with _lock:
        stamp = [_look(part).write_count for part in parts], writes.versions(parts)
        if (pack := _packs.get(key)) is not None and pack.stamp == stamp:
            pack.is_captured |= watching.is_capturing(device)
            return pack.tensors
        if watching.is_capturing(device):  # the work will not be done until that graph is replayed
            messages.warn_once("capture", _CAPTURED_STALE)
            return _make(recipe, weights)
        if pack is None:
            pack = _Pack(_make(recipe, weights), recipe)
        else:
            watching.wait_for(device)  # for the write, and for calls that still read the pack
            _repack(pack, weights, pack.versions != stamp[1])
        if device.type == "cuda":  # the next call may come on another stream
            torch.cuda.current_stream(device).synchronize()
        pack.stamp, pack.sources, _packs[key] = stamp, list(map(_reference, weights)), pack
        pack.versions = stamp[1]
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
    """Return a function that frees the packs made from now on. Any still needed is made again."""
    with _lock:
        before = set(_packs)

    return lambda: _discard(
        key for key, pack in list(_packs.items()) if key not in before and not pack.is_captured
    )


def free_memory() -> None:
    """Free every pack that only buys speed, unless a user's CUDA graph may hold its address."""
    with _lock:
        _free_spare(dict(_packs))


@dataclass(frozen=True)
class _Found:
    """One call's packs, which serve the next if its weights are at the same addresses."""

    tensors: Tensors
    versions: list[int]
    unsettled: list[Watch]
    """Those with possible writers. There are seldom any."""


class Lookup:
    """The packs of one compiled graph, found on each call from the weights in its arguments."""

    def __init__(
        self,
        wanted: Sequence[tuple[Recipe, Sequence[int]]],
        example: Sequence[Any],
        limit: float = math.inf,
        retire: Callable[[], bool] | None = None,
    ) -> None:
        """`wanted` gives each recipe its weights' positions. All packs must fit in `limit`.

        If they are made again too often, it warns, unless `retire()` says that no more calls will
        come. They are then freed, and no later graph packs those weights.
        """
        self._wanted, self._limit, self._retire = wanted, limit, retire
        positions = sorted({position for _, sources in wanted for position in sources})
        self._weights = _torch.picker(positions)
        self._has_wrappers = any(_parts([x])[0] is not x for x in self._weights(example))
        self._known: dict[tuple[object, ...], _Found] = {}
        self._churn = Churn()
        _lookups.add(self)

    def __call__(self, args: Sequence[Any]) -> Tensors:
        # This runs for every weight on every call, so the loops stay inside `map`.
        parts = _parts(self._weights(args)) if self._has_wrappers else self._weights(args)
        device, addresses, is_unwritten, versions = glance(parts)
        is_capturing = watching.is_capturing(device)
        known = self._known.get(addresses) if is_unwritten and not is_capturing else None
        is_current = known and known.versions == versions
        if known and is_current and not any(map(Watch.has_lost_a_writer, known.unsettled)):
            self._churn.calls += 1
            return known.tensors
        with _lock:
            calls = [(recipe, [args[i] for i in sources]) for recipe, sources in self._wanted]
            needed = sum(recipe.nbytes for recipe, weights in calls if not exists(recipe, weights))
            if needed and total_bytes() + needed > self._limit:  # as when many blocks share a graph
                raise OverBudget
            try:
                tensors = tuple(tensor for call in calls for tensor in packed(*call))
            except Exception as error:
                raise Failed(error) from error
            storages = [part.untyped_storage() for part in parts]
            watches = [_watches[id(storage)] for storage in storages]
            unsettled = [watch for watch in watches if watch.possible_writers]
            if not (is_capturing or any(watch.is_doubted for watch in watches)):
                self._known[addresses] = _Found(tensors, versions, unsettled)
            if self._churn.is_too_much(storages, is_repack=not (is_unwritten or is_capturing)):
                self._give_up()
        return tensors

    def _give_up(self) -> None:
        owned = _owned_by(set(map(id, self._churn.storages)))
        # A user's CUDA graph may rely on these calls to bring its packs up to date.
        is_captured = any(pack.is_captured for pack in owned.values())
        if is_captured or not (self._retire and self._retire()):
            return messages.warn_once("repacking", _CHURNING)
        _given_up.update(self._churn.storages)
        _free_spare(owned)


def _parts(weights: Sequence[Tensor]) -> list[Tensor]:
    return [part for weight in weights for part in _torch.inner_tensors(weight)]


def _key(recipe: Recipe, parts: Sequence[Tensor]) -> tuple[Any, ...]:
    places = (
        (id(x.untyped_storage()), x.storage_offset(), x.shape, x.stride(), x.dtype) for x in parts
    )
    return recipe.key, *places


def _owned_by(ids: set[int]) -> dict[tuple[Any, ...], _Pack]:
    """The packs that are made from any of the storages with these ids."""
    return {key: x for key, x in list(_packs.items()) if any(y[0] in ids for y in key[1:])}


def _reference(weight: Tensor) -> Callable[[], Tensor | None]:
    """A function that gives the weight while it lives. A weakref would break `swap_tensors`."""
    if not _torch.is_plain(weight):
        return weakref.ref(weight)
    storage, empty = weakref.ref(weight.untyped_storage()), weight.new_empty(0).detach()
    geometry = weight.storage_offset(), weight.shape, weight.stride()
    return lambda: (
        None if (alive := storage()) is None else empty.new_empty(0).set_(alive, *geometry)
    )


def _make(recipe: Recipe, weights: Sequence[Tensor]) -> Tensors:
    with torch.inference_mode(False), torch.no_grad(), _torch.without_autocast():
        # From copies, since a kernel that reads a weight clears its flag just as a write does.
        return tuple(recipe.make(*map(strided.copy_of, weights)))


def _repack(pack: _Pack, weights: Sequence[Tensor], is_noticed: bool) -> None:
    """Make a pack again in its own memory, because CUDA graphs hold the address.

    A backward pass that has yet to read it complains only if autograd has noticed the write.
    """
    for kept, fresh in zip(pack.tensors, _make(pack.recipe, weights)):
        (kept if is_noticed else kept.data).copy_(fresh)


def _look(tensor: Tensor) -> Watch:
    """Bring the count of a tensor's writes up to date."""
    storage = tensor.untyped_storage()
    if (watch := _watches.get(id(storage))) is None:
        watch = _watches[id(storage)] = Watch(tensor, functools.partial(_release, id(storage)))
    # Other threads read the lookups and the flag without the lock, so those are forgotten first.
    watch.look(tensor, before_counting=_forget_lookups)
    return watch


def _release(storage_id: int) -> None:
    """Free the packs of a storage that is going."""
    with _lock:
        del _watches[storage_id]
        _discard(_owned_by({storage_id}))


def _free_spare(packs: dict[tuple[Any, ...], _Pack]) -> None:
    spare = {key: x for key, x in packs.items() if x.recipe.nbytes and not x.is_captured}
    for device in {pack.tensors[0].device for pack in spare.values()}:
        watching.wait_for(device)
    _discard(spare)


def _discard(keys: Iterable[tuple[Any, ...]]) -> None:
    with _lock:
        for key in list(keys):
            _packs.pop(key, None)
        _forget_lookups()


def _forget_lookups() -> None:
    for lookup in list(_lookups):
        lookup._known.clear()
