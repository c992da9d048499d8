"""Tensors to measure a site on, without running the model. They are valid, and they are varied.

A value is the real one if that is cheap to get and would show up a wrong kernel. So weights and
masks, on which speed may depend, are real, and activations are random. Integers are computed by
the graph's own ops, from random activations where need be, so they mean what real ones do.
"""

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx import _torch, strided
from rocmfx.graph import regions
from rocmfx.graph.capture import Captured
from rocmfx.graph.sites import Site
from rocmfx.passes import nodes
from rocmfx.problems import Fills, Problem, values
from rocmfx.problems.values import Fill
from rocmfx.selection import indices, memory, readings

_MOST_STEPS = 200
_NUMBERS = int, float, torch.SymInt, torch.SymFloat, torch.SymBool
_COSTLY = ("linear", "matmul", "mm", "conv", "einsum", "attention")


class NoSample(Exception):
    """There are no values that are known to be valid. The message is the reason."""


def samples(site: Site, arguments: Sequence[Node], case: str | None = None) -> list[Any]:
    """A value for each of the region's arguments, in one of the problem's hard cases or none.

    Those that the site writes to are never the user's own.
    """
    for keeps_indices in (True, False):  # real ones may be out of range at another size
        found = site.disposable([*map(_Sampler(site, case, keeps_indices).value, arguments)])
        with contextlib.suppress(indices.OutOfRange):
            indices.run_checked(site.region.nodes, dict(zip(arguments, found)), [], site.captured)
            return found
    raise NoSample("no indices that are in range could be found to check it on")


def masks_of(site: Site) -> list[Node]:
    """The inputs that the problem's masks may be made from."""
    return _inputs_behind(site, site.problem.masks())


def hidden_share(mask: Node, captured: Captured) -> float | None:
    """`readings.hidden_share` of a mask, if its real value is cheap to get."""
    if (real := _real(mask, captured)) is None or not real.numel():
        return None
    share = readings.hidden_share(real)
    with _torch.assuming({}):
        steps = _cheap_steps(mask, captured)
        module, sources = regions.extract(captured.module, _sources(mask, steps), steps, [mask])
    written = [x for x in sources if any(writer in steps for writer in captured.writers_of(x))]
    positions = (tuple(captured.positions[x] for x in each) for each in (sources, written))
    captured.readings.append(readings.MaskValues(module, next(positions), next(positions), share))
    return share


def _inputs_behind(site: Site, tensors: Collection[Tensor]) -> list[Node]:
    """The inputs that these tensors of the problem are views of, or else may be computed from."""

    def viewed(by: Collection[Tensor]) -> list[Node]:
        return [x for x in inputs if _torch.storages(nodes.value(x)) & _torch.storages(list(by))]

    inputs = [x for x in site.inputs if isinstance(nodes.value(x), Tensor)]
    if all(viewed([tensor]) for tensor in tensors):
        return viewed(tensors)
    others = viewed([x for x in site.problem.tensors() if not any(x is y for y in tensors)])
    return [x for x in inputs if x not in others]


