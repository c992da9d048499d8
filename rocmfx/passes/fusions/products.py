"""The parts around a product of few rows: the norm before it, adapters, and residual adds."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes import nodes, reading
from rocmfx.passes.base import LeftAlone, Match
from rocmfx.passes.fusions import adapters, norms, sums
from rocmfx.passes.fusions.adapters import FoundAdapter
from rocmfx.passes.fusions.norms import FoundNorm
from rocmfx.passes.fusions.sums import FoundBranch
from rocmfx.passes.linear_spelling import gating
from rocmfx.passes.nodes import value
from rocmfx.passes.reading import Inputs, Values
from rocmfx.problems import HALVES, Problem
from rocmfx.problems.parts import Branch, Joined

MOST_ROWS = 16
"""Every workgroup repeats the norm, so beyond a decoding step's rows it is better left apart."""


@dataclass(frozen=True)
class _Parts:
    outputs: tuple[Node, ...]
    """Of the product, after these parts."""
    branch: FoundBranch | None = None
    norm: FoundNorm | None = None
    adapters: tuple[FoundAdapter | None, ...] = ()
    activation: dict[str, Any] = field(default_factory=dict)
    """The problem's fields for what follows the adapters."""
    adds: tuple[sums.Add, ...] = ()

    @property
    def nodes(self) -> tuple[Node, ...]:
        branch = self.branch
        found = branch and branch.norm, branch, self.norm, *self.adapters, *self.adds
        return tuple(each.node for each in found if each)


def offering(match: Match, is_bare: bool = True) -> Match:
    """The match of a product, with its offers.

    Its first input is x, which its problem takes as `[M, K]` with the leading axes flattened. Its
    outputs are `[M, N]` with those axes restored. The problem has the field `joined`. If it
    `is_bare`, its outputs are those of its weights, and it has `activation` and `gated` unset.
    """
    return replace(match, joins=lambda taken: _offers(match, is_bare, taken))


def _offers(match: Match, is_bare: bool, taken: Collection[Node]) -> Iterator[Match | LeftAlone]:
    x = match.inputs[0]
    if math.prod(nodes.shape(x)[:-1]) > MOST_ROWS or value(x).dim() == 0:
        return
    left: list[LeftAlone] = []
    whole = _Parts(match.outputs)
    if is_bare and value(x).dtype in HALVES:
        whole = _with_adapters(whole, x, taken, left)
    if len(whole.outputs) == 1:
        adds = tuple(sums.after(whole.outputs[0], taken))
        whole = replace(whole, adds=adds, outputs=(adds[-1].node,) if adds else whole.outputs)
    if value(x).dtype in HALVES:
        whole = _with_norm(whole, match, taken, left)
    yield from left
    if any(map(_torch.is_symbolic, (n for y in (x, *match.outputs) for n in value(y).shape))):
        reason = "its sizes vary, and it joins only at few rows: compile with dynamic=False"
        yield from (LeftAlone(node, reason) for node in whole.nodes)
        return
    smaller = [whole, replace(whole, branch=None), replace(whole, branch=None, norm=None)]
    if whole.norm:  # it may be what follows the product that cannot join
        alone = _with_norm(_Parts(match.outputs), match, taken, [])
        smaller += alone, replace(alone, branch=None)
    for parts in {each.nodes: each for each in smaller if each.nodes}.values():
        yield _grown(match, parts)


def _with_adapters(
    parts: _Parts, x: Node, taken: Collection[Node], left: list[LeftAlone]
) -> _Parts:
    read = [adapters.read(y, x, taken) for y in parts.outputs]
    left += (each for each in read if isinstance(each, LeftAlone))
    found = tuple(each if isinstance(each, FoundAdapter) else None for each in read)
    if not any(found):
        return parts
    outputs = tuple(each.node if each else y for each, y in zip(found, parts.outputs))
    parts = replace(parts, adapters=found, outputs=outputs)
    ends = (sums.onward(y)[0] for y in outputs)  # bitsandbytes ends with a cast that does nothing
    if len(outputs) == 2 and (gate := gating(*ends)):
        return replace(parts, outputs=gate[:1], activation={"activation": gate[1], "gated": True})
    user = nodes.sole_user(outputs[0]) if len(outputs) == 1 else None
    if user and (name := nodes.activation(user)):
        return replace(parts, outputs=(user,), activation={"activation": name})
    return parts


