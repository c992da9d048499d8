"""From tensors to launches: the one op behind our 8-bit GEMM."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocmfx import _triton, targets
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import codes, overlap
from rocmfx.kernels.constants import Constants
from rocmfx.kernels.linear.few_rows import WIDEST_STRIDE
from rocmfx.kernels.linear.launching import finish
from rocmfx.kernels.linear.tiles import FEW_ROWS, GemmTile
from rocmfx.kernels.linear_8bit import hopper, operands, product, quantising, vendor
from rocmfx.kernels.linear_8bit.tiles import prefetched, tiles
from rocmfx.kernels.ops import launcher
from rocmfx.kernels.parts import epilogue, flat, prologue
from rocmfx.problems.linear_8bit import Linear8bit, Weight8bit, stored
from rocmfx.problems.parts import Joined
from rocmfx.targets import Target

# Of x, in each step of a pass before the loop. Each step waits for the cache, so they are few.
_ELEMENTS_A_LANE = {"nvidia": 32, "amd": 16}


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
    quantises: bool


_constants = functools.cache(Constants)


def solve(
    problem: Linear8bit, target: Target, tile: Sequence[int], on_hopper: bool = False
) -> list[Tensor]:
    """For a problem whose weights are codes. `on_hopper` gives many rows to that kernel."""
    x, weights = problem.x, [x for x in problem.weights if isinstance(x, Weight8bit)]
    parts, constants = flat.flattened(problem.joined)
    return _linear_8bit(
        stored(x),
        x_scales=x.scales if isinstance(x, Weight8bit) else None,
        weights=[weight.codes for weight in weights],
        scales=[weight.scales for weight in weights],
        biases=problem.biases,
        gated=problem.gated,
        dtype=problem.dtype,
        parts=parts,
        constants=constants,
        quantizer=quantising.as_text(problem.quantizer),
        blocks=[*operands.x_block(problem), *weights[0].block],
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
    parts: Sequence[Tensor | None],
    *unused: object,
) -> list[Tensor]:
    kept = weights[:1] if gated else weights
    outs = [x.new_empty(x.shape[0], weight.shape[0], dtype=dtype) for weight in kept]
    return outs + flat.extra_results(x, parts)


@launcher("linear_8bit", _empty_results)
def _linear_8bit(
    x: Tensor,
    x_scales: Tensor | None,
    weights: Sequence[Tensor],
    scales: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    gated: bool,
    dtype: torch.dtype,
    parts: Sequence[Tensor | None],
    constants: Sequence[float],
    quantizer: str,
    blocks: Sequence[int],
    activation: str,
    target: str,
    tile: Sequence[int],
    on_hopper: bool,
) -> list[Tensor]:
    """Without a `tile`, one is picked for this call, or many rows go to the vendor's GEMM.

    `parts` and `constants` are from `flat.flattened`, and `quantizer` from `quantising.as_text`.
    """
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
        joined=flat.restored(parts, constants),
        quantizer=quantising.from_text(quantizer),
    )
    if not (tile or on_hopper) and vendor.is_faster(problem, gpu):
        return vendor.solve(problem, gpu)
    outs = _empty_results(x, x_scales, weights, scales, biases, gated, dtype, parts)
    if on_hopper and (tile or len(x) > FEW_ROWS):
        hopper.launch(problem, outs, gpu, hopper.Tile(*tile) if tile else hopper.TILE)
    elif len(x):
        _launch(problem, outs, gpu, GemmTile(*tile) if tile else tiles(problem, gpu)[0])
    return outs


def _launch(problem: Linear8bit, results: list[Tensor], target: Target, tile: GemmTile) -> None:
    x, weights = problem.x, [each for each in problem.weights if isinstance(each, Weight8bit)]
    rows, widths, is_split = problem.rows, tuple(problem.widths), tile.splits > 1
    assert not (is_split and problem.parts()), "parts need whole sums"
    count = 1 if problem.gated else len(weights)
    outs, totals = results[:count], results[count:]
    sums = [
        outs[0].new_empty(tile.splits, rows, n, dtype=torch.float32) for n in widths if is_split
    ]
    blocks = sum(-(-out.shape[-1] // tile.outputs) for out in sums or outs)
    of_x, of_weight = operands.formats(problem, target)
    multiplied = of_x or stored(x).dtype
    decoding = codes.decoding(of_weight, target, multiplied if tile.rows > 1 else None)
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
        Total=totals[0] if totals else None,
        **_arguments_of_parts(problem, target, tile),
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


def _arguments_of_parts(problem: Linear8bit, target: Target, tile: GemmTile) -> dict[str, Any]:
    x, joined = stored(problem.x), problem.joined or Joined()
    multiplies_in = torch.float32 if tile.rows == 1 else x.dtype
    before = prologue.arguments(joined, None if problem.quantizer else multiplies_in)
    step = _ELEMENTS_A_LANE[target.vendor] * target.lanes * tile.warps // tile.rows
    is_used = before["S"].precede or problem.quantizer  # else other sizes would compile again
    return {
        "Before": before["Before"],
        "P": before["S"],
        "STEP": min(step, triton.next_power_of_2(problem.depth)) if is_used else 0,
        **quantising.arguments(problem.quantizer, target),
        **epilogue.arguments(x, joined, len(problem.weights), target),
    }


def _specialisation(
    problem: Linear8bit,
    weight: Weight8bit,
    decoding: codes.Decoding,
    target: Target,
    tile: GemmTile,
) -> _Specialisation:
    of_x, is_native = operands.formats(problem, target)[0], operands.is_native(problem, target)
    worth, ahead = decoding.worth, prefetched(problem, tile, target)
    if of_x is not None:
        worth *= codes.decoding(of_x, target).worth
    is_bf16 = (of_x or stored(problem.x).dtype) == torch.bfloat16
    return _Specialisation(
        *operands.x_block(problem),
        *weight.block,
        is_native=is_native,
        sums_integers=is_native and weight.codes.dtype == torch.int8,
        decoded_dtype=tl.bfloat16 if is_bf16 else tl.float16,
        worth=worth,
        is_tall=is_native and tile.rows >= 64 and tile.slices == 1,
        prefetched=ahead,
        admits_early=tile.rows > 1 and ahead > 0,
        quantises=problem.quantizer is not None,
    )
