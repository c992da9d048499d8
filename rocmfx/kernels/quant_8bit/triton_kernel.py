"""The portable 8-bit quantiser: one pass over `x`, with whatever `Quant8bit` fuses before it.

Inputs are fp16, bf16 or fp32 with any strides, and arithmetic is fp32. For the same value the
codes and scales are exactly the reference's, but for the sign of a NaN. A norm sums in another
order and an activation uses the GPU's exponential, so a rare value is rounded the other way.
"""

import functools
import json
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rocmfx import _triton, targets
from rocmfx._triton.triton_language import tl, triton
from rocmfx.kernels import overlap, producing
from rocmfx.kernels.base import Kernel, Tensors, Tile, why_not_gpu
from rocmfx.kernels.constants import Constants
from rocmfx.kernels.ops import launcher
from rocmfx.kernels.producing import LONGEST_ROW, TRITON_DTYPES, QuantTile
from rocmfx.kernels.quant_8bit import encoding, rules
from rocmfx.problems.quant_8bit import WHOLE, Quant8bit, Steps
from rocmfx.targets import Target

_INDUCTORS_LONGEST_ROW = 1024
"""Inductor keeps a row this long in registers. It goes over a longer one once for each step."""

_ELEMENTS_OF_LONG_ROWS = 64
"""For each lane, on NVIDIA. With fewer warps, two rows fit a multiprocessor, and take turns."""


class Specialisation(NamedTuple):
    """The constants that the kernel is compiled for, besides its encoding."""

    total_dtype: tl.dtype
    activation: str
    norm: bool
    centred: bool
    inner_dtype: tl.dtype
    factor_offset: float
    product_dtype: tl.dtype
    dtype: tl.dtype
    to_scale: str
    """With the next two, the rule's steps as text."""
    to_divisor: str
    to_code: str
    multiplies: bool


@triton.jit(do_not_specialize=["row_count"])
def quant_8bit_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    factor: tl.tensor,
    shift: tl.tensor,
    codes_out: tl.tensor,
    scales_out: tl.tensor,
    total_out: tl.tensor,
    value_out: tl.tensor,
    row_count: int,
    sizes: tl.tuple,
    x_strides: tl.tuple,
    residual_strides: tl.tuple,
    factor_strides: tl.tuple,
    shift_strides: tl.tuple,
    eps: float,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
    S: tl.constexpr,
    E: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Where a whole row shares a scale, `BLOCK` is `COLUMNS`."""
    ACROSS: tl.constexpr = (K + COLUMNS - 1) // COLUMNS
    SCALES: tl.constexpr = (K + BLOCK - 1) // BLOCK
    rows = (tl.program_id(0) // ACROSS).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    start = tl.program_id(0) % ACROSS * COLUMNS
    columns = start + tl.arange(0, COLUMNS)
    live = (rows < row_count)[:, None]
    inside = live & (columns < K)[None, :]
    dense = rows[:, None] * K + columns[None, :]

    if factor is not None and S.norm:  # a weight, which has long since left the cache
        lines = tl.minimum(tl.arange(0, (COLUMNS + 31) // 32) * 32, K - 1)
        overlap.prefetch(factor + lines.to(tl.int64) * factor_strides[0], OVERLAP)
    overlap.begin(OVERLAP)
    # These loads go first, so that none waits behind the norm's barrier.
    total = producing.load(x, x_strides, sizes, rows, columns, inside)
    if residual is not None:
        total += producing.load(residual, residual_strides, sizes, rows, columns, inside)
    if factor is not None:
        multiplier = producing.load(factor, factor_strides, sizes, rows, columns, inside)

    total = producing.rounded(total, S.total_dtype)
    if total_out is not None:
        tl.store(total_out + dense, total, inside)
    if S.centred:
        total = tl.where(inside, total - (tl.sum(total, 1) / K)[:, None], 0.0)
    value = producing.transform(total, eps, K, S)
    if factor is not None:
        value = producing.weighted(value, multiplier, S)
    if shift is not None:
        value = producing.rounded(value, S.product_dtype)
        value += producing.load(shift, shift_strides, sizes, rows, columns, inside)
    value = producing.rounded(value, S.dtype)
    if value_out is not None:
        tl.store(value_out + dense, value, inside)

    # As integers, magnitudes keep their order and NaN is the largest. Past K they are zeros.
    blocks = value.reshape(ROWS, COLUMNS // BLOCK, BLOCK)
    peak = tl.max(blocks.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2).to(tl.float32, bitcast=True)
    block = start // BLOCK + tl.arange(0, COLUMNS // BLOCK)[None, :]
    scales = rules.after(peak, S.to_scale)
    is_real = live & (block < SCALES)
    tl.store(scales_out + rows[:, None] * SCALES + block, scales, is_real)

    divisor = tl.where(is_real, rules.after(peak, S.to_divisor), 1.0)
    scaled = (
        blocks * divisor[:, :, None] if S.multiplies else rules.quotients(blocks, divisor, peak)
    )
    codes = encoding.encoded(rules.after(scaled, S.to_code), E)
    tl.store(codes_out + dense, codes.reshape(ROWS, COLUMNS), inside)


def _specialisation(problem: Quant8bit, to_code: Steps) -> Specialisation:
    return Specialisation(
        total_dtype=TRITON_DTYPES[problem.total_dtype],
        activation=problem.activation,
        norm=problem.eps is not None,
        centred=problem.centred,
        inner_dtype=TRITON_DTYPES[problem.inner_dtype],
        factor_offset=problem.factor_offset,
        product_dtype=TRITON_DTYPES[problem.product_dtype],
        dtype=TRITON_DTYPES[problem.dtype],
        to_scale=rules.as_text(problem.rule.to_scale),
        to_divisor=rules.as_text(problem.rule.to_divisor),
        to_code=rules.as_text(to_code),
        multiplies=problem.rule.multiplies,
    )


_constants = functools.cache(Constants)


def _tiles(problem: Quant8bit, target: Target) -> list[QuantTile]:
    whole_rows = problem.eps is not None or problem.block == WHOLE
    found = producing.tiles(k := problem.x.shape[-1], whole_rows, target.lanes)
    warps = found[0].columns // (_ELEMENTS_OF_LONG_ROWS * target.lanes)
    is_many = problem.x.numel() > k * target.compute_units
    if target.vendor == "nvidia" and whole_rows and warps and is_many:
        return [QuantTile(1, found[0].columns, warps), *found]
    return found


def _launch(problem: Quant8bit, target: Target, tile: list[int]) -> list[Tensor]:
    x, outputs = problem.x, _allocate(problem)
    codes, scales, total, value = outputs
    k = x.shape[-1]
    row_count = x.numel() // k
    rows, columns, warps = tile or _tiles(problem, target)[0]
    sizes, strides = producing.layouts(x, (problem.residual, problem.factor, problem.shift))
    to_code, encoder = encoding.plan(problem.format, problem.rule.to_code, target)
    _triton.launch(
        quant_8bit_kernel,
        (-(-row_count // rows) * -(-k // columns),),
        x,
        residual=problem.residual,
        factor=problem.factor,
        shift=problem.shift,
        codes_out=codes.view(torch.uint8),
        scales_out=scales,
        total_out=total,
        value_out=value,
        row_count=row_count,
        sizes=sizes,
        x_strides=strides[0],
        residual_strides=strides[1],
        factor_strides=strides[2],
        shift_strides=strides[3],
        eps=problem.eps or 0.0,
        K=k,
        BLOCK=problem.block or columns,
        S=_constants(_specialisation(problem, to_code)),
        E=_constants(encoder),
        ROWS=rows,
        COLUMNS=columns,
        num_warps=warps,
        enable_fp_fusion=False,  # a fused multiply-add would skip one of the rule's roundings
        **overlap.options(target),
    )
    return [output for output in outputs if output is not None]


def _allocate(problem: Quant8bit) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    x = problem.x
    count = x.numel() // (problem.block or x.shape[-1])
    codes = x.new_empty(x.shape, dtype=problem.format)
    return codes, x.new_empty(count, dtype=problem.scale_dtype), *producing.allocate_kept(problem)


_ARGUMENTS = [field.name for field in fields(Quant8bit) if field.name != "splits_fusion"]
"""The op's first arguments. The rule is one of them, as JSON."""


