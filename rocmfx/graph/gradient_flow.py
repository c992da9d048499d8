"""Where gradients flow through a site, and whether one op in its place would keep them the same."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx._torch import autograd
from rocmfx.graph.capture import Captured
from rocmfx.graph.regions import Region
from rocmfx.passes.base import Match, NearMiss
from rocmfx.passes.nodes import name_of
from rocmfx.problems import Problem


def needs_gradients(match: Match, region: Region, captured: Captured) -> bool:
    """Whether any flow through the match. Raises `NearMiss` where only some do."""
    if not captured.trains:
        return False
    inside = region.nodes if any(map(autograd.is_recorded, match.outputs)) else ()
    steps = [x for x in (*inside, *region.late) if _may_matter(x, captured)]
    if len({autograd.is_recorded(x) for x in (*steps, min(match.outputs))}) > 1:
        raise NearMiss("gradients are on for only some of its steps")
    is_filled = any(map(_gives_gradient, match.writes))
    results = filter(_is_float, match.outputs)
    needs = {autograd.is_recorded(x) and (is_filled or _gives_gradient(x)) for x in results}
    if len(needs) > 1:
        raise NearMiss("only some of its results need gradients")
    if True in needs and not match.sees_through_detach:
        for node in region.nodes:
            if _is_float(node) and _may_matter(node, captured) and not _gives_gradient(node):
                raise NearMiss(f"{name_of(node)} stops a gradient part-way through")
    return True in needs


def wanted(
    describe: Callable[[Sequence[Any]], Problem],
    values: Sequence[Any],
    needed: Sequence[bool],
    captured: Captured,
) -> tuple[bool, ...]:
    """For each tensor of the problem, whether it is made from one of the `needed` values."""
    with _torch.faking(captured.fake_mode), autograd.recording():
        return tuple(x.requires_grad for x in describe(as_leaves(values, needed)).tensors())


def as_leaves(values: Sequence[Any], needed: Sequence[bool]) -> list[Any]:
    """The values with no history, and requiring gradients where they are `needed`."""
    pairs = zip(values, needed, strict=True)
    return [x.detach().requires_grad_(need) if isinstance(x, Tensor) else x for x, need in pairs]


def _gives_gradient(node: Node) -> bool:
    return node.meta.get(autograd.NEEDS_GRADIENT, False)


def _may_matter(node: Node, captured: Captured) -> bool:
    return any(map(captured.needs_gradient, _torch.operands_read(node)))


def _is_float(node: Node) -> bool:
    return isinstance(value := node.meta.get("val"), Tensor) and value.is_floating_point()
