"""Our kernels for experts: which problems they take, and how they are called. See `product.py`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rocmfx import _torch, _triton
from rocmfx.kernels import base, codes
from rocmfx.kernels.base import Kernel, Tensors, Tile
from rocmfx.kernels.experts import launching
from rocmfx.kernels.experts.product import WIDEST_STRIDE
from rocmfx.kernels.experts.tiles import LEAST_STEP, layout_of, tiles
from rocmfx.problems.experts import Bank, Experts, RoutedLinear
from rocmfx.problems.linear_4bit import OUR_SCALE_MODE
from rocmfx.problems.mxfp4_quant import QUANTIZE
from rocmfx.problems.quant_8bit import WHOLE
from rocmfx.targets import Target

_MOST_EXPERTS = 4095  # each workgroup looks through them all
_MOST_CHOICES = 64  # the sum over them is unrolled
_MOST_SLOTS = 2**24
_MOST_QUANTISED = 2**28  # weights at a time, as each has copies in fp32 on the way to FP8


class TritonExperts(Kernel[Experts]):
    name = "triton.experts"
    uses_matrix_unit = True

    def refusal(self, problem: Experts, target: Target) -> str | None:
        if (k := problem.ids.shape[1]) > _MOST_CHOICES:
            return f"each token has {k} experts, which is over {_MOST_CHOICES}"
        if problem.up and len({_coding(x) for x in problem.banks[:2] if x.bits == 8}) > 1:
            return "its gate and up differ in their 8-bit formats, or in their blocks of scales"
        reason = base.why_not_half(problem.x.dtype)
        return reason or _why_not(problem.banks, problem.ids.numel(), target)

    def why_by_default(self, problem: Experts, target: Target) -> str:
        (tokens, k), experts = problem.ids.shape, problem.down.sizes[0]
        sent = f"each of M={tokens} tokens goes to {k} of {experts} experts"
        return f"{sent}, and it computes only those, in at most four launches"

    def tiles(self, problem: Experts, target: Target) -> Sequence[Tile]:
        experts = problem.down.sizes[0]
        return tiles(problem.ids.numel(), experts, layout_of(problem.banks), target, True)

    def pack(self, problem: Experts, target: Target) -> Tensors:
        return _quantised(problem.apart().banks, target)

    def apply(self, problem: Experts, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        return self._solve(problem, packs, target, tile, keeps=0)

    def why_not_trained(self, problem: Experts, target: Target) -> str | None:
        return None

    def apply_keeping(
        self, problem: Experts, wanted: tuple[bool, ...], packs: Tensors, target: Target, tile: Tile
    ) -> tuple[Tensors, Tensors]:
        results = self._solve(problem, packs, target, tile, keeps=1 + problem.has_up)
        return results[:1], (*results[1:], *packs)

    def _solve(
        self, problem: Experts, packs: Tensors, target: Target, tile: Tile, keeps: int
    ) -> Tensors:
        banks = with_packs(problem.apart().banks, packs)
        results = launching.experts(
            problem.x,
            ids=problem.live_ids(),
            shares=problem.shares,
            banks=launching.flat_banks(banks),
            blocks=launching.flat_blocks(banks),
            is_wide=problem.is_result_wide,
            keeps=keeps,
            activation=problem.gating.activation,
            numbers=launching.gating_numbers(problem.gating),
            interleaved=problem.gating.interleaved,
            wraps=problem.wraps,
            shares_scale_input=problem.shares_scale_input,
            target=target.key,
            tile=tile,
        )
        return tuple(results)


class TritonRoutedLinear(Kernel[RoutedLinear]):
    name = "triton.routed_linear"
    uses_matrix_unit = True

    def refusal(self, problem: RoutedLinear, target: Target) -> str | None:
        return base.why_not_half(problem.x.dtype) or _why_not([problem.bank], problem.slots, target)

    def why_not_by_default(self, problem: RoutedLinear, target: Target) -> str | None:
        if problem.ends is not None and target.warpgroups and problem.bank.bits == 16:
            return f"PyTorch has a grouped GEMM of its own for {target.name}"
        return None

    def why_by_default(self, problem: RoutedLinear, target: Target) -> str:
        sent = f"each of {problem.slots} rows goes to one of {problem.bank.sizes[0]} experts"
        return f"{sent}, and one launch multiplies them all, with no copy of a weight"

    def tiles(self, problem: RoutedLinear, target: Target) -> Sequence[Tile]:
        layout, has_ids = layout_of([problem.bank]), problem.ids is not None
        return tiles(problem.slots, problem.bank.sizes[0], layout, target, has_ids)

    def pack(self, problem: RoutedLinear, target: Target) -> Tensors:
        return _quantised([problem.bank], target)

    def apply(self, problem: RoutedLinear, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        banks = with_packs([problem.bank], packs)
        rows = launching.routed_linear(
            problem.x,
            bank=launching.flat_banks(banks),
            blocks=launching.flat_blocks(banks),
            ids=problem.ids,
            ends=problem.ends,
            target=target.key,
            tile=tile,
        )
        return (rows,)

    def why_not_trained(self, problem: RoutedLinear, target: Target) -> str | None:
        return None

    def apply_keeping(
        self,
        problem: RoutedLinear,
        wanted: tuple[bool, ...],
        packs: Tensors,
        target: Target,
        tile: Tile,
    ) -> tuple[Tensors, Tensors]:
        return self.apply(problem, packs, target, tile), packs


def why_too_old() -> str | None:
    """Triton 3.5 loses the constants in nested tuples, such as a bank's stride of 1."""
    return _triton.why_older_than((3, 6), "a kernel for experts")


