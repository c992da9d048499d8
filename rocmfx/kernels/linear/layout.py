"""aiter's preshuffled weight layout, in which a wave reads its matrix operand in one sweep."""

import torch
from torch import Tensor

from rocmfx.kernels.base import why_not_half
from rocmfx.problems.linear import Linear

_VECTOR_BYTES = 16
_SMALLEST_WEIGHT = 2**20  # elements; below this, a GEMM's time does not go to reading the weight


def can_shuffle(n: int, k: int, layout: tuple[int, int] = (16, 16)) -> bool:
    """Whether an `[n, k]` weight can be shuffled: with `layout = (IN, IK)`, whether `n` is a
    multiple of `IN` and `k` of `2 * IK`."""
    return why_not_shuffled(n, k, layout) is None


def shuffle_weight(w: Tensor, layout: tuple[int, int] = (16, 16)) -> Tensor:
    """A new contiguous tensor of the shape of `w`, which is `[..., N, K]`, in aiter's layout.

    Each panel of `IN` rows is stored as 16 bytes from each of its rows in turn, then their next
    16 bytes, and so on.
    """
    if w.dim() < 2:
        raise ValueError(f"rocmfx: shuffle_weight needs a weight [..., N, K], not {list(w.shape)}")
    n, k = w.shape[-2:]
    vector = _VECTOR_BYTES // w.element_size()
    if reason := why_not_shuffled(n, k, layout):
        rule = f"with layout={tuple(layout)}, N must be a multiple of IN and K of 2 * IK"
        raise ValueError(f"rocmfx: cannot shuffle this weight: {reason} ({rule})")
    if 2 * layout[1] % vector:
        raise ValueError(
            f"rocmfx: with layout={tuple(layout)}, 2 * IK must be a multiple of {vector}"
        )
    panels = w.reshape(*w.shape[:-2], n // layout[0], layout[0], k // vector, vector)
    shuffled = panels.transpose(-3, -2).clone(memory_format=torch.contiguous_format)
    return shuffled.view(w.shape)


def why_not_shuffled(n: int, k: int, layout: tuple[int, int] = (16, 16)) -> str | None:
    if len(layout) != 2 or not all(isinstance(size, int) and size > 0 for size in layout):
        raise ValueError(f"rocmfx: layout must be two positive integers (IN, IK), not {layout!r}")
    rules = ("N", n, layout[0]), ("K", k, 2 * layout[1])
    broken = [
        f"{name}={size} is not a multiple of {step}" for name, size, step in rules if size % step
    ]
    return " and ".join(broken) or None


def why_too_small(n: int, k: int) -> str | None:
    if n * k < _SMALLEST_WEIGHT:
        return f"N*K={n * k} (N={n}, K={k}) is under {_SMALLEST_WEIGHT}, too small to gain"
    return None


def why_large_enough(n: int, k: int) -> str:
    return f"N*K={n * k} (N={n}, K={k}) is {_SMALLEST_WEIGHT} or more"


def why_ineligible(problem: Linear, shuffled: bool = True) -> str | None:
    """The limits that every matrix-unit kernel here shares: the shape, then the dtype.

    A weight that is read where it lies may have any number of outputs.
    """
    k = problem.x.shape[1]
    for n in problem.widths:
        if reason := why_not_shuffled(n, k, (16 if shuffled else 1, 16)):
            return reason
        if n == 0 or k == 0:
            return f"the weight is empty (N={n}, K={k})"
    return why_not_half(problem.x.dtype)
