"""Our GEMM on 8-bit weights, which it reads once, where they lie.

Two operands of a format that the matrix unit takes go to it as they are. Any others are decoded
in registers, exactly. Scales multiply sums and never codes, so nothing is rounded until after the
bias, activation and gate. K is split in a fixed order, so equal inputs give equal bits.

With few rows it also computes the parts around it, and may quantise its own input.
"""

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import codes, overlap
from rocmfx.kernels.activations import activate
from rocmfx.kernels.constants import smaller
from rocmfx.kernels.linear.few_rows import biased, depths, load_once
from rocmfx.kernels.linear_8bit import quantising
from rocmfx.kernels.parts import epilogue, prologue

_BAND = tl.constexpr(8)  # tiles of rows that take their turns together, and so share the L2 cache
_LINE = tl.constexpr(128)  # bytes of the L2 cache
PRECISE_DEPTH = tl.constexpr(128)  # Hopper sums FP8 in about 14 bits, so only this many at a time


@triton.jit
def locate(job: tl.tensor, jobs: int, rows: int, BM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's first row, and its block of outputs."""
    row_blocks = (rows + BM - 1) // BM
    in_band = _BAND * (jobs // row_blocks)
    top, turn = job // in_band * _BAND, job % in_band
    height = tl.minimum(row_blocks - top, _BAND)
    return (top + turn % height) * BM, turn // height


@triton.jit
def scales_at(
    Scales: tl.tensor, first: tl.tensor, along: tl.tensor, count: int, k: tl.tensor, depth: int,
    BLOCK: tl.constexpr, TILE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The scales at depths `k` of the rows `first + along`, of which there are `TILE`."""
    if BLOCK[0] == 0:
        at = first * 0
    elif BLOCK[0] % TILE == 0:
        at = first // BLOCK[0]
    else:
        at = tl.minimum(first + along, count - 1) // BLOCK[0]
    if BLOCK[1] != 0:
        at = at.to(tl.int64) * ((depth + BLOCK[1] - 1) // BLOCK[1])
        at += tl.minimum(k, depth - 1) // BLOCK[1]
    return tl.load(Scales + at).to(tl.float32)


@triton.jit
def _operand(raw: tl.tensor, D: tl.constexpr, S: tl.constexpr, BM: tl.constexpr) -> tl.tensor:
    if D is None:
        return raw.to(tl.float32) if BM == 1 else raw
    elif BM == 1:
        return codes.decoded(raw, D, tl.float32)
    elif S.is_native:
        return codes.as_operand(raw, D)
    else:
        return codes.decoded(raw, D, S.decoded_dtype)


@triton.jit
def _dot(w: tl.tensor, x: tl.tensor, total: tl.tensor, S: tl.constexpr) -> tl.tensor:
    left, right = (x, w) if S.is_tall else (w, x)
    right = tl.trans(right) if len(w.shape) == 2 else tl.permute(right, (0, 2, 1))
    if w.dtype.is_fp8():
        RUN: tl.constexpr = smaller(PRECISE_DEPTH, w.shape[len(w.shape) - 1])
        return tl.dot(left, right, total, max_num_imprecise_acc=RUN)
    else:
        return tl.dot(left, right, total, out_dtype=total.dtype)


@triton.jit
def _accumulate(
    total: tl.tensor, w: tl.tensor, x: tl.tensor, factors: tl.tensor, S: tl.constexpr,
    BM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`factors` is None unless a scale changes along K."""
    if BM == 1 and S.quantises:  # where nothing is fused unless it is asked for
        scaled = x if factors is None else x * factors
        return tl.fma(w, scaled.broadcast_to(w.shape), total)
    elif BM == 1:
        return total + w * (x if factors is None else x * factors)
    elif factors is None:
        return _dot(w, x, total, S)
    else:
        SUMS: tl.constexpr = tl.int32 if w.dtype == tl.int8 else tl.float32
        return total + _dot(w, x, tl.zeros(total.shape, SUMS), S).to(tl.float32) * factors


@triton.jit
def _collect(total: tl.tensor, BM: tl.constexpr) -> tl.tensor:
    """The sums with the parts that lanes or waves kept added up."""
    if len(total.shape) == 3:
        total = tl.sum(total, 0)
    if BM == 1:
        total = tl.sum(total, 1, keep_dims=True)
    return total.to(tl.float32)


@triton.jit(do_not_specialize=["rows"])
def rocmfx_linear_8bit(
    X: tl.tensor, XScales: tl.tensor, Weights: tl.tuple, Scales: tl.tuple, Biases: tl.tuple,
    Outs: tl.tuple, widths: tl.tuple, rows: int, depth: int, x_stride: int, n_stride: int,
    k_stride: int, Before: tl.tuple, Total: tl.tensor, Lowered: tl.tuple, Ups: tl.tuple,
    Residuals: tl.tuple, P: tl.constexpr, Q: tl.constexpr, E: tl.constexpr, RANKS: tl.constexpr,
    STEP: tl.constexpr, XD: tl.constexpr, WD: tl.constexpr, S: tl.constexpr, BM: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr, UNROLL: tl.constexpr, SLICES: tl.constexpr,
    SPLITS: tl.constexpr, STAGES: tl.constexpr, EVEN: tl.constexpr, ACTIVATION: tl.constexpr,
    GATED: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """With SPLITS > 1, `Outs` take fp32 sums `[SPLITS, M, N]`, and there is no epilogue or part.

    Each of the SLICES of BK lies within one block of scales, and a stage of the loop's pipeline
    is UNROLL such steps. `XD` is None for an `X` that stays in 16 bits. `P` describes the parts
    `Before`, and `Q` and `E` a quantiser. Their passes over `X` take STEP of K at a time.
    """
    X_BLOCK: tl.constexpr = (S.x_rows, S.x_depth)
    W_BLOCK: tl.constexpr = (S.weight_rows, S.weight_depth)
    IN_LOOP: tl.constexpr = S.x_depth != 0 or S.weight_depth != 0
    first_row, block = locate(tl.program_id(0), tl.num_programs(0), rows, BM)
    is_first_block = block == 0
    W, WScales, width, which = Weights[0], Scales[0], widths[0], 0
    for index in tl.static_range(1, 1 if GATED else len(Weights)):
        is_later = block >= tl.cdiv(width, BN)
        block -= tl.where(is_later, tl.cdiv(width, BN), 0)
        W = tl.where(is_later, Weights[index], W)
        WScales = tl.where(is_later, Scales[index], WScales)
        width, which = tl.where(is_later, widths[index], width), tl.where(is_later, index, which)

    share = tl.cdiv(depth, BK * SPLITS) * BK
    first = tl.program_id(1) * share
    last, first_n = tl.minimum(first + share, depth), block * BN
    corner = first_n.to(tl.int64) * n_stride + first.to(tl.int64) * k_stride
    down, across, k = tl.arange(0, BN)[:, None], tl.arange(0, BM)[None, :], depths(BK, SLICES)
    in_tile = tl.minimum(down, width - first_n - 1) * n_stride + k * k_stride
    m = tl.arange(0, BM)[:, None]
    if S.prefetched:
        lines = first + tl.arange(0, S.prefetched // _LINE)[None, :] * _LINE
        ahead = tl.minimum(first_n + down, width - 1).to(tl.int64) * n_stride
        ahead += tl.minimum(lines, depth - 1)
        overlap.prefetch(W + ahead, OVERLAP)
        if GATED:
            overlap.prefetch(Weights[1] + ahead, OVERLAP)
    if P.precede:
        prologue.prefetch(Before, depth, OVERLAP)
    if S.is_tall:  # a lane then has few rows, and so few of their scales
        down, across = tl.arange(0, BN)[None, :], m
    X += first_row.to(tl.int64) * x_stride + first

    SUMS: tl.constexpr = tl.int32 if S.sums_integers and BM > 1 and not IN_LOOP else tl.float32
    if S.is_tall:
        total, slice_starts = tl.zeros((BM, BN), SUMS), 0
    elif SLICES == 1:
        total, slice_starts = tl.zeros((BN, BK if BM == 1 else BM), SUMS), 0
    else:
        total = tl.zeros((SLICES, BN, BK // SLICES if BM == 1 else BM), SUMS)
        slice_starts = tl.arange(0, SLICES)[:, None, None] * (BK // SLICES)
    up = total
    if S.admits_early:
        overlap.begin(OVERLAP)
    else:
        overlap.wait(OVERLAP)
    factor, up_factor = 1.0, 1.0
    if not IN_LOOP:  # loaded first, so that nothing waits for them at the end
        factor = scales_at(WScales, first_n, down, width, 0, depth, W_BLOCK, BN)
        if GATED:
            up_factor = scales_at(Scales[1], first_n, down, width, 0, depth, W_BLOCK, BN)
    of_rows = 1.0
    if not IN_LOOP and XScales is not None:
        of_rows = scales_at(XScales, first_row, across, rows, 0, depth, X_BLOCK, BM)
    if P.precede or S.quantises:
        Rows, columns = X + m * x_stride, tl.arange(0, STEP)[None, :]
        x_row, is_row = first_row + m, m < rows - first_row
        found = prologue.statistics(Rows, Before, x_row, is_row, columns, depth, P)
        squares = prologue.squared(((m + k) * 0).to(tl.float32), BM)
    if S.quantises and S.x_depth == 0:
        peaks = quantising.row_peaks(Rows, Before, found, x_row, is_row, columns, depth, P, Q)
        of_rows, divisors = quantising.scales(peaks, Q), quantising.divisors(peaks, Q)
    for start in tl.range(first, last, BK, num_stages=STAGES, loop_unroll_factor=UNROLL):
        left, at = last - start, start + slice_starts
        inside = m < rows - first_row if EVEN else (m < rows - first_row) & (k < left)
        x, of_x = tl.load(X + m * x_stride + k, inside, 0.0), 1.0
        if S.quantises:
            value = quantising.values(x, Before, found, x_row, is_row, start + k, depth, P, Q)
            if S.x_depth == 0:
                x = quantising.encoded(value, divisors, Q, E)
            else:
                of_blocks = quantising.block_peaks(value, at < depth)
                of_x = quantising.scales(of_blocks, Q)
                x = quantising.encoded(value, quantising.divisors(of_blocks, Q), Q, E)
            if not EVEN:
                x = tl.where(k < left, x, tl.zeros_like(x))
        elif P.precede:
            x, squares = prologue.prepared(
                x, squares, Before, found, x_row, is_row, start + k, depth, P, BM
            )
        x = _operand(x, XD, S, BM)
        if IN_LOOP and XScales is not None:
            of_x = scales_at(XScales, first_row, across, rows, at, depth, X_BLOCK, BM)
        w = _operand(load_once(W + corner + in_tile, k < left, EVEN), WD, S, BM)
        if IN_LOOP:
            of_w = scales_at(WScales, first_n, down, width, at, depth, W_BLOCK, BN)
            total = _accumulate(total, w, x, of_w * of_x, S, BM)
        else:
            total = _accumulate(total, w, x, None, S, BM)
        if GATED:
            w = _operand(load_once(Weights[1] + corner + in_tile, k < left, EVEN), WD, S, BM)
            if IN_LOOP:
                of_w = scales_at(Scales[1], first_n, down, width, at, depth, W_BLOCK, BN)
                up = _accumulate(up, w, x, of_w * of_x, S, BM)
            else:
                up = _accumulate(up, w, x, None, S, BM)
        X += BK
        corner += BK * k_stride

    if not S.admits_early:
        overlap.admit_next(OVERLAP)
    total, up = _collect(total, BM) * factor, _collect(up, BM) * up_factor
    of_rows *= S.worth
    if P.defers:
        of_rows *= prologue.reciprocal_root(prologue.row_totals(squares), depth, P.eps)
    n, row = first_n + down, first_row + across
    places = (tl.program_id(1) * rows + row).to(tl.int64) * width + n
    for index in tl.static_range(len(Outs)):
        if which == index:
            y = biased(total, Biases[index], n, n < width, of_rows)
            y = epilogue.adapted_tile(
                y, Lowered[index], Ups[index], row, row < rows, n, n < width, rows, RANKS[index]
            )
            y = activate(y, ACTIVATION)
            if GATED:
                other = biased(up, Biases[1], n, n < width, of_rows)
                y *= epilogue.adapted_tile(
                    other, Lowered[1], Ups[1], row, row < rows, n, n < width, rows, RANKS[1]
                )
            y = epilogue.added(y, Residuals, places, (n < width) & (row < rows))
            tl.store(Outs[index] + places, y, (n < width) & (row < rows))
    if Total is not None:  # noqa: SIM102, as only this is a constant
        if is_first_block:
            prologue.keep_total(Total, Rows, Before, found, x_row, is_row, columns, depth, P)


@triton.jit
def rocmfx_expand_8bit(
    W: tl.tensor, Scales: tl.tensor, Out: tl.tensor, width: int, depth: int, n_stride: int,
    k_stride: int, D: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
    BN: tl.constexpr, BK: tl.constexpr,
) -> None:  # fmt: skip
    """A weight in 16 bits, for the vendor's GEMM. BK lies within one block of scales."""
    steps = tl.cdiv(depth, BK)
    first_n, first = tl.program_id(0) // steps * BN, tl.program_id(0) % steps * BK
    down, k = tl.arange(0, BN)[:, None], first + tl.arange(0, BK)[None, :]
    n = (first_n + down).to(tl.int64)
    inside = (n < width) & (k < depth)
    raw = tl.load(W + n * n_stride + k.to(tl.int64) * k_stride, inside, 0)
    BLOCK: tl.constexpr = (BLOCK_ROWS, BLOCK_DEPTH)
    scales = scales_at(Scales, first_n, down, width, first, depth, BLOCK, BN)
    tl.store(Out + n * depth + k, codes.decoded(raw, D, tl.float32) * (scales * D.worth), inside)
