"""The parts as an op's arguments: a list of tensors and a list of numbers."""

from collections.abc import Sequence

from torch import Tensor

from rocmfx.problems.parts import Adapter, Branch, Joined, Norm

_NO_NORM = [0.0] * 4


def flattened(joined: Joined | None) -> tuple[list[Tensor | None], list[float]]:
    """Both lists are empty where there are no parts."""
    if joined is None:
        return [], []
    branch, numbers = joined.branch, []
    tensors = [branch.residual if branch else None]
    for norm in (branch.norm if branch else None, joined.norm):
        tensors += [norm.weight, norm.bias] if norm else [None, None]
        numbers += [1.0, norm.eps, float(norm.centred), norm.weight_offset] if norm else _NO_NORM
    for each in joined.adapters:
        tensors += [each.down, each.up] if each else [None, None]
        numbers.append(each.scale if each else 0.0)
    return [*tensors, *joined.residuals], numbers


def restored(tensors: Sequence[Tensor | None], numbers: Sequence[float]) -> Joined:
    """The parts again, with their tensors contiguous, as the kernels read them."""
    if not tensors:
        return Joined()
    given, number = (x if x is None else x.contiguous() for x in tensors), iter(numbers)

    def norm() -> Norm | None:
        weight, bias = next(given), next(given)
        is_there, eps, centred, offset = (next(number) for _ in _NO_NORM)
        return Norm(eps, weight, bias, bool(centred), offset) if is_there else None

    def adapter(scale: float) -> Adapter | None:
        down, up = next(given), next(given)
        return None if down is None or up is None else Adapter(down, up, scale)

    residual, inner, outer = next(given), norm(), norm()
    branch = None if residual is None else Branch(residual, inner)
    adapters = tuple(map(adapter, number))
    return Joined(branch, outer, adapters, tuple(x for x in given if x is not None))


def extra_results(x: Tensor, tensors: Sequence[Tensor | None]) -> list[Tensor]:
    """Memory for the results that follow the product's own: the branch's sum, if there is one."""
    return [x.new_empty(x.shape)] if tensors and tensors[0] is not None else []
