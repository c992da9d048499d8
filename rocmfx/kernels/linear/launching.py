"""From tensors to launches: the one op behind our GEMM."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rocmfx import _triton, targets
from rocmfx.kernels import overlap
from rocmfx.kernels.linear import few_rows
from rocmfx.kernels.linear.tiles import FEW_ROWS, GemmTile, prefetched, tiles
from rocmfx.kernels.ops import launcher
from rocmfx.kernels.parts import epilogue, flat, prologue
from rocmfx.targets import Target

_FINISH_BLOCK = 1024
_NORM_ELEMENTS_A_LANE = 16


def _empty_results(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: object,
    shuffled: bool,
    activation: str,
    gated: bool,
    parts: Sequence[Tensor | None],
    *unused: object,
) -> list[Tensor]:
    outs = [x.new_empty(x.shape[0], w.shape[0]) for w in (weights[:1] if gated else weights)]
    return outs + flat.extra_results(x, parts)


@launcher("linear", _empty_results)
def linear(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    shuffled: bool,
    activation: str,
    gated: bool,
    parts: Sequence[Tensor | None],
    constants: Sequence[float],
    scale: float,
    target: str,
    tile: Sequence[int],
) -> list[Tensor]:
    """Without a `tile`, one is picked for this call, or many rows go to the vendor's GEMM.

    `parts` and `constants` are from `flat.flattened`.
    """
    gpu, (rows, depth) = targets.of_key(target), x.shape
    widths = tuple(weight.shape[0] for weight in weights)
    biases = tuple(None if bias is None else bias.contiguous() for bias in biases)
    uses_vendor = not tile and rows > FEW_ROWS and x.is_cuda and not shuffled and scale == 1
    uses_vendor = uses_vendor and not parts
    if uses_vendor and activation == "none":
        return [F.linear(x, w, b if b is None else b.to(x.dtype)) for w, b in zip(weights, biases)]
    results = _empty_results(x, weights, biases, shuffled, activation, gated, parts)
    count = 1 if gated else len(weights)
    outs, totals = results[:count], results[count:]
    if uses_vendor:
        finish([F.linear(x, w)[None] for w in weights], biases, outs, activation, scale, gpu)
        return outs

    if x.stride(1) != 1 or x.stride(0) > few_rows.WIDEST_STRIDE:
        x = x.contiguous()
    joined = flat.restored(parts, constants)
    sizes = GemmTile(*(tile or tiles(rows, widths, depth, gated, shuffled, gpu, joined)[0]))
    is_split = sizes.splits > 1
    assert not (is_split and parts), "parts need whole sums"
    sums = [x.new_empty(sizes.splits, rows, n, dtype=torch.float32) for n in widths if is_split]
    blocks = sum(-(-out.shape[-1] // sizes.outputs) for out in sums or outs)
    is_along_k = weights[0].stride(1) == 1 and not shuffled
    ahead, early = prefetched(sizes, widths, depth, gated) if is_along_k else (0, 0)
    _triton.launch(
        few_rows.rocmfx_linear,
        (blocks * -(-rows // sizes.rows), sizes.splits),
        x,
        Weights=tuple(weights),
        Biases=(None,) * len(widths) if is_split else biases,
        Outs=tuple(sums or outs),
        widths=widths,
        rows=rows,
        depth=depth,
        x_stride=x.stride(0),
        n_stride=weights[0].stride(0),
        k_stride=weights[0].stride(1),
        scale=1.0 if is_split else scale,
        **prologue.arguments(joined, torch.float32 if sizes.rows == 1 else x.dtype),
        Total=totals[0] if totals else None,
        **epilogue.arguments(x, joined, len(weights), gpu),
        ahead=ahead,
        early=early,
        STEP=_NORM_ELEMENTS_A_LANE * gpu.lanes * sizes.warps // sizes.rows,
        BM=sizes.rows,
        OUTPUTS=sizes.outputs,
        BN=sizes.padded_outputs,
        BK=sizes.depth,
        SLICES=sizes.slices,
        SPLITS=sizes.splits,
        STAGES=sizes.stages,
        SHUFFLED=shuffled,
        EVEN=depth % sizes.depth == 0,
        ACTIVATION="none" if is_split else activation,
        GATED=gated and not is_split,
        num_warps=sizes.warps,
        **overlap.options(gpu),
        # The preshuffled layout is that of the 16x16 matrix instruction.
        **({"matrix_instr_nonkdim": 16} if gpu.lanes == 64 else {}),
    )
    if is_split:
        finish(sums, biases, outs, activation, scale, gpu)
    return results


def finish(
    sums: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    outs: Sequence[Tensor],
    activation: str,
    scale: float,
    target: Target,
) -> None:
    """The epilogue, on partial sums `[splits, M, N]`. A gate has two of those for one result."""
    up, up_bias = (sums[1], biases[1]) if len(outs) < len(sums) else (None, None)
    for parts, bias, out in zip(sums, biases, outs):
        _triton.launch(
            few_rows.rocmfx_linear_finish,
            (out.shape[0] * -(-out.shape[1] // _FINISH_BLOCK),),
            parts,
            UpParts=up,
            Bias=bias,
            UpBias=up_bias,
            Out=out,
            size=out.numel(),
            width=out.shape[1],
            scale=scale,
            SPLITS=parts.shape[0],
            ACTIVATION=activation,
            BLOCK=_FINISH_BLOCK,
            **overlap.options(target),
        )
