"""aiter's GEMMs on 8-bit inputs and weights: FP8 on a preshuffled copy, and INT8 where it lies.

They check little. They read any FP8 as the GPU's own, and scales through bare pointers, so e4m3fn
is converted for gfx942, and a scale that covers several rows is repeated for each.
"""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from rocmfx.kernels import aiter_library, codes
from rocmfx.kernels.aiter_base import AiterKernel, Variant
from rocmfx.kernels.base import Tensors, Tile, dtype_name
from rocmfx.kernels.linear import aiter_hipblaslt, layout
from rocmfx.kernels.linear.reference import activated
from rocmfx.kernels.linear_8bit import aiter_gemms, operands
from rocmfx.kernels.linear_8bit.examples import BLOCKS, ROWS, random_linear_8bit
from rocmfx.kernels.linear_8bit.operands import by_row
from rocmfx.problems import HALVES
from rocmfx.problems.linear_8bit import Linear8bit, Weight8bit
from rocmfx.targets import Target

_BLOCK = BLOCKS[0]
_ONLY_IF_FASTER = "it is taken only where it is timed as the fastest"


@dataclass(frozen=True)
class _Variant(Variant[Linear8bit]):
    """Each GEMM is one module, with kernels for each dtype of the result."""

    format: torch.dtype
    block: tuple[int, int]
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{codes.format_name(self.format)} to {dtype_name(self.dtype)}"

    def cases(self, device: torch.device) -> Iterator[tuple[Linear8bit, Tile]]:
        kind = self.format, self.block, self.format
        for rows, depth, bias in ((1, 2048, False), (37, 512, True), (300, 2048, True)):
            yield random_linear_8bit(device, rows, [512], depth, *kind, bias, self.dtype), ()


class _AiterGemm(AiterKernel[Linear8bit]):
    architectures: ClassVar[tuple[str, ...]] = ("gfx942", "gfx950")
    is_int8: ClassVar[bool] = False
    block: ClassVar[tuple[int, int]] = ROWS
    """Of the weight's scales, as aiter reads them."""

    def is_relevant(self, problem: Linear8bit, target: Target) -> bool:
        x, weight = operands.formats(problem, target)
        has_blocks = bool(operands.block_depths(problem))
        is_like = (weight == torch.int8, has_blocks) == (self.is_int8, self.block != ROWS)
        return target.name in self.architectures and x is not None and is_like

    def refusal(self, problem: Linear8bit, target: Target) -> str | None:
        if target.name not in self.architectures:
            return f"it runs on {' and '.join(self.architectures)}, not {target.name}"
        if problem.dtype not in HALVES:
            return f"it gives bf16 or fp16, not {dtype_name(problem.dtype)}"
        if not (problem.depth and all(problem.widths)):
            return "a weight is empty"
        return (
            self._why_not_format(problem, target)
            or self._why_not_scales(problem)
            or self._why_no_fit(problem)
        )

    def _why_not_format(self, problem: Linear8bit, target: Target) -> str | None:
        x, weight = operands.formats(problem, target)
        if x is None:
            return "it would have to round the 16-bit input to 8 bits"
        taken = {torch.int8} if self.is_int8 else {torch.float8_e4m3fn, codes.own_format(target)}
        if other := next((each for each in (x, weight) if each not in taken), None):
            names = " or ".join(sorted(map(codes.format_name, taken)))
            return f"on {target.name} it takes {names}, not {codes.format_name(other)}"
        return None

    def _why_not_scales(self, problem: Linear8bit) -> str | None:
        return "it has no scales for blocks of K" if operands.block_depths(problem) else None

    @abstractmethod
    def _why_no_fit(self, problem: Linear8bit) -> str | None:
        """The limits on N and K. They hold for every M, so that a later call cannot break them."""

    def why_unverified(self, problem: Linear8bit, target: Target) -> str | None:
        # A layer that `quantize` asks for takes the first legal kernel, whatever the default is.
        return _ONLY_IF_FASTER if operands.is_dense(problem) else None

    def why_not_timed(self, problem: Linear8bit, target: Target) -> str | None:
        return layout.why_too_small(sum(problem.widths), problem.depth)

    def why_not_trained(self, problem: Linear8bit, target: Target) -> str | None:
        return operands.why_not_trained(problem)

    def why_not_by_default(self, problem: Linear8bit, target: Target) -> str | None:
        return f'{_ONLY_IF_FASTER}, by select="measure"'

    def variants(
        self, problem: Linear8bit, target: Target, is_tuned: bool
    ) -> Sequence[Variant[Linear8bit]]:
        format = torch.int8 if self.is_int8 else codes.own_format(target)
        return [_Variant(format, self.block, problem.dtype)]