def _why_not(banks: Sequence[Bank], slots: int, target: Target) -> str | None:
    if reason := base.why_not_gpu(target) or why_too_old() or base.why_no_matrix_product(target):
        return reason
    if (experts := banks[0].sizes[0]) > _MOST_EXPERTS:
        return f"there are {experts} experts, which is over {_MOST_EXPERTS}"
    if _torch.surely(slots > _MOST_SLOTS):
        return f"it has over {_MOST_SLOTS} rows, too many for one grid: split the batch"
    return next(filter(None, map(_why_unreadable, banks)), None)


def _why_unreadable(bank: Bank) -> str | None:
    if 0 in bank.sizes:
        return f"a weight is empty: its shape is {list(bank.sizes)}"
    strides = bank.weight.stride()
    if (depth := bank.block[1]) % LEAST_STEP:
        return f"its scales change every {depth} along K, not a multiple of {LEAST_STEP}"
    if (
        bank.bits == 4
        and not bank.quantisation
        and (strides[2] != 1 or strides[0] % 16 or strides[1] % 16)
    ):
        return f"the strides of the codes, {strides}, are not multiples of 16 and then 1"
    for tensor in (bank.weight, bank.scales):
        if tensor is not None and max(tensor.stride()[1:]) > WIDEST_STRIDE:
            return f"inside one expert, the strides {tensor.stride()[1:]} are over {WIDEST_STRIDE}"
    return None


def _coding(bank: Bank) -> tuple[object, ...]:
    return bank.quantisation, bank.weight.dtype, bank.block


def _quantised(banks: Sequence[Bank], target: Target) -> Tensors:
    """The codes and scales of each bank that `quantize` asks for. All others are read in place."""
    packs: list[Tensor] = []
    for bank in banks:
        if bank.quantisation == "mxfp4":
            packs += QUANTIZE(bank.weight, OUR_SCALE_MODE, False, False)
        elif bank.quantisation == "fp8":
            groups = bank.weight.split(max(_MOST_QUANTISED // bank.weight[0].numel(), 1))
            parts = zip(*(codes.quantized(group, target).tensors() for group in groups))
            packs += (torch.cat(each) if len(each) > 1 else each[0] for each in parts)
    return tuple(x.contiguous() for x in packs)


def with_packs(banks: Sequence[Bank], packs: Tensors) -> list[Bank]:
    packed, rows = iter(packs), (1, WHOLE)
    return [Bank(next(packed), next(packed), x.bias, rows) if x.quantisation else x for x in banks]
