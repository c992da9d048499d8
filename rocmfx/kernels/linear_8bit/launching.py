"""From tensors to launches: the one op behind our 8-bit GEMM."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from rocmfx import _triton, targets
from rocmfx._triton.triton_language import tl
from rocmfx.kernels import codes, overlap
from rocmfx.kernels.constants import Constants
from rocmfx.kernels.linear.few_rows import WIDEST_STRIDE
from rocmfx.kernels.linear.launching import finish
from rocmfx.kernels.linear.tiles import FEW_ROWS, GemmTile
from rocmfx.kernels.linear_8bit import hopper, operands, product, vendor
from rocmfx.kernels.linear_8bit.tiles import prefetched, tiles
from rocmfx.kernels.ops import launcher
from rocmfx.problems.linear_8bit import WHOLE, Linear8bit, Weight8bit, stored
from rocmfx.targets import Target


class _Specialisation(NamedTuple):
    x_rows: int
    """With the next three, the sizes of the blocks that share a scale."""
    x_depth: int
    weight_rows: int
    weight_depth: int
    is_native: bool
    sums_integers: bool
    decoded_dtype: "tl.dtype"
    worth: float
    is_tall: bool
    """The sums are `[rows, outputs]`, and not the reverse."""
    prefetched: int
    admits_early: bool
    """The next kernel may start at once, and not only after the loop."""


_constants = functools.cache(Constants)


def solve(
    problem: Linear8bit, target: Target, tile: Sequence[int], on_hopper: bool = False
) -> list[Tensor]:
    """For a problem whose weights are codes. `on_hopper` gives many rows to that kernel."""
    x, weights = problem.x, [x for x in problem.weights if isinstance(x, Weight8bit)]
    return _linear_8bit(
        stored(x),
        x_scales=x.scales if isinstance(x, Weight8bit) else None,
        weights=[weight.codes for weight in weights],
        scales=[weight.scales for weight in weights],
        biases=problem.biases,
        gated=problem.gated,
        dtype=problem.dtype,
        blocks=[*(x.block if isinstance(x, Weight8bit) else (WHOLE, WHOLE)), *weights[0].block],
        activation=problem.activation,
        target=target.key,
        tile=tile,
        on_hopper=on_hopper,
    )


def _empty_results(
    x: Tensor,
    x_scales: object,
    weights: Sequence[Tensor],
    scales: object,
    biases: object,
    gated: bool,
    dtype: torch.dtype,
    *unused: object,
) -> list[Tensor]:
    kept = weights[:1] if gated else weights
    return [x.new_empty(x.shape[0], weight.shape[0], dtype=dtype) for weight in kept]


@launcher("linear_8bit", _empty_results)
def _linear_8bit(
    x: Tensor,
    x_scales: Tensor | None,
    weights: Sequence[Tensor],
    scales: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    gated: bool,
    dtype: torch.dtype,
    blocks: Sequence[int],
    activation: str,
    target: str,
    tile: Sequence[int],
    on_hopper: bool,
) -> list[Tensor]:
    """Without a `tile`, one is picked for this call, or many rows go to the vendor's GEMM."""
    gpu = targets.of_key(target)
    if x.stride(1) != 1 or x.stride(0) > WIDEST_STRIDE:
        x = x.contiguous()
    block = blocks[2], blocks[3]
    problem = Linear8bit(
        x if x_scales is None else Weight8bit(x, x_scales.contiguous(), (blocks[0], blocks[1])),
        tuple(Weight8bit(each, scale.contiguous(), block) for each, scale in zip(weights, scales)),
        tuple(None if bias is None else bias.contiguous() for bias in biases),
        dtype,
        activation,
        gated,
    )
    if not (tile or on_hopper) and vendor.is_faster(problem, gpu):
        return vendor.solve(problem, gpu)
    outs = _empty_results(x, x_scales, weights, scales, biases, gated, dtype)
    if on_hopper and (tile or len(x) > FEW_ROWS):
        hopper.launch(problem, outs, gpu, hopper.Tile(*tile) if tile else hopper.TILE)
    elif len(x):
        _launch(problem, outs, gpu, GemmTile(*tile) if tile else tiles(problem, gpu)[0])
    return outs


def _launch(problem: Linear8bit, outs: list[Tensor], target: Target, tile: GemmTile) -> None:
    x, weights = problem.x, [each for each in problem.weights if isinstance(each, Weight8bit)]
    rows, widths, is_split = problem.rows, tuple(problem.widths), tile.splits > 1
    parts = (tile.splits, rows)
    sums = [outs[0].new_empty(*parts, n, dtype=torch.float32) for n in widths if is_split]
    blocks = sum(-(-out.shape[-1] // tile.outputs) for out in sums or outs)
    of_x, of_weight = operands.formats(problem, target)
    decoding = codes.decoding(of_weight, target, stored(x).dtype if tile.rows > 1 else None)
    step = min(tile.depth, operands.longest_run(problem) * tile.slices)
    _triton.launch(
        product.rocmfx_linear_8bit,
        (blocks * -(-rows // tile.rows), tile.splits),
        codes.for_kernel(x.codes, target) if isinstance(x, Weight8bit) else x,
        XScales=x.scales if isinstance(x, Weight8bit) else None,
        Weights=tuple(codes.for_kernel(weight.codes, target) for weight in weights),
        Scales=tuple(weight.scales for weight in weights),
        Biases=(None,) * len(widths) if is_split else problem.biases,
        Outs=tuple(sums or outs),
        widths=widths,
        rows=rows,
        depth=problem.depth,
        x_stride=stored(x).stride(0),
        n_stride=weights[0].codes.stride(0),
        k_stride=weights[0].codes.stride(1),
        XD=None if of_x is None else codes.constants(of_x, target),
        WD=_constants(decoding),
        S=_constants(_specialisation(problem, weights[0], decoding, target, tile)),
        BM=tile.rows,
        BN=tile.outputs,
        BK=step,
        UNROLL=tile.depth // step,
        SLICES=tile.slices,
        SPLITS=tile.splits,
        STAGES=tile.stages,
        EVEN=problem.depth % step == 0,
        ACTIVATION="none" if is_split else problem.activation,
        GATED=problem.gated and not is_split,
        num_warps=tile.warps,
        **overlap.options(target),
        **({"matrix_instr_nonkdim": 16} if target.lanes == 64 else {}),
    )
    if is_split:
        finish(sums, problem.biases, outs, problem.activation, 1.0, target)


def _specialisation(
    problem: Linear8bit,
    weight: Weight8bit,
    decoding: codes.Decoding,
    target: Target,
    tile: GemmTile,
) -> _Specialisation:
    x, is_native = problem.x, operands.is_native(problem, target)
    worth, ahead = decoding.worth, prefetched(problem, tile, target)
    if isinstance(x, Weight8bit):
        worth *= codes.decoding(x.codes.dtype, target).worth
    return _Specialisation(
        *(x.block if isinstance(x, Weight8bit) else (WHOLE, WHOLE)),
        *weight.block,
        is_native=is_native,
        sums_integers=is_native and weight.codes.dtype == torch.int8,
        decoded_dtype=tl.bfloat16 if stored(x).dtype == torch.bfloat16 else tl.float16,
        worth=worth,
        is_tall=is_native and tile.rows >= 64 and tile.slices == 1,
        prefetched=ahead,
        admits_early=tile.rows > 1 and ahead > 0,
    )
