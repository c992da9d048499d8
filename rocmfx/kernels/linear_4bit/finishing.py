"""From fp32 sums to results: the bias, the adapter, the activation, the gate and the residuals.

A workgroup that has all of K does this itself. Otherwise each writes its share in fp32, and one
more launch adds the shares of all weights in a fixed order. Either way the result is rounded once.
"""

from typing import Any

from torch import Tensor

from rocmfx import _triton
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import overlap
from rocmfx.kernels.activations import activate
from rocmfx.kernels.base import Tensors
from rocmfx.kernels.linear.few_rows import summed
from rocmfx.kernels.linear_4bit import siblings
from rocmfx.kernels.parts import epilogue
from rocmfx.problems.parts import Joined
from rocmfx.targets import Target

_BLOCK = 256


@triton.jit
def halves(shares: tl.tensor, is_up: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sums along the first axis of the gate's shares, and of the others."""
    return tl.sum(tl.where(is_up, 0.0, shares), 0), tl.sum(tl.where(is_up, shares, 0.0), 0)


@triton.jit
def _layer(
    y: tl.tensor, bias: tl.tensor, Lowered: tl.tensor, Up: tl.tensor, m: tl.tensor, n: tl.tensor,
    rows: int, WIDTH: tl.constexpr, RANK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if bias is not None:
        y += tl.load(bias + n, n < WIDTH).to(tl.float32)
    return epilogue.adapted(y, Lowered, Up, m, m < rows, n, n < WIDTH, rows, RANK)


@triton.jit
def write(
    y: tl.tensor, out: tl.tensor, m: tl.tensor, n: tl.tensor, rows: int, WIDTH: tl.constexpr
) -> None:
    """Rows `m` and outputs `n` of a result, or of this workgroup's share of it."""
    offsets = (tl.program_id(1).to(tl.int64) * rows + m) * WIDTH + n
    tl.store(out + offsets, y, (m < rows) & (n < WIDTH))


@triton.jit
def store(
    total: tl.tensor, up: tl.tensor, m: tl.tensor, n: tl.tensor, which: tl.tensor, rows: int,
    outs: tl.tuple, biases: tl.tuple, Lowered: tl.tuple, Ups: tl.tuple, Residuals: tl.tuple,
    WIDTHS: tl.constexpr, RANKS: tl.constexpr, ACTIVATION: tl.constexpr,
) -> None:  # fmt: skip
    """Finish rows `m` and outputs `n` of the weight `which`. `up` is None but under a gate."""
    for i in tl.static_range(len(outs)):
        if len(outs) == 1 or which == i:
            y = _layer(total, biases[i], Lowered[i], Ups[i], m, n, rows, WIDTHS[i], RANKS[i])
            y = activate(y, ACTIVATION)
            if up is not None:
                y *= _layer(up, biases[1], Lowered[1], Ups[1], m, n, rows, WIDTHS[1], RANKS[1])
            if Residuals is not None:
                y = epilogue.added(y, Residuals, m * WIDTHS[i] + n, (m < rows) & (n < WIDTHS[i]))
            write(y, outs[i], m, n, rows, WIDTHS[i])


@triton.jit(do_not_specialize=["rows"])
def linear_4bit_finish(
    first: tl.tensor, others: tl.tuple, outs: tl.tuple, biases: tl.tuple, Lowered: tl.tuple,
    Ups: tl.tuple, Residuals: tl.tuple, rows: int, WIDTHS: tl.constexpr, RANKS: tl.constexpr,
    ACTIVATION: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr, HURRIES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """`first` and `others` have each weight's shares, as `[SPLITS, M, N]`."""
    GATED: tl.constexpr = len(outs) < len(WIDTHS)
    row, start, which, width = siblings.place(WIDTHS, GATED, 1, BLOCK * 2 if GATED else BLOCK, 1)
    n = start + tl.arange(0, BLOCK)
    m, at, inside = row + tl.zeros_like(n), row * width + n, n < width
    shares = siblings.chosen((first,) + others, which)  # noqa: RUF005
    if HURRIES:
        overlap.begin(OVERLAP)
    else:
        overlap.wait(OVERLAP)
    total = summed(shares + at, inside, rows * width, SPLITS)
    up = summed(others[0] + at, inside, rows * width, SPLITS) if GATED else None
    store(
        total, up, m, n, which, rows,
        outs, biases, Lowered, Ups, Residuals, WIDTHS, RANKS, ACTIVATION,
    )  # fmt: skip


def plain_ending(
    outs: Tensors, biases: tuple[Tensor | None, ...], target: Target
) -> dict[str, Any]:
    """The arguments of `store` for products with nothing after their biases."""
    nothing = epilogue.arguments(outs[0], Joined(), len(outs), target)
    return {"outs": outs, "biases": biases, **nothing, "ACTIVATION": "none"}


def add_up(shares: Tensors, ending: dict[str, Any], target: Target, hurries: bool = False) -> None:
    """`ending` has the arguments that `store` takes by the same names."""
    splits, rows, _ = shares[0].shape
    _triton.launch(
        linear_4bit_finish,
        (rows * sum(-(-out.shape[1] // _BLOCK) for out in ending["outs"]),),
        shares[0],
        others=shares[1:],
        **ending,
        rows=rows,
        WIDTHS=tuple(each.shape[2] for each in shares),
        SPLITS=splits,
        BLOCK=_BLOCK,
        HURRIES=hurries,
        **overlap.options(target),
    )
