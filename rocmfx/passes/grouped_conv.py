"""Convolutions in groups, with the pad before them and the BatchNorm and activation after."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.fx import Node

from rocmfx import _torch, strided
from rocmfx._torch import autograd, inductor
from rocmfx.options import Options
from rocmfx.passes import nodes
from rocmfx.passes.base import Match, NearMiss, Pass
from rocmfx.passes.nodes import aten, value
from rocmfx.problems.grouped_conv import GroupedConv, Pair

_TRANSPOSED = (
    aten.conv_transpose1d.default,
    aten.conv_transpose2d.input,
    aten.conv_transpose3d.input,
)
_CONVOLUTIONS = (
    *(aten.conv1d.default, aten.conv2d.default, aten.conv3d.default),
    *(aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding),
    *(aten.convolution.default, aten._convolution.default, aten._convolution_mode.default),
    *_TRANSPOSED,
)
_NORM_OPERANDS = {
    "mean": "running_mean",
    "variance": "running_var",
    "gamma": "weight",
    "beta": "bias",
}


@dataclass(frozen=True)
class _Chain:
    """A run of nodes around a convolution, and what it computes so far."""

    first: Node
    last: Node
    tensors: dict[str, Node]
    """By their names in `GroupedConv`, beginning with `x`."""
    stride: tuple[int, ...]
    padding: tuple[Pair, ...]
    dilation: tuple[int, ...]
    epilogue: dict[str, Any] = field(default_factory=dict)
    length: int = 1

    def then(self, node: Node, **changes: Any) -> "_Chain":
        return replace(self, last=node, length=self.length + 1, **changes)


def recognise(anchor: Node, options: Options) -> Iterator[Match]:
    given = nodes.arguments(anchor)
    if nodes.constant(given["groups"], "groups") == 1:
        return
    bare = _convolution(anchor, given)
    plain, whole = (_with_pad(chain, options) for chain in _with_epilogue(bare, options))
    channels_last = _runs_channels_last(whole, options)
    yield _match(whole, channels_last)
    if plain.length < whole.length and whole.last.meta.get(autograd.NEEDS_GRADIENT):
        yield _match(plain, channels_last)  # the backward kernels know no BatchNorm or activation
        whole = plain
    # Offering the bare convolution costs a second measurement, so only where it may be needed.
    if whole.length > 1 and _has_writes_within(whole):
        yield _match(bare, channels_last)


def _convolution(node: Node, given: dict[str, Any]) -> _Chain:
    taps = nodes.constant(value(given["weight"]).shape[2:], "the filter's size")
    if nodes.is_call(node, *_TRANSPOSED) or given.get("transposed"):
        raise NearMiss("it is a transposed convolution, which no kernel covers")
    if len(taps) > 2:
        raise NearMiss(f"it is a {len(taps)}-D convolution, and the kernels cover 1-D and 2-D")

    def per_axis(name: str) -> tuple[int, ...]:
        numbers = nodes.constant(given[name], name)
        return numbers * len(taps) if len(numbers) == 1 else numbers

    dilation = per_axis("dilation")
    if isinstance(given["padding"], str):
        totals = [d * (n - 1) * (given["padding"] == "same") for d, n in zip(dilation, taps)]
        padding = tuple((total // 2, total - total // 2) for total in totals)
    else:
        padding = tuple((amount, amount) for amount in per_axis("padding"))
    tensors = {"x": given["input"], "weight": given["weight"]}
    if given["bias"] is not None:
        tensors["bias"] = given["bias"]
    return _Chain(
        node, node, tensors, stride=per_axis("stride"), padding=padding, dilation=dilation
    )


def _with_pad(chain: _Chain, options: Options) -> _Chain:
    """Take in a pad with zeros. Any other pad stays in the graph, as the input."""
    pad = chain.tensors["x"]
    if not nodes.is_call(pad, aten.pad.default, aten.constant_pad_nd.default):
        return chain
    given = nodes.arguments(pad)
    amounts, axes = list(given["pad"]), len(chain.padding)
    is_zeros = given.get("mode", "constant") == "constant" and given["value"] in (None, 0)
    is_fixed = all(isinstance(amount, int) and amount >= 0 for amount in amounts)
    if not (is_zeros and is_fixed) or any(amounts[2 * axes :]) or nodes.excluding(pad, options):
        return chain
    amounts += [0] * 2 * axes
    added = [amounts[2 * axis : 2 * axis + 2] for axis in reversed(range(axes))]
    padding = tuple((a + c, b + d) for (a, b), (c, d) in zip(chain.padding, added))
    tensors = chain.tensors | {"x": nodes.operand(pad)}
    return replace(chain, first=pad, tensors=tensors, padding=padding, length=chain.length + 1)


def _with_epilogue(bare: _Chain, options: Options) -> tuple[_Chain, _Chain]:
    """The chain up to its BatchNorm and activation, and with them."""

    def reader(chain: _Chain) -> Node | None:
        node = nodes.sole_user(chain.last)
        is_next = node and node.args and node.args[0] is chain.last
        return node if node and is_next and not nodes.excluding(node, options) else None

    chain = bare
    while trimmed := _trimmed(chain, reader(chain)):
        chain = trimmed
    plain = chain
    chain = _normalised(chain, reader(chain)) or chain
    if (node := reader(chain)) and (name := nodes.activation(node)):
        chain = chain.then(node, epilogue=chain.epilogue | {"activation": name})
    # A result that is still a slice has gaps in its strides, which a new tensor would not have.
    before, after = (_torch.storages(value(each.last)) for each in (bare, chain))
    return (bare, bare) if plain is not bare and before == after else (plain, chain)


def _trimmed(chain: _Chain, node: Node | None) -> _Chain | None:
    """Causal filters pad both ends, then cut off the last outputs. That is just less padding."""
    if not nodes.is_call(node, aten.slice.Tensor):
        return None
    given, before = nodes.arguments(node), value(chain.last)
    axis = given["dim"] % before.dim() - before.dim()
    cut = before.shape[axis] - value(node).shape[axis]
    if given["start"] not in (None, 0) or given["step"] != 1 or _torch.is_symbolic(cut):
        return None
    padding = list(chain.padding)
    if cut := int(cut):
        if -axis > len(padding) or cut * chain.stride[axis] > padding[axis][1]:
            return None
        padding[axis] = padding[axis][0], padding[axis][1] - cut * chain.stride[axis]
    return chain.then(node, padding=tuple(padding))


def _normalised(chain: _Chain, node: Node | None) -> _Chain | None:
    if not nodes.is_call(node, aten.batch_norm.default):
        return None
    given = nodes.arguments(node)
    is_batched = value(node).dim() == len(chain.padding) + 2  # else axis 1 is not the channels
    if given["training"] or given["running_mean"] is None or not is_batched:
        return None
    operands = {
        ours: given[name] for ours, name in _NORM_OPERANDS.items() if given[name] is not None
    }
    epilogue = {"epsilon": float(nodes.constant(given["eps"], "eps"))}
    return chain.then(node, tensors=chain.tensors | operands, epilogue=epilogue)


def _has_writes_within(chain: _Chain) -> bool:
    node = chain.first
    while node is not chain.last:
        if _torch.operands_written(node):
            return True
        node = node.next
    return False


def _runs_channels_last(chain: _Chain, options: Options) -> bool:
    """Whether Inductor will hold these tensors channels last, though the trace does not."""
    x = value(chain.tensors["x"])
    if x.dim() != 4 or strided.has_channels_last(x) or any(map(_torch.is_symbolic, x.shape)):
        return False
    graph = chain.first.graph
    others = (graph.find_nodes(op="call_function", target=op, sort=False) for op in _CONVOLUTIONS)
    return inductor.chooses_channels_last(options.inductor or {}) and any(
        value(node).dim() == 4 and nodes.arguments(node)["groups"] == 1
        for node in itertools.chain.from_iterable(others)
    )


def _as_2d(tensor: Tensor, axes: int) -> Tensor:
    tensor = tensor.unsqueeze(0) if tensor.dim() == axes + 1 else tensor
    return tensor.unsqueeze(2) if axes == 1 else tensor


def _match(chain: _Chain, channels_last: bool) -> Match:
    names, axes, result = list(chain.tensors), len(chain.padding), value(chain.last)
    if len(dtypes := {value(chain.tensors[name]).dtype for name in ("x", "weight")}) > 1:
        raise NearMiss(f"its input and weight have different dtypes, {sorted(map(str, dtypes))}")
    constants: dict[str, Any] = chain.epilogue | {
        "stride": (1, *chain.stride)[-2:],
        "padding": ((0, 0), *chain.padding)[-2:],
        "dilation": (1, *chain.dilation)[-2:],
    }
    rank, order = result.dim(), _axis_order(result)
    channels_last |= rank == 4 and strided.has_channels_last(result)

    def describe(x: Tensor, weight: Tensor, *vectors: Tensor) -> GroupedConv:
        x = _as_2d(x, axes)
        if channels_last and not strided.has_channels_last(x):
            x = strided.relayout(x, strided.CHANNELS_LAST)
        fields: dict[str, Any] = constants | dict(zip(names[2:], vectors))
        return GroupedConv(x, _as_2d(weight, axes), **fields)

    def finish(results: Sequence[Tensor], *inputs: Tensor) -> tuple[Tensor]:
        y = results[0].squeeze(2) if axes == 1 else results[0]
        return (strided.relayout(y.squeeze(0) if y.dim() > rank else y, order),)

    inputs = tuple(chain.tensors.values())
    moved = channels_last and not strided.has_channels_last(result)
    return Match(inputs, (chain.last,), describe, finish, channels_last=moved)


def _axis_order(tensor: Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda axis: -_torch.hint(tensor.stride(axis)))


def _in_convolution(node: Node) -> int:
    """A transposed convolution applies its filters once for each input, and not for each output."""
    is_transposed = node.target in _TRANSPOSED or nodes.arguments(node).get("transposed")
    positions = nodes.shape(node.args[0] if is_transposed else node)
    return math.prod(positions) * math.prod(nodes.shape(node.args[1])[1:])


_COUNTED = [op.overloadpacket for op in _CONVOLUTIONS]

PASS = Pass("grouped_conv", _CONVOLUTIONS, recognise, dict.fromkeys(_COUNTED, _in_convolution))