class _Sampler:
    def __init__(self, site: Site, case: str | None, keeps_indices: bool) -> None:
        self.site, self.captured, self.keeps_indices = site, site.captured, keeps_indices
        self.masks, self.bounds = masks_of(site), indices.bounds(site.region.nodes)
        self.valid = self._by_input(lambda problem: problem.samples())
        self.forced = self._by_input(lambda problem: problem.hard_cases()[case]) if case else {}
        self._made: dict[Node, Tensor] = {}

    def _by_input(self, ask: Callable[[Problem], Fills]) -> dict[Node, Fill]:
        sized = self.site.sized  # so that the problem's answer holds no symbolic size
        fakes = dict(zip(map(id, sized.tensors()), self.site.problem.tensors()))
        pairs = ((fakes[id(tensor)], fill) for tensor, fill in ask(sized))
        return {node: fill for fake, fill in pairs for node in _inputs_behind(self.site, [fake])}

    def value(self, node: Node) -> Any:
        if not isinstance(nodes.value(node), Tensor):
            return _torch.hint(nodes.value(node))
        if node not in self._made:
            self._made[node] = self._make(node)
        return self._made[node]

    def _make(self, node: Node) -> Tensor:
        if fill := self.forced.get(node):
            return self._random(node, fill)
        is_index = indices.is_index(nodes.value(node)) and node not in self.masks
        if self.keeps_indices or not (is_index and (node in self.bounds or node in self.valid)):
            for make in (self._real, self._computed) if is_index else (self._real,):
                if (tensor := make(node)) is not None and self._is_telling(node, tensor):
                    return tensor
        if fill := self.valid.get(node):
            return self._random(node, fill)
        if not is_index:
            return self._random(node, values.anything)
        if self.bounds.get(node):
            return self._random(node, values.indices(self.bounds[node]))
        raise NoSample(
            "one of its integer operands has no values that are both valid and varied, "
            "so it cannot be checked: warm up with typical inputs"
        )

    def _real(self, node: Node) -> Tensor | None:
        return _real(node, self.captured)

    def _computed(self, node: Node) -> Tensor | None:
        """By the cheap steps that lead to it, from samples of whatever those read."""
        steps = _cheap_steps(node, self.captured)
        try:
            return _evaluated(node, steps, self._source, self.captured) if node in steps else None
        except NoSample:
            return None

    def _source(self, node: Node) -> Tensor:
        """A constant integer is of no use by itself, but what is computed from it may be."""
        real = self._real(node) if indices.is_index(nodes.value(node)) else None
        return self.value(node) if real is None else real

    def _is_telling(self, node: Node, tensor: Tensor) -> bool:
        """False for values on which a wrong kernel could look right, as those of a warm-up."""
        if not _torch.is_plain(tensor) or tensor.is_complex() or tensor.dtype == torch.bool:
            return True
        if not tensor.numel() or (node in self.masks and not tensor.is_floating_point()):
            return True
        is_byte = tensor.element_size() == 1
        numbers = tensor.view(torch.int8) if is_byte else tensor
        low, high = numbers.amin().item(), numbers.amax().item()
        if is_byte and tensor.dtype not in (torch.uint8, torch.float8_e8m0fnu):
            return low < 0 < high
        is_constant = tensor.numel() == 1 or nodes.is_weight(node)
        return low < high or (
            is_constant and low == high and (low != 0 or indices.is_index(tensor))
        )

    def _random(self, node: Node, fill: Fill) -> Tensor:
        fake = nodes.value(node)
        if not _torch.is_plain(fake):
            raise NoSample(f"a {type(fake).__name__} cannot be made up to check it on")
        like = strided.on_meta(fake)
        start = like.storage_offset() % 256  # which keeps its alignment
        length = int(start + strided.footprint(like) // like.element_size())
        flat = torch.empty(length, dtype=like.dtype, device=fake.device)
        distinct = [size if step else min(size, 1) for size, step in zip(like.shape, like.stride())]
        generator = torch.Generator(fake.device).manual_seed(length + len(self._made))
        fill(flat.as_strided(distinct, like.stride(), start), generator)
        return flat.as_strided(like.shape, like.stride(), start)


def _real(node: Node, captured: Captured) -> Tensor | None:
    """Its value in the call being compiled, if that is cheap and has the shape now assumed."""
    shape = nodes.shape(node)
    with _torch.assuming({}):
        if nodes.shape(node) != shape:
            return None
        steps = _cheap_steps(node, captured)
        is_whole = all(
            x in steps for each in (node, *steps) for x in _writers(each, node, captured)
        )
        known = () if captured.is_a_piece else captured.inputs
        if is_whole and all(x in known for x in _sources(node, steps)):
            return _evaluated(node, steps, captured.inputs.__getitem__, captured)
        return None


def _sources(node: Node, steps: Sequence[Node]) -> list[Node]:
    """The tensors that `steps` need in order to give the node's value."""
    read = dict.fromkeys([node, *(x for step in steps for x in step.all_input_nodes)])
    return [x for x in read if x not in steps and not isinstance(x.meta.get("val"), _NUMBERS)]


def _evaluated(
    node: Node, steps: Sequence[Node], source: Callable[[Node], Any], captured: Captured
) -> Tensor | None:
    """The node's value by `steps`. None if they cannot be run here, or not in the memory to spare.

    Inductor may never store what they do, such as the integers behind a mask.
    """
    sources, fake = _sources(node, steps), nodes.value(node)
    written = [x for x in sources if any(writer in steps for writer in captured.writers_of(x))]
    nbytes = sum(memory.sizes_of([*written, *(x for x in steps if not _torch.is_view(x))]))
    if nbytes and nbytes > memory.scratch_bytes(fake.device):
        return None
    if not all(isinstance(x.meta.get("val"), Tensor) for x in sources):
        return None
    given = {x: strided.copy_of(source(x)) if x in written else source(x).detach() for x in sources}
    try:
        (tensor,) = indices.run_checked(steps, given, [node], captured)
    except (indices.OutOfRange, RuntimeError):  # such as a step that counts on autocast
        return None
    return tensor if tensor.dtype == fake.dtype else None


def _cheap_steps(node: Node, captured: Captured) -> list[Node]:
    """The calls that lead to the node's value, back to those that are costly or too far off."""

    def needs(step: Node) -> list[Node]:
        tensors = [x for x in step.all_input_nodes if not _torch.is_symbolic(x.meta.get("val"))]
        return tensors + _writers(step, node, captured)

    found, pending = set[Node](), [node]
    for step in pending:  # the nearest first
        if step not in found and len(found) < _MOST_STEPS:
            if step in captured.inputs:
                pending += _writers(step, node, captured)
            elif _is_cheap(step):
                found.add(step)
                pending += needs(step)
    return sorted(found)


def _writers(step: Node, until: Node, captured: Captured) -> list[Node]:
    return [writer for writer in captured.writers_of(step) if not until < writer]


def _is_cheap(node: Node) -> bool:
    if (op := _torch.op_of(node)) is None:
        return _torch.is_pure(node)
    is_costly = any(word in op.name() for word in _COSTLY)
    return op.namespace == "aten" and not is_costly and not _torch.is_random(node)
