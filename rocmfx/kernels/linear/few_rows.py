"""Our GEMM, built for few rows, where the time goes to reading the weight once.

It takes fp16 or bf16, sums in fp32, applies the scale, bias, activation and gate in fp32, and
rounds once. Several weights are read where they lie, so merging needs no stacked copy. K is
split among waves and workgroups in a fixed order, so equal inputs give equal bits. NaN and
infinity reach only the outputs that they take part in. With no rows, nothing is launched.
"""

from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import overlap
from rocmfx.kernels.activations import activate
from rocmfx.kernels.parts import epilogue, prologue

WIDEST_STRIDE = 2**20  # so that offsets inside a tile fit 32 bits; tiles are placed with 64


@triton.jit
def depths(BK: tl.constexpr, SLICES: tl.constexpr) -> tl.tensor:
    """Positions along K, as the last axis of a tile, with the slices in front if there are any."""
    if SLICES == 1:
        return tl.arange(0, BK)[None, :]
    else:
        return (
            tl.arange(0, SLICES)[:, None, None] * (BK // SLICES)
            + tl.arange(0, BK // SLICES)[None, None, :]
        )


@triton.jit
def load_once(pointers: tl.tensor, inside: tl.tensor, EVEN: tl.constexpr) -> tl.tensor:
    if EVEN:
        return tl.load(pointers, eviction_policy="evict_first")
    else:
        return tl.load(pointers, inside, 0.0, eviction_policy="evict_first")


@triton.jit
def _weight_tile(
    W: tl.tensor, width: int, left: int, n_stride: int, k_stride: int,
    SIZES: tl.constexpr, SHUFFLED: tl.constexpr, EVEN: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The tile at `W`, where `width` outputs and `left` of K remain. Spare rows are not used."""
    OUTPUTS: tl.constexpr = SIZES[0]
    BN: tl.constexpr = SIZES[1]
    BK: tl.constexpr = SIZES[2]
    SLICES: tl.constexpr = SIZES[3]
    if SHUFFLED:  # a panel of 16 outputs is contiguous, so read it whole and unshuffle it after
        panels = tl.minimum(tl.arange(0, BN // 16), width // 16 - 1)[:, None]
        along = tl.arange(0, 16 * BK)[None, :]
        tile = load_once(W + panels * 16 * n_stride + along, along < 16 * left, EVEN)
        tile = tl.reshape(tile, (BN // 16, SLICES, BK // SLICES // 8, 16, 8))
        tile = tl.permute(tile, (1, 0, 3, 2, 4))
        if SLICES == 1:
            return tl.reshape(tile, (BN, BK))
        else:
            return tl.reshape(tile, (SLICES, BN, BK // SLICES))
    else:
        n, k = tl.minimum(tl.arange(0, BN), width - 1)[:, None], depths(BK, SLICES)
        inside = k < left
        if OUTPUTS < BN:
            inside = (n < OUTPUTS) if EVEN else (n < OUTPUTS) & inside
        return load_once(W + n * n_stride + k * k_stride, inside, EVEN and OUTPUTS == BN)


@triton.jit
def _accumulate(total: tl.tensor, w: tl.tensor, x: tl.tensor, BM: tl.constexpr) -> tl.tensor:
    if BM == 1:
        return total + w.to(tl.float32) * x.to(tl.float32)
    elif len(w.shape) == 2:
        return tl.dot(w, tl.trans(x), total)
    else:
        return tl.dot(w, tl.permute(x, (0, 2, 1)), total)


@triton.jit
def _collect(total: tl.tensor, BM: tl.constexpr) -> tl.tensor:
    """The sums as `[outputs, rows]`, with the parts that lanes or waves kept added up."""
    if BM == 1:
        return tl.sum(total, 1, keep_dims=True)
    elif len(total.shape) == 3:
        return tl.sum(total, 0)
    else:
        return total


@triton.jit
def biased(
    y: tl.tensor, Bias: tl.tensor, n: tl.tensor, inside: tl.tensor, scale: float
) -> tl.tensor:
    y *= scale
    if Bias is not None:
        y += tl.load(Bias + n, inside, 0.0).to(tl.float32)
    return y


@triton.jit(do_not_specialize=["rows", "ahead", "early"])
def rocmfx_linear(
    X: tl.tensor, Weights: tl.tuple, Biases: tl.tuple, Outs: tl.tuple, widths: tl.tuple,
    rows: int, depth: int, x_stride: int, n_stride: int, k_stride: int, scale: float,
    Before: tl.tuple, Total: tl.tensor, Lowered: tl.tuple, Ups: tl.tuple, Residuals: tl.tuple,
    ahead: int, early: int, S: tl.constexpr, RANKS: tl.constexpr, STEP: tl.constexpr,
    BM: tl.constexpr, OUTPUTS: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr,
    SLICES: tl.constexpr, SPLITS: tl.constexpr, STAGES: tl.constexpr, SHUFFLED: tl.constexpr,
    EVEN: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """With SPLITS > 1, `Outs` take fp32 sums `[SPLITS, M, N]`, with no epilogue or parts.

    A workgroup has OUTPUTS of N, in a tile of BN, which is the next power of two. A norm's passes
    over x take STEP of K at a time. While the kernel before still runs, the first `early`
    workgroups ask for `ahead` of K.
    """
    SIZES: tl.constexpr = (OUTPUTS, BN, BK, SLICES)
    row_blocks = tl.cdiv(rows, BM)  # neighbours share a weight tile, and so its trip from memory
    block, first_row = tl.program_id(0) // row_blocks, tl.program_id(0) % row_blocks * BM
    W, width, which = Weights[0], widths[0], 0
    for index in tl.static_range(1, 1 if GATED else len(Weights)):
        is_later = block >= tl.cdiv(width, OUTPUTS)
        block -= tl.where(is_later, tl.cdiv(width, OUTPUTS), 0)
        W = tl.where(is_later, Weights[index], W)
        width, which = tl.where(is_later, widths[index], width), tl.where(is_later, index, which)

    share = tl.cdiv(depth, BK * SPLITS) * BK
    first = tl.program_id(1) * share
    last = tl.minimum(first + share, depth)
    step = 16 if SHUFFLED else k_stride
    corner = (block * OUTPUTS).to(tl.int64) * n_stride + first.to(tl.int64) * step
    m, k = tl.arange(0, BM)[:, None], depths(BK, SLICES)
    X += first_row.to(tl.int64) * x_stride + first

    if BM == 1:
        total = tl.zeros((BN, BK), tl.float32)
    elif SLICES == 1:
        total = tl.zeros((BN, BM), tl.float32)
    else:
        total = tl.zeros((SLICES, BN, BM), tl.float32)
    up = total
    if OVERLAP:
        owned = tl.minimum(width - block * OUTPUTS, OUTPUTS)
        wanted = tl.where(tl.program_id(0) < early, owned, 0)
        length = tl.minimum(ahead, last - first)
        overlap.prefetch_rows(W + corner, n_stride, wanted, length, OVERLAP)
        if GATED:
            overlap.prefetch_rows(Weights[1] + corner, n_stride, wanted, length, OVERLAP)
        if S.precede:
            prologue.prefetch(Before, depth, OVERLAP)
        for index in tl.static_range(len(Weights)):
            adapted = owned if GATED else tl.where(which == index, owned, 0)
            epilogue.prefetch(Ups[index], block * OUTPUTS, adapted, RANKS[index], OVERLAP)
    overlap.begin(OVERLAP)
    if S.precede:
        row, is_row, columns = first_row + m, m < rows - first_row, tl.arange(0, STEP)[None, :]
        Rows = X + m * x_stride
        found = prologue.statistics(Rows, Before, row, is_row, columns, depth, S)
        squares = prologue.squared(((m + k) * 0).to(tl.float32), BM)
    for start in tl.range(first, last, BK, num_stages=STAGES):
        left, remaining = last - start, width - block * OUTPUTS
        inside = m < rows - first_row if EVEN else (m < rows - first_row) & (k < left)
        x = tl.load(X + m * x_stride + k, inside, 0.0)
        if S.precede:
            x, squares = prologue.prepared(
                x, squares, Before, found, row, is_row, start + k, depth, S, BM
            )
        w = _weight_tile(W + corner, remaining, left, n_stride, k_stride, SIZES, SHUFFLED, EVEN)
        total = _accumulate(total, w, x, BM)
        if GATED:
            w = _weight_tile(
                Weights[1] + corner, remaining, left, n_stride, k_stride, SIZES, SHUFFLED, EVEN
            )
            up = _accumulate(up, w, x, BM)
        X += BK
        corner += BK * step

    n, m = block * OUTPUTS + tl.arange(0, BN)[:, None], first_row + tl.arange(0, BM)[None, :]
    places = (tl.program_id(1) * rows + m).to(tl.int64) * width + n
    is_ours = n < (width if OUTPUTS == BN else tl.minimum(width, (block + 1) * OUTPUTS))
    total, exists, factor = _collect(total, BM), m < rows, scale
    if S.defers:
        factor = scale * prologue.reciprocal_root(prologue.row_totals(squares), depth, S.eps)
    for index in tl.static_range(len(Outs)):
        if which == index:
            out = biased(total, Biases[index], n, is_ours, factor)
            out = epilogue.adapted_tile(
                out, Lowered[index], Ups[index], m, exists, n, is_ours, rows, RANKS[index]
            )
            out = activate(out, ACTIVATION)
            if GATED:
                gated = biased(_collect(up, BM), Biases[1], n, is_ours, factor)
                out *= epilogue.adapted_tile(
                    gated, Lowered[1], Ups[1], m, exists, n, is_ours, rows, RANKS[1]
                )
            out = epilogue.added(out, Residuals, places, is_ours & exists)
            tl.store(Outs[index] + places, out, is_ours & exists)
    if Total is not None:  # noqa: SIM102, as Triton settles only the outer test as it compiles
        if tl.program_id(0) < row_blocks:
            prologue.keep_total(Total, Rows, Before, found, row, is_row, columns, depth, S)


@triton.jit
def summed(Parts: tl.tensor, inside: tl.tensor, size: int, SPLITS: tl.constexpr) -> tl.tensor:
    """The fp32 shares of a split K, which lie `size` apart, added in a fixed order."""
    total = tl.load(Parts, inside, 0.0)
    for _ in tl.static_range(1, SPLITS):
        Parts += size
        total += tl.load(Parts, inside, 0.0)
    return total


@triton.jit
def rocmfx_linear_finish(
    Parts: tl.tensor, UpParts: tl.tensor, Bias: tl.tensor, UpBias: tl.tensor, Out: tl.tensor,
    size: int, width: int, scale: float,
    SPLITS: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The epilogue by itself, on partial sums `[SPLITS, M, N]`."""
    blocks = tl.cdiv(width, BLOCK)
    n = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    at, inside = (tl.program_id(0) // blocks).to(tl.int64) * width + n, n < width
    overlap.begin(OVERLAP)
    y = activate(
        biased(summed(Parts + at, inside, size, SPLITS), Bias, n, inside, scale), ACTIVATION
    )
    if UpParts is not None:
        y *= biased(summed(UpParts + at, inside, size, SPLITS), UpBias, n, inside, scale)
    tl.store(Out + at, y, inside)
