"""FP8 times FP8 on many rows, in Gluon for NVIDIA's Hopper GPUs.

One workgroup stays on each multiprocessor. A single warp feeds tiles through shared memory to two
warpgroups, which own half of the rows each. Every 128 of K, a warpgroup scales its products and
adds them to fp32 sums, and meanwhile the other has the matrix unit.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rocmfx import _triton
from rocmfx._triton.gluon_language import gl, gluon, hopper
from rocmfx.kernels import overlap, ring
from rocmfx.kernels.activations import activate
from rocmfx.kernels.linear_8bit import operands
from rocmfx.kernels.linear_8bit.product import PRECISE_DEPTH, locate, scales_at
from rocmfx.problems.linear_8bit import Linear8bit, Weight8bit
from rocmfx.problems.quant_8bit import WHOLE
from rocmfx.targets import Target

_ROWS, _OUTPUTS = gl.constexpr(64), gl.constexpr(128)  # of one warpgroup's matrix instruction
_UPPER, _LOWER = gl.constexpr(0), gl.constexpr(1)
_ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))  # an output for each lane
_ALIGNMENT = 16  # bytes, for the copy engine


class Tile(NamedTuple):
    stages: int


TILE = Tile(6)


def why_not(problem: Linear8bit, target: Target) -> str | None:
    """Its limits, beyond those of the Triton kernel."""
    if not target.warpgroups or set(operands.formats(problem, target)) != {torch.float8_e4m3fn}:
        return "it multiplies e4m3fn by e4m3fn, on sm_90"
    if problem.depth % _ALIGNMENT:
        return f"K={problem.depth} is not a multiple of {_ALIGNMENT}"
    for size in operands.block_depths(problem):
        if size % PRECISE_DEPTH.value:
            return (
                f"its scales change every {size} along K, not a multiple of {PRECISE_DEPTH.value}"
            )
    for weight in (x for x in problem.weights if isinstance(x, Weight8bit)):
        if weight.block[1] != WHOLE and weight.block[0] % _OUTPUTS.value:
            return f"its blocks of scales are {weight.block[0]} high, not {_OUTPUTS.value}"
        if (strides := weight.codes.stride())[1] != 1 or strides[0] % _ALIGNMENT:
            return f"the weight's strides {strides} are not a multiple of {_ALIGNMENT} and then 1"
    return None


@gluon.jit
def _produce(sources: gl.tuple, rings: gl.tuple, sizes: gl.tuple, jobs: int) -> None:
    rows, _, depth = sizes
    turn = 0
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        first_row, block = locate(job, jobs, rows, 2 * _ROWS)
        for start in range(0, depth, PRECISE_DEPTH):
            ring.fill(rings[0], turn, sources[0], 0, 0, first_row, start)
            ring.fill(rings[1], turn, sources[1], 0, 0, block * _OUTPUTS, start)
            turn += 1


@gluon.constexpr_function
def _sums() -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _OUTPUTS.value, 32])


@gluon.jit
def _scales(
    scales: gl.tuple, corner: gl.tuple, k: gl.tensor, sizes: gl.tuple, BLOCKS: gl.constexpr
) -> gl.tuple:
    """Those of x at depth `k`, for each of a warpgroup's 64 rows, and then the weight's."""
    X_BLOCK: gl.constexpr = (BLOCKS[0], BLOCKS[1])
    W_BLOCK: gl.constexpr = (BLOCKS[2], BLOCKS[3])
    m = gl.arange(0, _ROWS, gl.SliceLayout(1, _sums()))[:, None]
    of_x = scales_at(scales[0], corner[0], m, sizes[0], k, sizes[2], X_BLOCK, _ROWS)
    n = gl.arange(0, _OUTPUTS, _ONE_EACH)
    return of_x, scales_at(scales[1], corner[1], n, sizes[1], k, sizes[2], W_BLOCK, _OUTPUTS)


@gluon.jit
def _by_column(numbers: gl.tensor) -> gl.tensor:
    if len(numbers.shape) == 0:
        return numbers
    else:
        return gl.convert_layout(numbers, gl.SliceLayout(0, _sums()))[None, :]


@gluon.jit
def _store(y: gl.tensor, Out: gl.tensor, Up: gl.tuple, corner: gl.tuple, sizes: gl.tuple) -> None:
    STORED: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    y = gl.convert_layout(y.to(Out.dtype.element_ty), STORED)
    row = corner[0] + gl.arange(0, _ROWS, gl.SliceLayout(1, STORED))[:, None]
    column = corner[1] + gl.arange(0, _OUTPUTS, gl.SliceLayout(0, STORED))[None, :]
    places, inside = row.to(gl.int64) * sizes[1] + column, (row < sizes[0]) & (column < sizes[1])
    if len(Up) > 0:
        y *= gl.load(Up[0] + places, inside)
    gl.store(Out + places, y, inside)


@gluon.jit
def _consume(
    results: gl.tuple, scales: gl.tuple, rings: gl.tuple, sizes: gl.tuple, jobs: int,
    BLOCKS: gl.constexpr, ACTIVATION: gl.constexpr, HALF: gl.constexpr,
) -> None:  # fmt: skip
    """A warpgroup: compute and store one half of each job's rows."""
    IN_LOOP: gl.constexpr = BLOCKS[1] != 0 or BLOCKS[3] != 0
    Out, Bias, Up = results
    zeros, turn = gl.zeros([_ROWS, _OUTPUTS], gl.float32, _sums()), 0
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        first_row, block = locate(job, jobs, sizes[0], 2 * _ROWS)
        corner, total = (first_row + HALF * _ROWS, block * _OUTPUTS), zeros
        of_x, of_w = _scales(scales, corner, 0, sizes, BLOCKS)
        if len(Bias) > 0:
            n = corner[1] + gl.arange(0, _OUTPUTS, _ONE_EACH)
            bias = gl.load(Bias[0] + n, n < sizes[1], 0.0)
        for start in range(0, sizes[2], PRECISE_DEPTH):
            ring.await_full(rings[0], turn)
            x = ring.tile(rings[0], turn).slice(HALF * _ROWS, _ROWS)
            w = ring.tile(rings[1], turn).permute([1, 0])
            pending = hopper.warpgroup_mma(x, w, zeros, use_acc=False, is_async=True)
            factor = (of_x if BLOCKS[1] != 0 else 1.0) * (of_w if BLOCKS[3] != 0 else 1.0)
            if IN_LOOP:  # a step early, which hides their latency
                of_x, of_w = _scales(scales, corner, start + PRECISE_DEPTH, sizes, BLOCKS)
            products = hopper.warpgroup_mma_wait(0, [pending])
            ring.release(rings[0], turn)
            total, turn = total + products * factor, turn + 1
        if BLOCKS[1] == 0:
            total *= of_x
        if BLOCKS[3] == 0:
            total *= _by_column(of_w)
        if len(Bias) > 0:
            total += _by_column(bias.to(gl.float32))
        _store(activate(total, ACTIVATION), Out, Up, corner, sizes)


