"""The portable quantiser: one pass over `x`, with whatever `Mxfp4Quant` fuses before it.

Inputs are fp16, bf16 or fp32 with any strides, and arithmetic is fp32. Without fusion the bytes
are exactly the reference's, NaN and infinity included. A norm sums in another order and an
activation uses the GPU's exponential, so a rare element lands on the other side of a tie.
"""

from collections.abc import Sequence

import torch

from rocmfx import _triton
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import producing
from rocmfx.kernels.base import Kernel, Tensors, Tile, why_not_gpu
from rocmfx.kernels.mxfp4_quant import launching, steps
from rocmfx.kernels.mxfp4_quant.tiles import tiles_for
from rocmfx.kernels.producing import QuantTile
from rocmfx.problems.mxfp4_quant import Mxfp4Quant
from rocmfx.targets import Target


@triton.jit(do_not_specialize=["row_count"])
def mxfp4_quant_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    factor: tl.tensor,
    words_out: tl.tensor,
    scales_out: tl.tensor,
    total_out: tl.tensor,
    value_out: tl.tensor,
    row_count: int,
    sizes: tl.tuple,
    x_strides: tl.tuple,
    residual_strides: tl.tuple,
    factor_strides: tl.tuple,
    eps: float,
    K: tl.constexpr,
    S: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = (K + COLUMNS - 1) // COLUMNS
    rows = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(0) % ACROSS * COLUMNS
    columns = start + tl.arange(0, COLUMNS)
    live = (rows < row_count)[:, None]
    inside = live & (columns < K)[None, :]
    dense = rows[:, None] * K + columns[None, :]

    # All loads go first, so that none waits behind the norm's barrier.
    total = producing.load(x, x_strides, sizes, rows, columns, inside)
    if residual is not None:
        total += producing.load(residual, residual_strides, sizes, rows, columns, inside)
    if factor is not None and S.norm:
        weight = factor + columns[None, :].to(tl.int64) * factor_strides[0]
        multiplier = tl.load(weight, (columns < K)[None, :], 0.0).to(tl.float32)
    elif factor is not None:
        multiplier = producing.load(factor, factor_strides, sizes, rows, columns, inside)

    total = producing.rounded(total, S.total_dtype)
    if total_out is not None:
        tl.store(total_out + dense, total, inside)
    value = producing.transform(total, eps, K, S)
    if factor is not None:
        value = producing.weighted(value, multiplier, S)
    value = producing.rounded(value, S.dtype)
    if value_out is not None:
        tl.store(value_out + dense, value, inside)

    words, scales = steps.quantize(value, S)
    word = start // 8 + tl.arange(0, COLUMNS // 8)[None, :]
    tl.store(words_out + rows[:, None] * (K // 8) + word, words, live & (word < K // 8))
    block = start // 32 + tl.arange(0, COLUMNS // 32)[None, :]
    offsets = steps.scale_offsets(rows[:, None] * (K // 32) + block, S.shuffled_columns)
    tl.store(scales_out + offsets, scales, live & (block < K // 32))


def _launch(
    problem: Mxfp4Quant, outputs: launching.Outputs, target: Target, tile: list[int]
) -> None:
    x, residual, factor = problem.x, problem.residual, problem.factor
    k = x.shape[-1]
    row_count = x.numel() // k
    rows, columns, warps = tile or tiles_for(problem, target)[0]
    sizes, (x_strides, residual_strides, factor_strides) = producing.layouts(x, (residual, factor))
    _triton.launch(
        mxfp4_quant_kernel,
        (-(-row_count // rows) * -(-k // columns),),
        x,
        residual=residual,
        factor=factor,
        words_out=outputs.codes.view(torch.int32),
        scales_out=outputs.scales,
        total_out=outputs.total,
        value_out=outputs.value,
        row_count=row_count,
        sizes=sizes,
        x_strides=x_strides,
        residual_strides=residual_strides,
        factor_strides=factor_strides,
        eps=problem.eps or 0.0,
        K=k,
        S=launching.specialisation_of(problem, target),
        ROWS=rows,
        COLUMNS=columns,
        num_warps=warps,
    )


run = launching.as_op("triton_mxfp4_quant", _launch)


class TritonQuantizer(Kernel[Mxfp4Quant]):
    name = "triton.mxfp4_quant"

    def refusal(self, problem: Mxfp4Quant, target: Target) -> str | None:
        return why_not_gpu(target) or producing.why_too_long(problem)

    def why_by_default(self, problem: Mxfp4Quant, target: Target) -> str:
        return launching.why_one_pass(problem)

    def tiles(self, problem: Mxfp4Quant, target: Target) -> Sequence[QuantTile]:
        return tiles_for(problem, target)

    def apply(self, problem: Mxfp4Quant, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        return run(problem, target, tile)
