"""The portable kernel: 4-bit weights decoded in registers, then a 16-bit matrix product.

It reads MXFP4 and bitsandbytes weights where they lie, for any N and any K that is a multiple of
32. The sum is in fp32, and is rounded once, after the bias. MXFP4 decodes exactly, within the range
of the dtype. A GPU without FP4 matrix units gets W4A4 too: the quantised input is expanded to
bf16, which holds it exactly.
"""

from collections.abc import Sequence

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import overlap
from rocmfx.kernels.base import Tile, why_no_matrix_product
from rocmfx.kernels.constants import smaller
from rocmfx.kernels.linear_4bit import decode, finishing, formats, launching, siblings, tiles
from rocmfx.problems.linear_4bit import CodeBookWeight, Linear4bit
from rocmfx.targets import Target


@triton.jit
def _by_lane(x: tl.tensor) -> tl.tensor:
    """K reordered so that the pairs which NVIDIA's matrix units give one lane are 32 neighbours.

    A sum does not care, so long as both operands are reordered. Each lane then decodes whole
    words, under one scale, straight into the registers that the product reads.
    """
    return (
        x.reshape(x.shape[0], x.shape[1] // 128, 4, 16, 2).permute(0, 1, 3, 2, 4).reshape(x.shape)
    )


@triton.jit(do_not_specialize=["rows"])
def linear_4bit_kernel(
    x: tl.tensor, words: tl.tuple, scales: tl.tuple, nested: tl.tuple, outs: tl.tuple,
    biases: tl.tuple, Lowered: tl.tuple, Ups: tl.tuple, Residuals: tl.tuple, rows: int,
    WIDTHS: tl.constexpr, RANKS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    K: tl.constexpr, FORMAT: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, SPLITS: tl.constexpr,
    BK: tl.constexpr, CHIPLETS: tl.constexpr, PTX: tl.constexpr, REORDERED: tl.constexpr,
    NATIVE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    DTYPE: tl.constexpr = x.dtype.element_ty
    TABLES: tl.constexpr = FORMAT.tables
    STEPS: tl.constexpr = (K + BK * SPLITS - 1) // (BK * SPLITS)
    RAGGED: tl.constexpr = K % (BK * SPLITS) != 0
    SPAN: tl.constexpr = smaller(FORMAT.block, 64)  # a longer block's scale is loaded repeatedly
    spot = siblings.place(WIDTHS, GATED, BM, BN, CHIPLETS)
    first_row = spot[0]
    # Rows past the end repeat the last, which keeps their masks out of the loop.
    m = tl.minimum(tl.arange(0, BM), (rows - first_row - 1).to(tl.int32))[:, None]
    n, which = siblings.outputs(tl.arange(0, BN), spot, BN, GATED)
    n, which = n[:, None], which[:, None] if GATED else which
    own_words, own_scales = siblings.chosen(words, which), siblings.chosen(scales, which)
    nested = siblings.chosen_nested(nested, which)
    x += first_row * K
    if TABLES is not None:
        tables = decode.tables_in_registers(TABLES, PTX)
    overlap.wait(OVERLAP)

    # The weight is the left operand, which is the one that matrix units take from registers.
    total = tl.zeros((BN, BM), tl.float32)
    for step in range(STEPS):
        start = (tl.program_id(1) * STEPS + step) * BK
        k = start + tl.arange(0, BK)[None, :]
        word = start // 8 + tl.arange(0, BK // 8)[None, :]
        span = start // SPAN + tl.arange(0, BK // SPAN)[None, :]
        inputs = formats.load(x + m * K + k, k < K, RAGGED)
        pointers = own_words + n * (K // 8) + word
        if GATED:  # AMD's back end drops the hint that `chosen` gave
            pointers = tl.multiple_of(pointers, [4, 16])
        codes = formats.load(pointers, word < K // 8, RAGGED)
        blocks = formats.scale_offsets(n, span, K // SPAN, FORMAT.swizzled)
        if FORMAT.block != SPAN:
            blocks //= FORMAT.block // SPAN
        stored = formats.load(own_scales + blocks, span < K // SPAN, RAGGED)
        if TABLES is not None:
            blocks = tl.where(span < K // SPAN, blocks, 0) if RAGGED else blocks
            absmax = decode.repeated(formats.absmax(stored, blocks, nested), SPAN // 8)
            weights = decode.code_book(codes, absmax, tables, DTYPE, PTX, NATIVE)
        elif REORDERED:
            weights = decode.mxfp4_crossed(
                codes, decode.repeated(stored.to(tl.int32), 4), DTYPE, False
            )
            weights = _by_lane(weights)
        else:
            weights = decode.mxfp4(codes, decode.repeated(stored.to(tl.int32), 4), DTYPE, NATIVE)
        total = tl.dot(weights, inputs.T, total)
    OUTPUTS: tl.constexpr = BN // 2 if GATED else BN
    if GATED:
        is_up = (tl.arange(0, 2) == 1)[:, None, None]
        total, up = finishing.halves(total.reshape(2, OUTPUTS, BM), is_up)
    m, n = first_row + tl.arange(0, BM)[None, :], spot[1] + tl.arange(0, OUTPUTS)[:, None]
    finishing.store(
        total, up if GATED else None, m, n, spot[2], rows,
        outs, biases, Lowered, Ups, Residuals, WIDTHS, RANKS, ACTIVATION,
    )  # fmt: skip


def launch(call: launching.Call, target: Target, tile: list[int]) -> None:
    (m, n, k), is_mxfp4 = call.sizes, call.format.tables is None
    bm, bn, bk, warps, stages, splits = tile or tiles.for_decoding(m, n, k, is_mxfp4, target)[0]
    is_nvidia = target.vendor == "nvidia"
    reordered = is_nvidia and is_mxfp4 and k % 128 == 0 and bk >= 128
    inputs = call.x
    if reordered:  # as `decode.crossed` and then `_by_lane` would, but once, not in every tile
        x = call.x.view(m, k // 128, 4, 4, 2, 4).permute(0, 1, 3, 5, 2, 4).contiguous()
        inputs = x.view(m, k)
    call.launch(
        linear_4bit_kernel,
        target,
        inputs=inputs,
        BM=bm,
        BN=bn,
        BK=bk,
        SPLITS=splits,
        CHIPLETS=target.chiplets,
        PTX=is_nvidia,
        REORDERED=reordered,
        NATIVE=target.fp4_conversion,
        num_warps=warps,
        num_stages=stages,
    )


class TritonLinear4bit(launching.DecodingKernel):
    name = "triton.linear_4bit"
    uses_matrix_unit = True
    parts = frozenset(("adapters", "residuals"))
    op = staticmethod(launching.as_op("triton_linear_4bit", launch))

    def refusal(self, problem: Linear4bit, target: Target) -> str | None:
        return why_no_matrix_product(target) or super().refusal(problem, target)

    def tiles(self, problem: Linear4bit, target: Target) -> Sequence[Tile]:
        is_mxfp4 = not isinstance(problem.weights[0], CodeBookWeight)
        return tiles.for_decoding(*problem.sizes, is_mxfp4, target)
