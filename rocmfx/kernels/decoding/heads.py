"""The norm and the rotation of a few heads, in registers.

A head is held twice: in its own order, and with each column's partner in that column's place. So
a rotation moves nothing between lanes. Reading is apart from computing, so that a kernel can have
all its first loads in flight together. `H` is a `Steps`, and `R` is a `Pairing`.
"""

from typing import Any, NamedTuple

from rocmfx._triton.triton_language import tl, triton


class Steps(NamedTuple):
    """The constants of a `HeadSteps`."""

    eps: float | None = None  # None where there is no norm
    centred: bool = False
    weight_offset: float = 0.0
    norm_is_last: bool = False
    rotated: bool = False

    def numbers(self) -> list[float]:
        """As an op's argument."""
        return [-1.0 if self.eps is None else self.eps, *map(float, self[1:])]  # type: ignore[arg-type]

    @staticmethod
    def of(numbers: Any) -> "Steps":
        eps, centred, offset, is_last, rotated = numbers
        return Steps(None if eps < 0 else eps, bool(centred), offset, bool(is_last), bool(rotated))


class Pairing(NamedTuple):
    """The constants of a `Rotation`."""

    width: int = 0
    interleaved: bool = False
    by_pair: bool = False


@triton.jit
def _is_first(column: tl.tensor, R: tl.constexpr) -> tl.tensor:
    return column % 2 == 0 if R.interleaved else column < R.width // 2


@triton.jit
def _partner(column: tl.tensor, R: tl.constexpr) -> tl.tensor:
    """Of a column that is rotated."""
    return column ^ 1 if R.interleaved else (column + R.width // 2) % R.width


@triton.jit
def read_tables(
    tables: tl.tuple, batch: tl.tensor, column: tl.tensor, R: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each column's cosine and sine, if there are tables."""
    read = ()
    for i in tl.static_range(len(tables)):
        entry = column
        if R.by_pair:
            entry = column // 2 if R.interleaved else column % (R.width // 2)
        pointers = tables[i][0] + batch.to(tl.int64) * tables[i][1] + entry * tables[i][2]
        read += (tl.load(pointers, column < R.width, 0.0),)  # type: ignore[assignment]
    return read


@triton.jit
def _read_twice(
    start: tl.tensor,
    stride: int,
    column: tl.tensor,
    SIZE: tl.constexpr,
    PAIRED: tl.constexpr,
    R: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    own = tl.load(start + column * stride, column < SIZE, 0.0)
    other = own
    if PAIRED:
        other = tl.load(start + _partner(column, R) * stride, column < R.width, 0.0)
    return own, other


@triton.jit
def read(
    start: tl.tensor,
    stride: int,
    affine: tl.tuple,
    column: tl.tensor,
    SIZE: tl.constexpr,
    H: tl.constexpr,
    R: tl.constexpr,
) -> tuple[Any, ...]:
    """Load the heads at `start`, and their norm's weight and bias: each a view, or `()`."""
    PAIRED: tl.constexpr = H.rotated and not H.norm_is_last
    weight, bias = (), ()
    if len(affine[0]) > 0:
        weight = _read_twice(affine[0][0], affine[0][1], column, SIZE, PAIRED, R)
    if len(affine[1]) > 0:
        bias = _read_twice(affine[1][0], affine[1][1], column, SIZE, PAIRED, R)
    return _read_twice(start, stride, column, SIZE, H.rotated, R), weight, bias


@triton.jit
def _normed(
    own: tl.tensor,
    other: tl.tensor,
    loaded: tl.tuple,
    column: tl.tensor,
    SIZE: tl.constexpr,
    H: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    _, weight, bias = loaded
    if H.centred:
        mean = tl.sum(own, 1)[:, None] * (1 / SIZE)
        own, other = tl.where(column < SIZE, own - mean, 0.0), other - mean
    factor = tl.rsqrt(tl.sum(own * own, 1)[:, None] * (1 / SIZE) + H.eps)
    own, other = own * factor, other * factor
    if len(weight) > 0:
        own *= weight[0].to(tl.float32) + H.weight_offset
        other *= weight[1].to(tl.float32) + H.weight_offset
    if len(bias) > 0:
        own, other = own + bias[0].to(tl.float32), other + bias[1].to(tl.float32)
    return own, other


@triton.jit
def prepared(
    loaded: tl.tuple,
    tables: tl.tuple,
    column: tl.tensor,
    SIZE: tl.constexpr,
    H: tl.constexpr,
    R: tl.constexpr,
) -> tl.tensor:
    """What `read` has loaded, after its steps. It is in its own dtype, and zero past SIZE."""
    own, other = loaded[0][0].to(tl.float32), loaded[0][1].to(tl.float32)
    if H.eps is not None and not H.norm_is_last:
        own, other = _normed(own, other, loaded, column, SIZE, H)
    if H.rotated:
        cos, sin = tables[0].to(tl.float32), tables[1].to(tl.float32)
        turned = own * cos + other * tl.where(_is_first(column, R), -sin, sin)
        own = tl.where(column < R.width, turned, own)
    if H.eps is not None and H.norm_is_last:
        own, other = _normed(own, other, loaded, column, SIZE, H)
    return own.to(loaded[0][0].dtype)
