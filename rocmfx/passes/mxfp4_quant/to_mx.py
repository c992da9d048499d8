"""torchao's `to_mx` for FP4, which reaches a graph as some sixty ops of bit twiddling.

The installed function is traced to make the pattern, and is first run on hard cases to prove that
it gives the bytes that we would. So no version number is trusted, and none is needed.
"""

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from rocmfx import _torch
from rocmfx.passes import nodes
from rocmfx.passes.base import NearMiss
from rocmfx.passes.mxfp4_quant.call import Call
from rocmfx.passes.nodes import aten
from rocmfx.problems.linear_4bit import Mxfp4Weight
from rocmfx.problems.mxfp4_quant import BLOCK, QUANTIZE, SCALE_MODES

MODULE = "torchao.prototype.mx_formats.mx_tensor"

_RESHAPES = (aten.reshape.default, aten.view.default)
_MOST_NODES = 120


def read(anchor: Node) -> Call | None:
    """The call whose block maximum is `anchor`. None if this is some other maximum."""
    size = nodes.operand(anchor)
    if MODULE not in sys.modules or not nodes.is_call(size, aten.abs.default):
        return None
    if not nodes.is_call(blocks := nodes.operand(size), *_RESHAPES):
        return None
    after = _descendants(anchor)
    if not any(getattr(x.meta.get("val"), "dtype", None) == torch.float8_e8m0fnu for x in after):
        return None
    if (block := nodes.value(blocks).shape[-1]) != BLOCK:
        raise NearMiss(f"its blocks have {block} elements, and MXFP4's have {BLOCK}")
    x = nodes.operand(blocks)
    value = nodes.value(x)
    shape = tuple(map(_torch.hint, value.shape))
    for mode in SCALE_MODES:
        if reason := why_unrecognised(mode):
            raise NearMiss(reason)
        if value.dtype not in (torch.bfloat16, torch.float32):
            break
        pattern = _pattern(mode, shape, value.dtype, value.device)
        pairs: dict[Node, Node] = {pattern.find_nodes(op="placeholder")[0]: x}
        scales, codes = _torch.tree_leaves(pattern.output_node().args)
        pairs[pattern.find_nodes(op="call_function", target=anchor.target)[0]] = anchor
        if all(_find(output, after, pairs) for output in (scales, codes)) and _is_whole(pairs):
            inside = frozenset(pairs.values()) - {x} | {size, blocks}
            return Call(x, {pairs[codes]: 0, pairs[scales]: 1}, inside, mode, like_torchao=True)
    raise NearMiss("it is not torchao's to_mx for FP4 in FLOOR, RCEIL or EVEN mode")


def _to_mx(x: Tensor, mode: str, *more: bool) -> tuple[Tensor, Tensor]:
    module = sys.modules[MODULE]
    their_mode = module.ScaleCalculationMode[mode.upper()]
    return module.to_mx(x, torch.float4_e2m1fn_x2, BLOCK, their_mode, *more)


def why_unrecognised(mode: str) -> str | None:
    """Why the installed torchao cannot be trusted to quantise in this mode as we do."""
    return _probe(getattr(sys.modules.get(MODULE), "to_mx", None), mode)


@functools.cache
def _probe(function: object, mode: str) -> str | None:
    with _torch.unset_fake_temporarily(), _torch.without_autocast(), torch.device("cpu"):
        # Every tie and each mode's threshold, from zero and subnormal blocks up to infinite ones.
        row = (torch.arange(BLOCK - 1) - 8) / 4
        peaks = torch.tensor([5.9, 6, 6.01, 6.9, 7, 7.9])
        blocks = torch.cat([row.expand(len(peaks), -1), peaks[:, None]], 1)
        x = blocks * torch.tensor([0, 2.0**-127, 2.0**-126, 1, 2.0**40, 2.0**126])[:, None, None]
        x = x.flatten(1)
        try:
            theirs = [y.view(torch.uint8) for y in reversed(_to_mx(x, mode))]
            swizzled = _to_mx(x, mode, True)[0].view(torch.uint8).flatten()
            theirs.append(Mxfp4Weight(theirs[0], swizzled, swizzled=True).plain_scales())
            codes, scales = QUANTIZE(x, mode, False, True)
            if all(map(torch.equal, theirs, (codes, scales, scales))):
                return None
        except Exception:  # its names or arguments have changed
            pass
    version = getattr(sys.modules.get("torchao"), "__version__", "of unknown version")
    return f"torchao {version} is not recognised: its to_mx does not give the bytes that 0.18 does"


@functools.lru_cache(64)
def _pattern(mode: str, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Graph:
    fake_mode = _torch.FakeTensorMode()
    with _torch.unset_fake_temporarily():
        with fake_mode:
            x = torch.empty(shape, dtype=dtype, device=device)
        return _torch.trace(lambda x: _to_mx(x, mode), fake_mode, [x]).graph


def _descendants(anchor: Node) -> list[Node]:
    """The nearest few, which is as far as one call reaches."""
    found = dict.fromkeys([anchor])
    frontier = [anchor]
    while frontier and len(found) < _MOST_NODES:
        node = min(frontier)
        frontier.remove(node)
        fresh = [user for user in node.users if user not in found]
        found |= dict.fromkeys(fresh)
        frontier += fresh
    return sorted(found)


def _find(output: Node, candidates: list[Node], pairs: dict[Node, Node]) -> bool:
    for candidate in candidates:
        if candidate.target == output.target and _unify(output, candidate, trial := dict(pairs)):
            pairs.update(trial)
            return True
    return False


def _unify(wanted: Any, found: Any, pairs: dict[Node, Node]) -> bool:
    """Whether `found` is computed just as `wanted` is, literals included. Extends `pairs`."""
    if isinstance(wanted, list | tuple):
        is_alike = isinstance(found, list | tuple) and len(found) == len(wanted)
        return is_alike and all(_unify(*pair, pairs) for pair in zip(wanted, found))
    if not isinstance(wanted, Node):
        is_tensor = isinstance(found, Node) and isinstance(nodes.value(found), Tensor)
        return not is_tensor and nodes.constant(found, "a literal") == wanted
    if wanted in pairs or not isinstance(found, Node):
        return pairs.get(wanted) is found
    pairs[wanted] = found
    return _is_same_step(wanted, found, pairs)


def _is_same_step(wanted: Node, found: Node, pairs: dict[Node, Node]) -> bool:
    if (wanted.op, wanted.target) != (found.op, found.target):
        return False
    if wanted.op == "get_attr":  # a literal's name holds its value
        return True
    if wanted.target in _RESHAPES:  # comparing the sizes themselves would pin symbolic ones
        is_alike = nodes.value(wanted).shape == tuple(map(_torch.hint, nodes.value(found).shape))
        return is_alike and _unify(wanted.args[0], found.args[0], pairs)
    ours, theirs = (list(nodes.arguments(node).values()) for node in (wanted, found))
    return _unify(ours, theirs, pairs)


def _is_whole(pairs: dict[Node, Node]) -> bool:
    """The maximum is computed alike too, and steps keep their order, as some work in place."""
    anchor = next(node for node in pairs if node.target is aten.amax.default)
    if not _is_same_step(anchor, pairs[anchor], pairs):
        return False
    steps = [pairs[node] for node in _steps(pairs)]
    return steps == sorted(steps)


def _steps(pairs: dict[Node, Node]) -> Iterator[Node]:
    return (x for x in sorted(pairs) if x.op == "call_function" and not _torch.is_view(x))
