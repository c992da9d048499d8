"""The end of both Gluon kernels: adding up the waves that split K."""

from rocmfx._triton.gluon_language import gl, gluon
from rocmfx.kernels.linear_4bit import splitting


@gluon.constexpr_function
def _by_output(slices: int, n: int, lanes: int, warps: int) -> gl.BlockedLayout:
    """Each lane holds every share of an output, and neighbouring lanes store neighbours."""
    across = min(lanes, n)
    return gl.BlockedLayout([slices, 1, 1], [1, across, lanes // across], [1, 1, warps], [1, 2, 0])


@gluon.jit
def store(
    shares: gl.tensor,
    out: gl.tensor,
    bias: gl.tensor,
    corner: gl.tuple,
    sizes: gl.tuple,
    BM: gl.constexpr,
    LANES: gl.constexpr,
) -> None:
    """`shares` is `[waves along K, n, m]`. Where BM is 1, its rows are copies of that one."""
    LAYOUT: gl.constexpr = _by_output(shares.shape[0], shares.shape[1], LANES, gl.num_warps())
    SUMMED: gl.constexpr = gl.SliceLayout(0, LAYOUT)
    total = gl.sum(gl.convert_layout(shares, LAYOUT), 0)
    m = gl.arange(0, shares.shape[2], gl.SliceLayout(0, SUMMED))[None, :]
    n = gl.arange(0, shares.shape[1], gl.SliceLayout(1, SUMMED))[:, None]
    splitting.store(
        total, out, bias, gl.where(m < BM, corner[0] + m, sizes[0]), corner[1] + n, sizes
    )
