"""The quantiser for gfx1250, whose tensor data mover (TDM) copies tiles to LDS by itself.

It gives the bytes that the Triton kernel gives. The mover clips each tile to the tensor and fills
the rest with zeros, so lanes spend no registers on load addresses or masks. Each workgroup takes
several tiles in turn, and computes on one while the next arrives.
"""

from collections.abc import Sequence

import torch

from rocmfx import _triton
from rocmfx._triton.gluon_language import gl, gluon, tdm
from rocmfx.kernels import producing
from rocmfx.kernels.base import Kernel, Tensors, Tile, why_no_gluon
from rocmfx.kernels.mxfp4_quant import launching, steps
from rocmfx.kernels.mxfp4_quant.tiles import tiles_for
from rocmfx.kernels.producing import QuantTile
from rocmfx.problems.mxfp4_quant import Mxfp4Quant
from rocmfx.targets import Target

_MOST_TURNS = 8
_WORKGROUPS_A_UNIT = 8
"""Below this many, parallel workgroups hide latency better than a loop does."""


@gluon.constexpr_function
def _layout(vector: int, columns: int, warps: int) -> gl.BlockedLayout:
    """Neighbouring lanes take neighbouring vectors, so reads of LDS meet no bank conflicts."""
    lanes = min(32, columns // vector)
    waves = min(warps, columns // vector // lanes)
    return gl.BlockedLayout([1, vector], [32 // lanes, lanes], [warps // waves, waves], [1, 0])


@gluon.jit
def _buffers(source: gl.tensor, BUFFERS: gl.constexpr, SHAPE: gl.constexpr):  # type: ignore[no-untyped-def]
    plain: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [1, 0])
    return gl.allocate_shared_memory(source.dtype.element_ty, [BUFFERS, SHAPE[0], SHAPE[1]], plain)


@gluon.jit
def _fetch(
    buffer: gl.shared_memory_descriptor, source: gl.tensor, stride: int, place: gl.tuple
) -> None:
    first, row_count, start, k = place
    tile = tdm.make_tensor_descriptor(
        source + first * stride,
        ((row_count - first).to(gl.int32), k),
        (stride, 1),
        (buffer.shape[0], buffer.shape[1]),
        buffer.layout,
    )
    tdm.async_load(tile, [0, start], buffer)


@gluon.jit
def _indices(tile: gl.tensor, first: int, start: int) -> tuple[gl.tensor, gl.tensor]:
    LAYOUT: gl.constexpr = tile.type.layout
    rows = first + gl.arange(0, tile.shape[0], gl.SliceLayout(1, LAYOUT))
    return rows[:, None], start + gl.arange(0, tile.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def _store(out: gl.tensor, tile: gl.tensor, place: gl.tuple, PER: gl.constexpr) -> None:
    """Store a tile, each of whose elements stands for PER of x's."""
    first, row_count, start, k = place
    rows, columns = _indices(tile, first, start // PER)
    gl.store(out + rows * (k // PER) + columns, tile, (rows < row_count) & (columns < k // PER))


@gluon.jit(do_not_specialize=["row_count", "turns"])
def mxfp4_quant_kernel(
    x: gl.tensor,
    second: gl.tensor,
    weight: gl.tensor,
    words_out: gl.tensor,
    scales_out: gl.tensor,
    total_out: gl.tensor,
    value_out: gl.tensor,
    row_count: int,
    turns: int,
    x_stride: int,
    second_stride: int,
    eps: float,
    K: gl.constexpr,
    S: gl.constexpr,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    BUFFERS: gl.constexpr,
) -> None:
    """`second` is the residual where there is a norm, and otherwise the gate."""
    LAYOUT: gl.constexpr = _layout(8, COLUMNS, gl.num_warps())
    ACROSS: gl.constexpr = (K + COLUMNS - 1) // COLUMNS
    COPIES: gl.constexpr = 1 if second is None else 2
    first = (gl.program_id(0) // ACROSS).to(gl.int64) * turns * ROWS
    start = gl.program_id(0) % ACROSS * COLUMNS
    turns = gl.minimum(turns, (row_count - first + ROWS - 1) // ROWS).to(gl.int32)

    xs = _buffers(x, BUFFERS, (ROWS, COLUMNS))
    _fetch(xs.index(0), x, x_stride, (first, row_count, start, K))
    if second is not None:
        seconds = _buffers(second, BUFFERS, (ROWS, COLUMNS))
        _fetch(seconds.index(0), second, second_stride, (first, row_count, start, K))
    if weight is not None:
        columns = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
        weights = gl.load(weight + columns, columns < K, 0.0)

    for turn in range(turns):
        place = first + turn * ROWS, row_count, start, K
        if BUFFERS == 2 and turn + 1 < turns:
            following = first + (turn + 1) * ROWS, row_count, start, K
            _fetch(xs.index((turn + 1) % 2), x, x_stride, following)
            if second is not None:
                _fetch(seconds.index((turn + 1) % 2), second, second_stride, following)
            tdm.async_wait(COPIES)
        else:
            tdm.async_wait(0)

        total = xs.index(turn % BUFFERS).load(LAYOUT).to(gl.float32)
        if second is not None and S.norm:
            total += seconds.index(turn % BUFFERS).load(LAYOUT).to(gl.float32)
        total = producing.rounded(total, S.total_dtype)
        if total_out is not None:
            _store(total_out, total, place, 1)
        value = producing.transform(total, eps, K, S)
        if weight is not None:
            value = producing.weighted(value, weights.to(gl.float32), S)
        elif second is not None and not S.norm:
            value *= seconds.index(turn % BUFFERS).load(LAYOUT).to(gl.float32)
        value = producing.rounded(value, S.dtype)
        if value_out is not None:
            _store(value_out, value, place, 1)

        words, scales = steps.quantize(value, S)
        _store(words_out, words, place, 8)
        rows, blocks = _indices(scales, place[0], start // 32)
        offsets = steps.scale_offsets(rows * (K // 32) + blocks, S.shuffled_columns)
        gl.store(scales_out + offsets, scales, (rows < row_count) & (blocks < K // 32))


def _operands(problem: Mxfp4Quant) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    """The second tile that the mover fetches, and the norm's weight."""
    if problem.eps is None:
        return problem.factor, None
    return problem.residual, problem.factor


def _launch(
    problem: Mxfp4Quant, outputs: launching.Outputs, target: Target, tile: list[int]
) -> None:
    k = problem.x.shape[-1]
    second, weight = _operands(problem)
    x, second = (each if each is None else each.view(-1, k) for each in (problem.x, second))
    assert x is not None
    rows, columns, warps = tile or tiles_for(problem, target)[0]
    down, across = -(-len(x) // rows), -(-k // columns)
    tile_bytes = (
        rows * columns * (x.element_size() + (0 if second is None else second.element_size()))
    )
    buffers = 2 if 4 * tile_bytes < target.shared_bytes else 1
    workgroups = _WORKGROUPS_A_UNIT * target.compute_units
    turns = min(max(down * across // workgroups, 1), _MOST_TURNS) if buffers == 2 else 1
    _triton.launch(
        mxfp4_quant_kernel,
        (-(-down // turns) * across,),
        x,
        second=second,
        weight=weight,
        words_out=outputs.codes.view(torch.int32),
        scales_out=outputs.scales,
        total_out=outputs.total,
        value_out=outputs.value,
        row_count=len(x),
        turns=turns,
        x_stride=x.stride(0),
        second_stride=0 if second is None else second.stride(0),
        eps=problem.eps or 0.0,
        K=k,
        S=launching.specialisation_of(problem, target),
        ROWS=rows,
        COLUMNS=columns,
        BUFFERS=buffers,
        num_warps=warps,
    )


_run = launching.as_op("gluon_mxfp4_quant", _launch)


class GluonQuantizer(Kernel[Mxfp4Quant]):
    name = "gluon.mxfp4_quant"

    def refusal(self, problem: Mxfp4Quant, target: Target) -> str | None:
        if target.copies != "tdm":
            return f"it loads with gfx1250's tensor data mover, which {target.name} lacks"
        operands = problem.x, problem.residual, problem.factor
        reason = producing.why_too_long(problem) or launching.why_not_matrices(*operands)
        return reason or why_no_gluon()

    def why_by_default(self, problem: Mxfp4Quant, target: Target) -> str:
        return launching.why_one_pass(problem)

    def tiles(self, problem: Mxfp4Quant, target: Target) -> Sequence[QuantTile]:
        return tiles_for(problem, target)

    def apply(self, problem: Mxfp4Quant, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        return _run(problem, target, tile)
