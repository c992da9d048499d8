"""What the kernels that decode their weight share: an op signature, a launch and a base class."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from rocmfx import _torch, _triton, targets
from rocmfx.kernels import overlap
from rocmfx.kernels.base import Tensors, Tile
from rocmfx.kernels.linear_4bit import expanding, finishing, formats, operands
from rocmfx.kernels.ops import launcher
from rocmfx.kernels.parts import epilogue, flat, rules
from rocmfx.problems.linear_4bit import MOST_MERGED_ROWS, Linear4bit, format_of
from rocmfx.problems.parts import Joined
from rocmfx.targets import Target

_MOST_ROWS_WORTH_TIMING = 1024
MOST_ROWS_THAT_PAY = 128


class Call(NamedTuple):
    """The operands of one call, as kernels read them. Most have an entry for each weight."""

    x: Tensor
    words: Tensors
    scales: Tensors
    nested: Tensors
    """For double quantisation: the book, the scales and the offset of each of `scales` in turn."""
    format: formats.Format
    biases: tuple[Tensor | None, ...]
    activation: str
    gated: bool
    joined: Joined
    outs: Tensors
    total: Tensor | None
    """For the sum of a branch."""

    @property
    def widths(self) -> tuple[int, ...]:
        return tuple(words.shape[0] for words in self.words)

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.x.shape[0], sum(self.widths), self.x.shape[1]

    @property
    def is_plain(self) -> bool:
        return len(self.words) == 1 and self.activation == "none" and not self.joined.parts()

    def launch(
        self,
        kernel: Any,
        target: Target,
        BM: int,
        BN: int,
        SPLITS: int,
        inputs: Tensor | None = None,
        across: int = 0,
        hurries: bool = False,
        **own: Any,
    ) -> None:
        """Launch a workgroup for each tile and split of K.

        `inputs` is x in the order in which the kernel reads it, and `own` are its own arguments.
        `across` is how many workgroups share the outputs, if not as few as the tile allows.
        If it `hurries`, the launch that finishes a split lets the next kernel start at once.
        """
        (m, _, k), widths = self.sizes, self.widths
        ending = last = {
            "outs": self.outs,
            "biases": self.biases,
            **epilogue.arguments(self.x, self.joined, len(widths), target),
            "ACTIVATION": self.activation,
        }
        if SPLITS > 1:
            shares = tuple(self.x.new_empty((SPLITS, m, n), dtype=torch.float32) for n in widths)
            ending = finishing.plain_ending(shares, (None,) * len(widths), target)
        gated = self.gated and SPLITS == 1
        across = across or sum(-(-n // BN) for n in ((2 * widths[0],) if gated else widths))
        _triton.launch(
            kernel,
            (-(-m // BM) * across, SPLITS),
            self.x if inputs is None else inputs,
            words=self.words,
            scales=self.scales,
            nested=self.nested,
            **ending,
            rows=m,
            WIDTHS=widths,
            GATED=gated,
            K=k,
            FORMAT=self.format,
            BM=BM,
            BN=BN,
            SPLITS=SPLITS,
            **own,
            **overlap.options(target),
        )
        if SPLITS > 1:
            finishing.add_up(shares, last, target, hurries)


def _allocate(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    dtype: torch.dtype,
    gated: bool,
    parts: Sequence[Tensor | None],
    *rest: Any,
) -> list[Tensor]:
    codes = weights[: 1 if gated else None : len(weights) // len(biases)]
    outs = [x.new_empty((x.shape[0], each.shape[0]), dtype=dtype) for each in codes]
    return outs + flat.extra_results(x, parts)


def as_op(
    name: str, launch: Callable[[Call, Target, list[int]], None]
) -> Callable[..., list[Tensor]]:
    @launcher(name, _allocate)
    def op(
        x: Tensor,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor | None],
        dtype: torch.dtype,
        gated: bool,
        parts: Sequence[Tensor | None],
        constants: Sequence[float],
        activation: str,
        block: int,
        swizzled: bool,
        book: list[float],
        target: str,
        tile: list[int],
    ) -> list[Tensor]:
        """`weights` has the tensors of each in turn. `parts` and `constants` are `flat`'s."""
        results = _allocate(x, weights, biases, dtype, gated, parts)
        x, *tensors = map(formats.aligned, (x, *weights))
        step, count = len(weights) // len(biases), 1 if gated else len(biases)
        call = Call(
            x,
            words=tuple(codes.view(torch.int32) for codes in tensors[::step]),
            scales=tuple(tensors[1::step]),
            nested=tuple(each for index, each in enumerate(tensors) if index % step > 1),
            format=formats.format_of(block, swizzled, tuple(book), x.dtype),
            biases=tuple(biases),
            activation=activation,
            gated=gated,
            joined=flat.restored(parts, constants),
            outs=tuple(results[:count]),
            total=results[count] if results[count:] else None,
        )
        launch(call, targets.of_key(target), tile)
        return results

    return op


class DecodingKernel(operands.Trainable):
    op: ClassVar[Callable[..., list[Tensor]]]

    def refusal(self, problem: Linear4bit, target: Target) -> str | None:
        reason = None if problem.is_plain else _why_not_merged(problem)
        return reason or operands.why_not(problem, target)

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
        weights = list(map(formats.flattened, operands.weights_of(problem, packs)))
        tensors, constants = flat.flattened(problem.joined)
        results = type(self).op(
            x,
            weights=[tensor for weight in weights for tensor in weight.tensors],
            biases=operands.biases_of(problem),
            dtype=problem.x.dtype,
            gated=problem.gated,
            parts=tensors,
            constants=constants,
            activation=problem.activation,
            block=weights[0].block,
            swizzled=weights[0].swizzled,
            book=weights[0].book,
            target=target.key,
            tile=list(tile),
        )
        return tuple(results)


def _why_not_merged(problem: Linear4bit) -> str | None:
    if problem.input_scale_mode:
        return "with a quantised input, it takes one weight and nothing more"
    if not _torch.surely(problem.x.shape[0] <= MOST_MERGED_ROWS):
        return f"above {MOST_MERGED_ROWS} rows, it takes one weight and nothing more"
    if any(format_of(weight) != format_of(problem.weights[0]) for weight in problem.weights):
        return "the weights have different formats"
    return rules.why_not(problem.joined)


def why_too_many_rows(problem: Linear4bit, most: int) -> str | None:
    """A symbolic M is not refused: the launcher gives many rows to the Triton kernel."""
    if isinstance(m := problem.x.shape[0], int) and m > most:
        return f"it is for at most {most} rows, not {m}"
    return None


def _why_not_worth_it(problem: Linear4bit, most_rows: int) -> str | None:
    if (m := problem.sizes[0]) > most_rows:
        return f"with M={m} rows, decoding the weight once costs less than decoding it in each tile"
    return None