def _problem(*arguments: Any) -> Quant8bit:
    given = dict(zip(_ARGUMENTS, arguments))
    given["rule"] = rules.from_lists(json.loads(given["rule"]))
    return Quant8bit(**given)


def _fake(*arguments: Any) -> list[Tensor]:
    return [output for output in _allocate(_problem(*arguments)) if output is not None]


@launcher("triton_quant_8bit", _fake)
def _op(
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
    dtype: torch.dtype,
    format: torch.dtype,
    rule: str,
    block: int,
    scale_dtype: torch.dtype,
    centred: bool,
    shift: Tensor | None,
    product_dtype: torch.dtype,
    target: str,
    tile: list[int],
) -> list[Tensor]:
    producer = x, residual, total_dtype, activation, eps, inner_dtype, factor, factor_offset
    quantiser = keep_total, keep_value, dtype, format, rule, block, scale_dtype
    problem = _problem(*producer, *quantiser, centred, shift, product_dtype)
    return _launch(problem, targets.of_key(target), tile)


class TritonQuantizer8bit(Kernel[Quant8bit]):
    name = "triton.quant_8bit"

    def refusal(self, problem: Quant8bit, target: Target) -> str | None:
        if reason := why_not_gpu(target) or producing.why_too_long(problem):
            return reason
        if problem.block == WHOLE and (k := problem.x.shape[-1]) > LONGEST_ROW:
            return f"{k} elements share a scale, and at most {LONGEST_ROW} fit in registers"
        return rules.why_inexact(target)

    def why_not_by_default(self, problem: Quant8bit, target: Target) -> str | None:
        if problem.splits_fusion:
            return "Inductor fuses this quantiser with the elementwise work before it"
        if problem.block != WHOLE:  # a norm and a block's peak are two kernels to Inductor
            saves = problem.eps is not None
        else:
            saves = problem.is_fused and problem.x.shape[-1] > _INDUCTORS_LONGEST_ROW
        return None if saves else "Inductor makes one kernel of this quantiser too"

    def why_by_default(self, problem: Quant8bit, target: Target) -> str:
        return (
            f"it reads each row of {problem.x.shape[-1]} once, and Inductor would come back to it"
        )

    def tiles(self, problem: Quant8bit, target: Target) -> Sequence[QuantTile]:
        return _tiles(problem, target)

    def apply(self, problem: Quant8bit, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        given: dict[str, Any] = vars(problem) | {"rule": json.dumps(problem.rule)}
        named = {name: given[name] for name in _ARGUMENTS}
        return tuple(_op(**named, target=target.key, tile=list(tile)))