def _with_norm(
    parts: _Parts, match: Match, taken: Collection[Node], left: list[LeftAlone]
) -> _Parts:
    x = match.inputs[0]
    norm = norms.read(source := sums.source(x))
    if not isinstance(norm, FoundNorm):
        left += [norm] if norm else []
        return parts
    steps = norm.steps_to(x)
    starts = {*steps, *match.inputs, *(y.other for y in parts.adds)}
    inside = steps | norms.between(parts.outputs, starts)
    steps |= {y for y in inside if sums.source(y) is source}  # the siblings' own views of it
    readers = (norms.other_reader(steps, inside), *(y.node for y in parts.adds if y.other in steps))
    if reader := next(filter(None, readers), None):
        left.append(LeftAlone(source, f"the norm is also {reading.use_by(reader)}"))
        return parts
    weights = (y.weight for each in parts.adapters if each for y in (each.down, each.up))
    if any(sums.source(y) is source for y in (*match.inputs[1:], *weights)):
        left.append(LeftAlone(source, "the norm is also used as a weight or a bias"))
        return parts
    branch = sums.before(norm.x, taken)
    if isinstance(branch, LeftAlone):
        left.append(branch)
        branch = None
    if branch and any(each.other is branch.node for each in parts.adds):
        branch = None  # the epilogue would read what this very launch writes
    return replace(parts, norm=norm, branch=branch)


def _grown(match: Match, parts: _Parts) -> Match:
    branch, norm = parts.branch, parts.norm
    # An adapter may read x through other views than the product does.
    x = sums.source(match.inputs[0]) if parts.adapters else match.inputs[0]
    x = branch.x if branch else norm.x if norm else x
    inputs, count = Inputs([x, *match.inputs[1:]]), len(match.inputs)
    x_shape, shapes = nodes.shape(match.inputs[0]), [nodes.shape(y) for y in parts.outputs]
    describe_joined = _reader(parts, inputs)

    def own(values: Values) -> list[Any]:
        return [values[0].reshape(x_shape), *values[1:count]]

    def describe(*values: Any) -> Problem:
        problem: Any = match.describe(*own(values))
        return replace(problem, joined=describe_joined(values), **parts.activation)

    def finish(results: Sequence[Tensor], *values: Any) -> tuple[Tensor, ...]:
        return tuple(y.reshape(shape) for y, shape in zip(results, shapes, strict=True))

    shapes += [nodes.shape(branch.node)] if branch else []
    return replace(
        match,
        inputs=tuple(inputs.nodes),
        outputs=(*parts.outputs, *([branch.node] if branch else [])),
        describe=describe,
        finish=finish,
        joined=parts.nodes,
    )


def _reader(parts: _Parts, inputs: Inputs) -> Callable[[Values], Joined]:
    branch = parts.branch
    residual = branch and inputs.read(branch.residual)
    inner, outer = (x and x.reader(inputs) for x in (branch and branch.norm, parts.norm))
    updates = [each and each.reader(inputs) for each in parts.adapters]
    others = [inputs.read(each.other) for each in parts.adds]

    def describe(values: Values) -> Joined:
        def rows(read: Callable[[Values], Tensor]) -> Tensor:
            return (tensor := read(values)).reshape(-1, tensor.shape[-1])

        return Joined(
            branch=Branch(rows(residual), inner(values) if inner else None) if residual else None,
            norm=outer(values) if outer else None,
            adapters=tuple(read(values) if read else None for read in updates),
            residuals=tuple(map(rows, others)),
        )

    return describe
