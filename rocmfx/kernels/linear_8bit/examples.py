"""Random problems with 8-bit weights."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from rocmfx.kernels.parts.examples import random_joined
from rocmfx.problems.linear_8bit import Linear8bit, Weight8bit, stored
from rocmfx.problems.quant_8bit import WHOLE, Quantizer, our_rule

E4M3, FNUZ, INT8 = torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.int8
ROWS, TENSOR, BLOCKS = (1, WHOLE), (WHOLE, WHOLE), (128, 128)


def random_codes(
    device: torch.device, shape: Sequence[int], dtype: torch.dtype, block: tuple[int, int]
) -> Weight8bit:
    """Its values are about as large as normal ones, and its scales differ by up to four times."""
    counts = [1 if each == WHOLE else -(-size // each) for size, each in zip(shape, block)]
    if device.type == "meta":  # where arithmetic is slow, and the gate wants thousands of these
        codes = torch.empty(shape, dtype=dtype, device=device)
        return Weight8bit(codes, torch.empty(counts, device=device), block)
    codes = (torch.randn(shape, device=device) * 32).clamp(-127, 127).to(dtype)
    return Weight8bit(codes, (torch.rand(counts, device=device) * 3 + 1) / 64, block)


def random_linear_8bit(
    device: torch.device,
    rows: int,
    widths: Sequence[int],
    depth: int,
    format: torch.dtype = E4M3,
    block: tuple[int, int] = ROWS,
    x_format: torch.dtype | None = None,
    bias: bool = False,
    dtype: torch.dtype = torch.bfloat16,
    **epilogue: Any,
) -> Linear8bit:
    """An input with a format has scales to match the weights'."""
    weights = [random_codes(device, (width, depth), format, block) for width in widths]
    weights = [Weight8bit(x.codes, x.scales * max(depth, 1) ** -0.5, block) for x in weights]
    biases = tuple(torch.randn(n, dtype=dtype, device=device) if bias else None for n in widths)
    if x_format is None:
        x = torch.randn(rows, depth, dtype=dtype, device=device)
        return Linear8bit(x, tuple(weights), biases, dtype, **epilogue)
    coded = random_codes(device, (rows, depth), x_format, (min(block[0], 1), block[1]))
    return Linear8bit(coded, tuple(weights), biases, dtype, **epilogue)


def with_parts(problem: Linear8bit, **parts: Any) -> Linear8bit:
    like_x = stored(problem.x).new_empty(problem.rows, problem.depth, dtype=problem.dtype)
    return replace(problem, joined=random_joined(like_x, problem.widths, **parts))


def with_quantiser(problem: Linear8bit, format: torch.dtype, block: int = WHOLE) -> Linear8bit:
    """For a 16-bit input. It rounds inside a norm as Llama does."""
    x, limit = stored(problem.x), 127.0 if format == INT8 else torch.finfo(format).max
    rule = our_rule(limit, x.device)
    return replace(problem, quantizer=Quantizer(x.dtype, format, rule, block, x.dtype))


def examples(device: torch.device) -> Iterator[Linear8bit]:
    gate: dict[str, Any] = {"activation": "silu", "gated": True}
    yield random_linear_8bit(device, 1, [2048, 512, 512], 4096, x_format=E4M3)
    yield random_linear_8bit(device, 8, [8192, 8192], 1024, INT8, **gate)
    yield random_linear_8bit(device, 7, [256], 4096, FNUZ, bias=True, dtype=torch.float16)
    yield random_linear_8bit(device, 16, [2112], 2048, block=BLOCKS)
    yield random_linear_8bit(device, 300, [1024], 1024, block=BLOCKS, x_format=E4M3)
    yield random_linear_8bit(device, 300, [1024], 1024, INT8, x_format=INT8, bias=True)
    adapted = random_linear_8bit(device, 1, [512], 2048, bias=True)
    yield with_parts(adapted, branch="offset", norm="offset", ranks=[16], residuals=1)
    gated = random_linear_8bit(device, 4, [512, 512], 1024, **gate)
    yield with_quantiser(with_parts(gated, norm="rms"), E4M3)