@gluon.jit(do_not_specialize=["rows", "jobs"])
def rocmfx_linear_8bit_hopper(
    Out: gl.tensor, Bias: gl.tuple, Up: gl.tuple, x: gl.tensor, w: gl.tensor, scales: gl.tuple,
    rows: int, width: int, depth: int, jobs: int, X_ROWS: gl.constexpr, X_DEPTH: gl.constexpr,
    W_ROWS: gl.constexpr, W_DEPTH: gl.constexpr, ACTIVATION: gl.constexpr, STAGES: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    """`Bias` and `Up`, which multiplies the result, each hold a tensor or nothing."""
    BLOCKS: gl.constexpr = (X_ROWS, X_DEPTH, W_ROWS, W_DEPTH)
    inputs = ring.allocate(x, STAGES, 2, 2)
    rings = inputs, (ring.buffers_for(w, STAGES), inputs[1], inputs[2])
    hopper.fence_async_shared()
    results, sizes = (Out, Bias, Up), (rows, width, depth)
    overlap.wait(OVERLAP)
    gl.warp_specialize(
        [
            (_consume, (results, scales, rings, sizes, jobs, BLOCKS, ACTIVATION, _UPPER)),
            (_consume, (results, scales, rings, sizes, jobs, BLOCKS, ACTIVATION, _LOWER)),
            (_produce, ((x, w), rings, sizes, jobs)),
        ],
        [4, 1],
        [232, 40],  # registers: the three partitions share 504 a thread
    )


def launch(problem: Linear8bit, outs: list[Tensor], target: Target, tile: Tile) -> None:
    """One launch for each weight. For a gate, up goes first."""
    x, weights = problem.x, [each for each in problem.weights if isinstance(each, Weight8bit)]
    assert isinstance(x, Weight8bit)
    source = _described(x.codes, 2 * _ROWS.value)

    def one(index: int, out: Tensor, activation: str, up: tuple[Tensor, ...] = ()) -> None:
        weight, bias, (rows, width) = weights[index], problem.biases[index], out.shape
        jobs = -(-rows // (2 * _ROWS.value)) * -(-width // _OUTPUTS.value)
        _triton.launch(
            rocmfx_linear_8bit_hopper,
            (min(jobs, target.compute_units),),
            out,
            Bias=() if bias is None else (bias,),
            Up=up,
            x=source,
            w=_described(weight.codes, _OUTPUTS.value),
            scales=(x.scales, weight.scales),
            rows=rows,
            width=width,
            depth=problem.depth,
            jobs=jobs,
            X_ROWS=x.block[0],
            X_DEPTH=x.block[1],
            W_ROWS=weight.block[0],
            W_DEPTH=weight.block[1],
            ACTIVATION=activation,
            STAGES=tile.stages,
            num_warps=4,
            **overlap.options(target),
        )

    if problem.gated:
        one(1, up := torch.empty_like(outs[0]), "none")
        one(0, outs[0], problem.activation, (up,))
    else:
        for index, out in enumerate(outs):
            one(index, out, problem.activation)


def _described(codes: Tensor, rows: int) -> object:
    if codes.data_ptr() % _ALIGNMENT or codes.stride(0) % _ALIGNMENT:
        codes = codes.clone(memory_format=torch.contiguous_format)
    strides = [codes.stride(0)] * 3 + [1]
    return ring.described(codes, [1, 1, *codes.shape], strides, rows, PRECISE_DEPTH.value)
