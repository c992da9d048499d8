"""Mixtures of experts. A *slot* is one of a token's choices, so T tokens have T * k of them."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from rocmfx.problems import Fills, Problem, values
from rocmfx.problems.corners import cut, kept
from rocmfx.problems.linear_8bit import FORMATS
from rocmfx.problems.quant_8bit import WHOLE
from rocmfx.problems.values import Fill

Bounds = tuple[float, float]
UNBOUNDED: Bounds = -math.inf, math.inf
Quantisation = Literal["mxfp4", "fp8"]


@dataclass(frozen=True, eq=False)
class Bank(Problem):
    """A Linear layer for each expert."""

    weight: Tensor
    """`[E, N, K]` in 16 bits or as 8-bit codes, with any strides. Or MXFP4's `[E, N, K / 2]`."""
    scales: Tensor | None = None
    """For 8-bit codes, floats `[E, blocks, blocks]`. For MXFP4, uint8 `[E, N, K / 32]`."""
    bias: Tensor | None = None
    """`[E, N]`."""
    block: tuple[int, int] = (WHOLE, WHOLE)
    """The outputs and inputs whose 8-bit codes share a scale, as in `Weight8bit`."""
    skipped: int = 0
    """The outputs that the first blocks lack, as where up starts in the gate's last block."""
    quantisation: Quantisation | None = None
    """`weight` is in 16 bits, and stands for this quantisation of it. FP8 has a scale a row."""

    @property
    def sizes(self) -> tuple[int, int, int]:
        """E, N and K."""
        experts, outputs, depth = self.weight.shape
        return experts, outputs, 2 * depth if self.weight.dtype == torch.uint8 else depth

    @property
    def bits(self) -> int:
        """Of a weight, as kernels read it."""
        if self.quantisation == "fp8" or self.weight.dtype in FORMATS:
            return 8
        return 4 if self.quantisation or self.scales is not None else 16

    def outputs(self, start: int, stop: int) -> "Bank":
        """The same layers with only these outputs."""
        if self.scales is None or self.bits != 8:
            return self.map(lambda x: x[:, start:stop])
        part = replace(self, scales=None).map(lambda x: x[:, start:stop])
        if (height := self.block[0]) == WHOLE:
            return replace(part, scales=self.scales)
        first, skipped = divmod(start + self.skipped, height)
        scales = self.scales[:, first : -(-(stop + self.skipped) // height)]
        return replace(part, scales=scales, skipped=skipped)

    def samples(self) -> Fills:
        fill = values.small_scales if self.bits == 8 else values.scale_bytes
        return [] if self.scales is None else [(self.scales, fill)]


class Gating(NamedTuple):
    """`clamp(activation(clamp(gate, before)), after) * (clamp(up, up_bounds) + up_offset)`."""

    activation: str = "none"
    """A name in `kernels.activations`."""
    slope: float = 1.0
    """Makes "silu" into `x * sigmoid(slope * x)`."""
    before: Bounds = UNBOUNDED
    after: Bounds = UNBOUNDED
    up_bounds: Bounds = UNBOUNDED
    up_offset: float = 0.0
    interleaved: bool = False
    """One bank holds both: its even outputs are the gate, and its odd ones up."""


@dataclass(frozen=True, eq=False)
class Experts(Problem):
    """For each token, the sum over its slots of `share * down(gating(gate(x), up(x)))`: `[T, H]`.

    A slot whose id is no expert's adds nothing, whatever its share.
    """

    x: Tensor
    """`[T, K]`."""
    ids: Tensor
    """int32 or int64 `[T, k]`."""
    shares: Tensor
    """`[T, k]`: the router's weights."""
    gate: Bank
    up: Bank | None
    """None where the gate's bank holds it too, or the experts have only an activation."""
    down: Bank
    gating: Gating
    mask: Tensor | None = None
    """bool `[T, k]`: more slots that add nothing or, unless `mask_drops`, the others."""
    mask_drops: bool = True
    wraps: bool = False
    """Negative ids count from the end, as in indexing."""
    are_ids_top_k: bool = False
    """Each token's ids are surely different, and all experts'."""
    shares_scale_input: bool = False
    """The share multiplies `x`, and not the expert's result."""
    is_result_wide: bool = False
    """The result is in fp32, and not in the dtype of `x`."""
    is_grouped: bool = False
    """The graph's own products are grouped ones, which do no needless work."""
    gate_half: int | None = None
    """One 16-bit bank holds both: this half of its outputs, 0 or 1, is the gate, and the other up.

    As two slices they would have two gradients, which autograd would copy into one.
    """

    @property
    def has_up(self) -> bool:
        return self.up is not None or self.gating.interleaved or self.gate_half is not None

    @property
    def banks(self) -> list[Bank]:
        return [bank for bank in (self.gate, self.up, self.down) if bank]

    def apart(self) -> "Experts":
        """The same problem, with a bank for each half if the gate's holds both."""
        if self.gate_half is None:
            return self
        inner = self.down.sizes[2]
        halves = self.gate.outputs(0, inner), self.gate.outputs(inner, 2 * inner)
        gate, up = halves[::-1] if self.gate_half else halves
        return replace(self, gate=gate, up=up, gate_half=None)

    def live_ids(self) -> Tensor:
        """The ids, with E in the slots that the mask drops."""
        if self.mask is None:
            return self.ids
        return self.ids.masked_fill(
            self.mask if self.mask_drops else ~self.mask, self.down.sizes[0]
        )

    def lengths(self) -> list[Any]:
        return [self.x.shape[0]]

    def samples(self) -> Fills:
        even = _routing(self.down.sizes[0], self.ids.shape[1])
        return [(self.ids, even), *(fill for bank in self.banks for fill in bank.samples())]

    def hard_cases(self) -> dict[str, Fills]:
        return _skewed(self.ids, self.down.sizes[0])

    def corner(self, parts: int, last: bool) -> "Experts":
        if parts == 1:
            return self
        (tokens, k), experts = self.ids.shape, self.down.sizes[0]
        count = [min(*kept([tokens], parts), max(experts // (parts * k), 1))]
        used, ids = _renumbered(cut(self.live_ids(), count, last), experts, self.wraps)
        return replace(
            self,
            x=cut(self.x, count, last),
            ids=ids,
            shares=cut(self.shares, count, last),
            gate=_only(self.gate, used),
            up=self.up and _only(self.up, used),
            down=_only(self.down, used),
            mask=None,
            wraps=False,
        )


@dataclass(frozen=True, eq=False)
class RoutedLinear(Problem):
    """One product by itself: each slot's row through its expert's layer, `[slots, N]`.

    Either `ids` or `ends` says whose each slot is. A slot that is no expert's gives zeros.
    """

    x: Tensor
    """`[T, K]`."""
    bank: Bank
    ids: Tensor | None = None
    """`[T, k]`. Negative ones count from the end."""
    ends: Tensor | None = None
    """`[E]`: each row is a slot, and expert e has those from `ends[e - 1]` up to `ends[e]`."""

    @property
    def slots(self) -> int:
        return self.x.shape[0] if self.ids is None else self.ids.numel()

    def slot_ids(self) -> Tensor:
        """`[T, k]`, whichever way they were given."""
        if self.ends is None:
            assert self.ids is not None
            return self.ids
        rows = torch.arange(len(self.x), dtype=self.ends.dtype, device=self.x.device)
        return torch.searchsorted(self.ends.contiguous(), rows, right=True)[:, None]

    def lengths(self) -> list[Any]:
        return [self.x.shape[0]]

    def samples(self) -> Fills:
        if self.ends is not None:
            return [(self.ends, _partition(len(self.x))), *self.bank.samples()]
        assert self.ids is not None
        return [(self.ids, _routing(self.bank.sizes[0], self.ids.shape[1])), *self.bank.samples()]

    def hard_cases(self) -> dict[str, Fills]:
        if self.ends is not None:
            return {_SKEWED: [(self.ends, lambda tensor, _: tensor.fill_(len(self.x)))]}
        assert self.ids is not None
        return _skewed(self.ids, self.bank.sizes[0])

    def corner(self, parts: int, last: bool) -> "RoutedLinear":
        if parts == 1:
            return self
        ids, (experts, outputs, _) = self.slot_ids(), self.bank.sizes
        count = kept([len(ids)], parts)
        used, ids = _renumbered(cut(ids, count, last), experts, wraps=True)
        (width,) = kept([outputs], parts)
        bank = self.bank.outputs(*((outputs - width, outputs) if last else (0, width)))
        return RoutedLinear(cut(self.x, count, last), _only(bank, used), ids)


_SKEWED = "every token on the same experts"


def _only(bank: Bank, experts: Tensor) -> Bank:
    def chosen(x: Tensor) -> Tensor:  # torch 2.9 cannot index FP8 on a CPU
        return x.view(torch.uint8)[experts].view(x.dtype) if x.element_size() == 1 else x[experts]

    return bank.map(chosen)


def _routing(experts: int, k: int) -> Fill:
    """Even, with k different experts for each token if there are as many."""

    def fill(tensor: Tensor, generator: torch.Generator) -> None:
        scores = torch.rand(tensor.numel() // k, experts, generator=generator, device=tensor.device)
        ranked = scores.argsort(1).repeat(1, -(-k // experts))
        tensor.copy_(ranked[:, :k].reshape(tensor.shape))

    return fill


def _skewed(ids: Tensor, experts: int) -> dict[str, Fills]:
    def fill(tensor: Tensor, generator: torch.Generator) -> None:
        slots = torch.arange(tensor.numel(), device=tensor.device)
        tensor.copy_((experts - 1 - slots % ids.shape[1] % experts).view(tensor.shape))

    return {_SKEWED: [(ids, fill)]} if len(ids) > 1 else {}


def _partition(rows: int) -> Fill:
    def fill(tensor: Tensor, generator: torch.Generator) -> None:
        tensor.copy_(tensor.random_(rows + 1, generator=generator).sort().values)
        tensor[-1] = rows

    return fill


def _renumbered(ids: Tensor, experts: int, wraps: bool) -> tuple[Tensor, Tensor]:
    """The experts that `ids` may name, and `ids` as positions among those."""
    ids = torch.where(ids < 0, ids + experts, ids) if wraps else ids
    used, positions = ids.clamp(0, experts - 1).unique(return_inverse=True)
    return used, positions.masked_fill((ids < 0) | (ids >= experts), len(used))