class _Preshuffled(_AiterGemm):
    """Sibling weights are stacked into one pack."""

    def pack(self, problem: Linear8bit, target: Target) -> Tensors:
        weights = [_in_own_format(weight, target) for weight in problem.weights]
        raw = torch.cat([weight.codes.view(torch.uint8) for weight in weights])
        scales = [each.scales.float() if self.block != ROWS else by_row(each) for each in weights]
        shuffled = layout.shuffle_weight(raw).view(codes.own_format(target))
        return shuffled, torch.cat(scales).contiguous()

    def _results(self, problem: Linear8bit, product: Tensor) -> Tensors:
        parts = zip(product.split(problem.widths, dim=1), problem.biases)
        return _finished(problem, list(parts))


class AiterRowScaledGemm(_Preshuffled):
    name = "aiter.gemm_a8w8_bpreshuffle"
    aiter_functions = (aiter_gemms.BY_ROW,)

    def _why_no_fit(self, problem: Linear8bit) -> str | None:
        n, k = sum(problem.widths), problem.depth
        if k < 192:
            return f"K={k} is under 192"
        # The largest tiles that aiter picks for such a K. Neither N nor K can be padded.
        tile = (64, 128) if k >= 1536 else (128, 128) if k >= 512 else (256, 64)
        return _why_not_for_ck(n, k, tile)

    def apply(self, problem: Linear8bit, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        x, (shuffled, scales) = _in_own_format(problem.x, target), packs
        product = aiter_gemms.by_row(x.codes, shuffled, by_row(x), scales, problem.dtype)
        return self._results(problem, product)


class AiterBlockScaledGemm(_Preshuffled):
    name = "aiter.gemm_a8w8_blockscale_bpreshuffle"
    aiter_functions = (aiter_gemms.BY_BLOCK, aiter_gemms.TUNED_ROW, aiter_gemms.TABLES)
    block = BLOCKS

    def _why_not_scales(self, problem: Linear8bit) -> str | None:
        weight = problem.weights[0]
        is_blocked = isinstance(weight, Weight8bit) and weight.block == BLOCKS
        if is_blocked and set(operands.block_depths(problem)) == {_BLOCK}:
            return None
        return "it takes scales for 128 x 128 blocks of the weight, and 128 columns of the input"

    def _why_no_fit(self, problem: Linear8bit) -> str | None:
        if any(width % _BLOCK for width in problem.widths[:-1]):
            return f"a block of {_BLOCK} rows would span two of the stacked weights"
        return _why_not_for_ck(sum(problem.widths), problem.depth, (64, _BLOCK))

    def apply(self, problem: Linear8bit, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        x, (shuffled, scales) = _in_own_format(problem.x, target), packs
        by_column = x.scales.float().expand(problem.rows, problem.depth // _BLOCK).T.contiguous()
        product = aiter_gemms.by_block(x.codes, shuffled, by_column, scales, problem.dtype)
        return self._results(problem, product)


class AiterHipbMmFp8(_Preshuffled):
    name = "aiter.hipb_mm_fp8"
    aiter_functions = ("hipb_mm", "hipb_create_extension")
    architectures = ("gfx942",)

    def _why_no_fit(self, problem: Linear8bit) -> str | None:
        if problem.dtype != torch.bfloat16:
            return "with row scales, it only gives bf16"
        return layout.why_not_shuffled(sum(problem.widths), problem.depth, (16, 32))

    def why_not_ready(self, device: torch.device) -> str | None:
        return aiter_hipblaslt.extension.why_unavailable(device)

    def apply(self, problem: Linear8bit, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        x, (shuffled, scales) = _in_own_format(problem.x, target), packs
        bias = _fused(problem, problem.biases[0]) if len(problem.weights) == 1 else None
        product = aiter_gemms.hipblaslt(x.codes, shuffled, by_row(x), scales, problem.dtype, bias)
        return self._results(problem, product) if bias is None else activated(problem, [product])


class AiterInt8Gemm(_AiterGemm):
    """One call for each weight, since stacking them would cost a copy."""

    name = "aiter.gemm_a8w8"
    aiter_functions = ("gemm_a8w8",)
    is_int8 = True

    def _why_no_fit(self, problem: Linear8bit) -> str | None:
        if problem.depth * 128**2 >= 2**31:
            return f"with K={problem.depth}, its 32-bit sums could overflow"
        reasons = (_why_not_for_ck(n, problem.depth, (16, 16)) for n in problem.widths)
        return next(filter(None, reasons), None)

    def pack(self, problem: Linear8bit, target: Target) -> Tensors:
        """Only if the rows do not lie one after another, as aiter assumes that they do."""
        weights = [_in_own_format(weight, target).codes for weight in problem.weights]
        if all(weight.is_contiguous() for weight in weights):
            return ()
        return tuple(weight.clone(memory_format=torch.contiguous_format) for weight in weights)

    def apply(self, problem: Linear8bit, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        x, *weights = (_in_own_format(each, target) for each in (problem.x, *problem.weights))
        matrices, x_scales = packs or [weight.codes for weight in weights], by_row(x)
        parts = []
        for matrix, weight, bias in zip(matrices, weights, problem.biases):
            fused, scales = _fused(problem, bias), by_row(weight)
            product = aiter_gemms.int8(x.codes, matrix, x_scales, scales, problem.dtype, fused)
            parts.append((product, bias if fused is None else None))
        return _finished(problem, parts)


KERNELS = AiterRowScaledGemm(), AiterHipbMmFp8(), AiterBlockScaledGemm(), AiterInt8Gemm()


def _why_not_for_ck(n: int, k: int, tile: tuple[int, int]) -> str | None:
    if not aiter_library.has_ck():
        return "its kernels are Composable Kernel's, which ENABLE_CK=0 turns off"
    if n * k >= aiter_gemms.ADDRESSABLE_BYTES or aiter_gemms.rows_per_call(n, k) <= 0:
        return f"with N={n} and K={k}, its signed 32-bit offsets would pass 2 GiB"
    return layout.why_not_shuffled(n, k, (tile[0], tile[1] // 2))


def _in_own_format(matrix: Tensor | Weight8bit, target: Target) -> Weight8bit:
    """A 16-bit matrix gets here only where it stands for its quantisation."""
    if isinstance(matrix, Tensor):
        return codes.quantized(matrix, target)
    is_foreign = matrix.codes.dtype == torch.float8_e4m3fn != codes.own_format(target)
    return codes.as_fnuz(matrix) if is_foreign else matrix


def _fused(problem: Linear8bit, bias: Tensor | None) -> Tensor | None:
    """The bias, if aiter can add it: it reads one in the result's dtype."""
    return bias if bias is not None and bias.dtype == problem.dtype else None


def _finished(problem: Linear8bit, parts: Sequence[tuple[Tensor, Tensor | None]]) -> Tensors:
    """The results, from each product and the bias that it still lacks."""
    sums = [y if bias is None else y.float() + bias for y, bias in parts]
    return tuple(y.to(problem.dtype) for y in activated(problem, sums))
