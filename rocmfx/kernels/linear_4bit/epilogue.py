"""The end of both Gluon kernels: adding up the waves that split K."""

from rocmfx._triton.gluon_language import gl, gluon
from rocmfx.kernels.linear_4bit import finishing


@gluon.constexpr_function
def _by_output(slices: int, n: int, lanes: int, warps: int) -> gl.BlockedLayout:
    """Each lane holds every share of an output, and neighbouring lanes store neighbours."""
    across = min(lanes, n)
    return gl.BlockedLayout([slices, 1, 1], [1, across, lanes // across], [1, 1, warps], [1, 2, 0])


@gluon.jit
def totals(
    shares: gl.tensor,
    spot: gl.tuple,
    rows: int,
    BM: gl.constexpr,
    LANES: gl.constexpr,
    GATED: gl.constexpr,
) -> gl.tuple:
    """The sums, those of the second weight under a gate, and their rows and outputs.

    `shares` is `[waves along K, n, m]`. Where BM is 1, its rows are copies of that one.
    """
    if GATED:
        shares = shares.reshape(2 * shares.shape[0], shares.shape[1] // 2, shares.shape[2])
    LAYOUT: gl.constexpr = _by_output(shares.shape[0], shares.shape[1], LANES, gl.num_warps())
    SUMMED: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    shares = gl.convert_layout(shares, LAYOUT)
    if GATED:
        index = gl.arange(0, shares.shape[0], gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))
        total, up = finishing.halves(shares, (index % 2 == 1)[:, None, None])
    else:
        total = gl.sum(shares, 0)
        up = total
    m = gl.arange(0, shares.shape[2], gl.SliceLayout(0, SUMMED))[None, :]
    n = gl.arange(0, shares.shape[1], gl.SliceLayout(1, SUMMED))[:, None]
    return total, up, gl.where(m < BM, spot[0] + m, rows), spot[1] + n
