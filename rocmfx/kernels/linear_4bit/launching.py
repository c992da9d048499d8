"""What the kernels that decode their weight share: an op signature, a launch and a base class."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from rocmfx import _torch, _triton, targets
from rocmfx.kernels import overlap
from rocmfx.kernels.base import Tensors, Tile
from rocmfx.kernels.linear_4bit import expanding, formats, operands, splitting
from rocmfx.kernels.ops import launcher
from rocmfx.problems.linear_4bit import Linear4bit
from rocmfx.targets import Target

_MOST_ROWS_WORTH_TIMING = 1024
MOST_ROWS_THAT_PAY = 128


class Call(NamedTuple):
    """The operands of one call, as kernels read them."""

    x: Tensor
    words: Tensor
    scales: Tensor
    nested: tuple[Tensor, ...]
    """For double quantisation: the book, the scales and the offset of `scales`."""
    format: formats.Format
    bias: Tensor | None
    out: Tensor

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.x.shape[0], self.words.shape[0], self.x.shape[1]

    def launch(
        self, kernel: Any, target: Target, BM: int, BN: int, SPLITS: int, **constants: Any
    ) -> None:
        """Launch a workgroup for each tile and split of K. `constants` are the kernel's own."""
        m, n, k = self.sizes
        shares = splitting.shares_for(self.out, SPLITS)
        _triton.launch(
            kernel,
            (-(-m // BM) * -(-n // BN), SPLITS),
            self.x,
            words=self.words,
            scales=self.scales,
            nested=self.nested,
            out=shares,
            bias=self.bias if SPLITS == 1 else None,
            rows=m,
            N=n,
            K=k,
            FORMAT=self.format,
            BM=BM,
            BN=BN,
            SPLITS=SPLITS,
            **constants,
            **overlap.options(target),
        )
        if SPLITS > 1:
            splitting.add_up(shares, self.bias, self.out, target)


def _allocate(x: Tensor, weight: list[Tensor], dtype: torch.dtype, *rest: Any) -> Tensor:
    return x.new_empty((x.shape[0], weight[0].shape[0]), dtype=dtype)


def as_op(name: str, launch: Callable[[Call, Target, list[int]], None]) -> Callable[..., Tensor]:
    @launcher(name, _allocate)
    def op(
        x: Tensor,
        weight: list[Tensor],
        dtype: torch.dtype,
        block: int,
        swizzled: bool,
        book: list[float],
        bias: Tensor | None,
        target: str,
        tile: list[int],
    ) -> Tensor:
        out = _allocate(x, weight, dtype)
        x, codes, scales, *nested = map(formats.aligned, (x, *weight))
        constants = formats.format_of(block, swizzled, tuple(book), x.dtype)
        call = Call(x, codes.view(torch.int32), scales, tuple(nested), constants, bias, out)
        launch(call, targets.of_key(target), tile)
        return out

    return op


class DecodingKernel(operands.Trainable):
    op: ClassVar[Callable[..., Tensor]]

    def refusal(self, problem: Linear4bit, target: Target) -> str | None:
        return operands.why_not(problem, target)

    def why_not_timed(self, problem: Linear4bit, target: Target) -> str | None:
        return _why_not_worth_it(problem, _MOST_ROWS_WORTH_TIMING)

    def why_not_by_default(self, problem: Linear4bit, target: Target) -> str | None:
        return _why_not_worth_it(problem, MOST_ROWS_THAT_PAY)

    def why_by_default(self, problem: Linear4bit, target: Target) -> str:
        rows = f"M={problem.sizes[0]} is at most {MOST_ROWS_THAT_PAY} rows"
        return f"{rows}, so decoding the weight in each tile costs less than storing it decoded"

    def why_not_trained(self, problem: Linear4bit, target: Target) -> str | None:
        """It binds `quantize` too, which no advice does."""
        if reason := operands.why_not_trained(problem):
            return reason
        if _torch.is_symbolic(problem.x.shape[0]):
            return "it trains on changing lengths, and is slow on long ones"
        return _why_not_worth_it(problem, _MOST_ROWS_WORTH_TIMING)

    def apply(self, problem: Linear4bit, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        if problem.input_scale_mode:
            x = expanding.expand(*operands.quantised_input(problem))
        else:
            x = problem.x.contiguous()
        weight = formats.flattened(operands.weight_of(problem, packs))
        out = type(self).op(
            x,
            weight=weight.tensors,
            dtype=problem.x.dtype,
            block=weight.block,
            swizzled=weight.swizzled,
            book=weight.book,
            bias=operands.bias_of(problem),
            target=target.key,
            tile=list(tile),
        )
        return (out,)


def why_too_many_rows(problem: Linear4bit, most: int) -> str | None:
    """A symbolic M is not refused: the launcher gives many rows to the Triton kernel."""
    if isinstance(m := problem.x.shape[0], int) and m > most:
        return f"it is for at most {most} rows, not {m}"
    return None


def _why_not_worth_it(problem: Linear4bit, most_rows: int) -> str | None:
    if (m := problem.sizes[0]) > most_rows:
        return f"with M={m} rows, decoding the weight once costs less than decoding it in each tile"
    return None
