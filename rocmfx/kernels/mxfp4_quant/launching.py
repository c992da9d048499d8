"""What the launchers of the Triton and Gluon quantisers share."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocmfx import targets
from rocmfx._triton.triton_language import tl
from rocmfx.kernels import producing
from rocmfx.kernels.base import Tensors, Tile
from rocmfx.kernels.mxfp4_quant.reference import CARRIES, PADDING_SCALE, shuffled_shape
from rocmfx.kernels.ops import launcher
from rocmfx.problems.mxfp4_quant import BLOCK, Mxfp4Quant
from rocmfx.targets import Target


@dataclass(frozen=True)
class Specialisation:
    """The constants that a quantiser is compiled for. Kernels call it `S`."""

    total_dtype: tl.dtype
    activation: str
    norm: bool
    inner_dtype: tl.dtype
    factor_offset: float
    dtype: tl.dtype
    carry: int
    """The scale mode's entry in `CARRIES`."""
    torchao_rceil: bool
    inverse_at_zero: float | None
    """What torchao multiplies by under scale 0. None keeps to the formula."""
    native: bool
    """Encode with gfx950's own conversion."""
    shuffled_columns: int
    """The scales in a row, if they are to be shuffled, and otherwise 0."""


class Outputs(NamedTuple):
    codes: Tensor
    scales: Tensor
    total: Tensor | None
    value: Tensor | None


Launcher = Callable[[Mxfp4Quant, Outputs, Target, list[int]], None]


def why_one_pass(problem: Mxfp4Quant) -> str:
    return f"one pass over each row of {problem.x.shape[-1]} gives both its codes and its scales"


def why_not_matrices(*operands: Tensor | None) -> str | None:
    """Why one of these is not contiguous rows that lie a constant distance apart."""
    for x in operands:
        if x is None or x.is_contiguous():
            continue
        leading = [(size, stride) for size, stride in zip(x.shape[:-1], x.stride()) if size != 1]
        is_even = all(a[1] == b[0] * b[1] for a, b in itertools.pairwise(leading))
        if x.stride(-1) != 1 or not is_even or (leading and leading[-1][1] < x.shape[-1]):
            return f"it needs evenly spaced contiguous rows, not strides {x.stride()}"
    return None


def specialisation_of(problem: Mxfp4Quant, target: Target) -> Specialisation:
    is_rceil = problem.scale_mode == "rceil"
    return Specialisation(
        total_dtype=producing.TRITON_DTYPES[problem.total_dtype],
        activation=problem.activation,
        norm=problem.eps is not None,
        inner_dtype=producing.TRITON_DTYPES[problem.inner_dtype],
        factor_offset=problem.factor_offset,
        dtype=producing.TRITON_DTYPES[problem.dtype],
        carry=CARRIES[problem.scale_mode],
        torchao_rceil=problem.like_torchao and is_rceil,
        inverse_at_zero=(1.0 if is_rceil else 2.0**126) if problem.like_torchao else None,
        native=target.fp4_conversion,
        shuffled_columns=problem.width // BLOCK if problem.shuffle else 0,
    )


def _allocate(problem: Mxfp4Quant) -> Outputs:
    x, width = problem.x, problem.width
    rows = x.numel() // max(width, 1)
    shape = shuffled_shape(rows, width // BLOCK) if problem.shuffle else (rows, width // BLOCK)
    return Outputs(
        x.new_empty((rows, width // 2), dtype=torch.uint8),
        x.new_empty(shape, dtype=torch.uint8),
        *producing.allocate_kept(problem),
    )


def _present(outputs: Outputs) -> list[Tensor]:
    return [output for output in outputs if output is not None]


def _fake(*args: Any) -> list[Tensor]:
    names = (field.name for field in fields(Mxfp4Quant))
    return _present(_allocate(Mxfp4Quant(**dict(zip(names, args)))))


def as_op(name: str, launch: Launcher) -> Callable[[Mxfp4Quant, Target, Tile], Tensors]:
    """Register a launcher as an opaque op whose arguments are the fields of the problem."""

    @launcher(name, _fake)
    def op(
        x: Tensor,
        residual: Tensor | None,
        total_dtype: torch.dtype,
        activation: str,
        eps: float | None,
        inner_dtype: torch.dtype,
        factor: Tensor | None,
        factor_offset: float,
        keep_total: torch.dtype | None,
        keep_value: torch.dtype | None,
        width: int,
        dtype: torch.dtype,
        scale_mode: str,
        shuffle: bool,
        like_torchao: bool,
        target: str,
        tile: list[int],
    ) -> list[Tensor]:
        problem = Mxfp4Quant(
            x=x,
            width=width,
            dtype=dtype,
            scale_mode=scale_mode,
            shuffle=shuffle,
            like_torchao=like_torchao,
            residual=residual,
            total_dtype=total_dtype,
            activation=activation,
            eps=eps,
            inner_dtype=inner_dtype,
            factor=factor,
            factor_offset=factor_offset,
            keep_total=keep_total,
            keep_value=keep_value,
        )
        outputs = _allocate(problem)
        if outputs.scales.numel() * BLOCK != x.numel():
            outputs.scales.fill_(PADDING_SCALE)
        if x.numel():
            launch(problem, outputs, targets.of_key(target), tile)
        return _present(outputs)

    def run(problem: Mxfp4Quant, target: Target, tile: Tile) -> Tensors:
        arguments: list[Any] = [*vars(problem).values(), target.key, list(tile)]
        return tuple(op(*arguments))

    return run
