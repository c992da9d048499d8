"""W4A4 on the scaled FP4 matrix instructions of gfx950 and gfx1250.

Both operands go to the matrix units as codes and scale bytes, and nothing is decoded. The sum is
in fp32, and is rounded once, after the bias. A scale of 255 makes its row or column NaN.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rocmfx import _triton, targets
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels.base import Kernel, Tensors, Tile
from rocmfx.kernels.linear_4bit import finishing, formats, operands, tiles
from rocmfx.kernels.ops import launcher
from rocmfx.problems.linear_4bit import Linear4bit, Mxfp4Weight
from rocmfx.targets import Target


@triton.jit(do_not_specialize=["rows"])
def linear_w4a4_kernel(
    x: tl.tensor,
    x_scales: tl.tensor,
    w: tl.tensor,
    w_scales: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    rows: int,
    N: tl.constexpr,
    K: tl.constexpr,
    SWIZZLED: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    SPLITS: tl.constexpr,
    CHIPLETS: tl.constexpr,
) -> None:
    STEPS: tl.constexpr = (K + BK * SPLITS - 1) // (BK * SPLITS)
    RAGGED: tl.constexpr = K % (BK * SPLITS) != 0
    first_row, first_column = tiles.corner(N, BM, BN, CHIPLETS)
    # Rows past the end repeat the last, which keeps masks out of the loop.
    m = tl.minimum(tl.arange(0, BM), (rows - first_row - 1).to(tl.int32))[:, None]
    n = tl.minimum(first_column + tl.arange(0, BN), N - 1)[:, None]
    x += first_row * (K // 2)
    x_scales += first_row * (K // 32)
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(STEPS):
        start = (tl.program_id(1) * STEPS + step) * BK
        byte = start // 2 + tl.arange(0, BK // 2)[None, :]
        block = start // 32 + tl.arange(0, BK // 32)[None, :]
        left = formats.load(x + m * (K // 2) + byte, byte < K // 2, RAGGED)
        right = formats.load(w + n * (K // 2) + byte, byte < K // 2, RAGGED)
        at = x_scales + m * (K // 32) + block
        left_scales = formats.load(at, block < K // 32, RAGGED)
        at = w_scales + formats.scale_offsets(n, block, K // 32, SWIZZLED)
        right_scales = formats.load(at, block < K // 32, RAGGED)
        total = tl.dot_scaled(left, left_scales, "e2m1", right.T, right_scales, "e2m1", total)
    outputs = first_column + tl.arange(0, BN)[None, :]
    if bias is not None:
        total += tl.load(bias + outputs, outputs < N).to(tl.float32)
    finishing.write(total, out, first_row + tl.arange(0, BM)[:, None], outputs, rows, N)


def _allocate(
    x: Tensor,
    x_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    swizzled: bool,
    bias: Tensor | None,
    dtype: torch.dtype,
    *rest: object,
) -> Tensor:
    return x.new_empty((x.shape[0], w.shape[0]), dtype=dtype)


@launcher("triton_linear_w4a4", _allocate)
def _run(
    x: Tensor,
    x_scales: Tensor,
    w: Tensor,
    w_scales: Tensor,
    swizzled: bool,
    bias: Tensor | None,
    dtype: torch.dtype,
    target: str,
    tile: list[int],
) -> Tensor:
    out = _allocate(x, x_scales, w, w_scales, swizzled, bias, dtype)
    (m, n), k, gpu = out.shape, x.shape[1] * 2, targets.of_key(target)
    bm, bn, bk, warps, stages, splits = tile or tiles.for_scaled(m, n, k, gpu)[0]
    shares = out if splits == 1 else out.new_empty((splits, m, n), dtype=torch.float32)
    _triton.launch(
        linear_w4a4_kernel,
        (-(-m // bm) * -(-n // bn), splits),
        x,
        x_scales=x_scales,
        w=w,
        w_scales=w_scales,
        out=shares,
        bias=bias if splits == 1 else None,
        rows=m,
        N=n,
        K=k,
        SWIZZLED=swizzled,
        BM=bm,
        BN=bn,
        BK=bk,
        SPLITS=splits,
        CHIPLETS=gpu.chiplets,
        num_warps=warps,
        num_stages=stages,
        matrix_instr_nonkdim=16 if bm < 128 else 32,
    )
    if splits > 1:
        finishing.add_up((shares,), finishing.plain_ending((out,), (bias,), gpu), gpu)
    return out


class TritonW4A4(Kernel[Linear4bit]):
    name = "triton.linear_w4a4"
    uses_matrix_unit = True

    def is_relevant(self, problem: Linear4bit, target: Target) -> bool:
        return problem.input_scale_mode is not None and target.vendor == "amd"

    def refusal(self, problem: Linear4bit, target: Target) -> str | None:
        return operands.why_not_w4a4(problem, target)

    def tiles(self, problem: Linear4bit, target: Target) -> Sequence[Tile]:
        return tiles.for_scaled(*problem.sizes, target)

    def why_by_default(self, problem: Linear4bit, target: Target) -> str:
        return operands.why_w4a4(problem, target)

    def why_not_trained(self, problem: Linear4bit, target: Target) -> str | None:
        return operands.why_not_trained(problem)

    def pack(self, problem: Linear4bit, target: Target) -> Tensors:
        return operands.pack(problem)

    def apply(self, problem: Linear4bit, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        (weight,) = operands.weights_of(problem, packs)
        assert isinstance(weight, Mxfp4Weight)
        codes, scales = operands.quantised_input(problem)
        out = _run(
            codes,
            x_scales=scales,
            w=weight.codes,
            w_scales=weight.scales,
            swizzled=weight.swizzled,
            bias=operands.biases_of(problem)[0],
            dtype=problem.x.dtype,
            target=target.key,
            tile=list(tile),
        )
        return (out,)
