"""Our 8-bit GEMM with the parts around it, and with its own quantiser."""

import random
from dataclasses import replace

import pytest
import torch

from rocmfx import targets
from rocmfx.kernels.linear_8bit import OPERATION
from rocmfx.kernels.linear_8bit.examples import (
    BLOCKS,
    E4M3,
    FNUZ,
    INT8,
    ROWS,
    TENSOR,
    random_linear_8bit,
    with_parts,
    with_quantiser,
)
from rocmfx.kernels.linear_8bit.reference import reference
from rocmfx.kernels.linear_8bit.two_launches import QuantThenLinear8bit
from rocmfx.kernels.quant_8bit.examples import INT8_RULE
from rocmfx.problems import corners
from rocmfx.problems.linear_8bit import FORMATS, Linear8bit, Weight8bit
from rocmfx.problems.quant_8bit import WHOLE, Quantizer, Rule, Step, our_rule
from tests.linear_8bit.test_kernels import CPU, KERNEL, PLACES, place, verify
from tests.quant_8bit.spellings import hard_rows
from tests.support import in_float64, solve

NORMS = [None, "rms", "offset", "layer"]
CLAMP = Step("at_least", -448.0), Step("at_most", 448.0)
BY_TORCHAO = Step("times", 1 / 448), Step("bf16")
CAPPED = Step("at_most", 100.0), Step("over", 448.0)
RULES = {
    "torchao's FP8": (E4M3, Rule(BY_TORCHAO, BY_TORCHAO, CLAMP)),
    "torchao's INT8": (INT8, INT8_RULE),
    "saturating": (E4M3, Rule(CAPPED, CAPPED, CLAMP)),
    "ours": (FNUZ, our_rule(224.0, CPU)),
}


def _random_case(rng, device):
    format, gated = rng.choice(FORMATS), rng.random() < 0.3
    kind = rng.choice(["16 bits", "16 bits", "codes", "rows", "rows", "blocks"])
    widths = [rng.randint(4, 20) for _ in range(rng.choice([1, 1, 3]))]
    widths = widths[:1] * 2 if gated else widths
    problem = random_linear_8bit(
        device,
        rng.choice([1, 1, 2, 5, 16]),
        widths,
        128 * rng.choice([1, 3, 5]) if kind == "blocks" else rng.choice([77, 256, 600]),
        format,
        rng.choice([ROWS, TENSOR, BLOCKS]),
        format if kind == "codes" else None,
        bias=rng.random() < 0.5,
        dtype=rng.choice([torch.bfloat16, torch.float16]),
        activation=rng.choice(["none", "silu"]),
        gated=gated,
    )
    parts = {"residuals": rng.randint(0, 2) if gated or len(widths) == 1 else 0}
    if kind != "codes":
        parts["norm"] = rng.choice(NORMS)
        parts["branch"] = parts["norm"] and rng.choice([None, "plain", *NORMS])
        parts["ranks"] = rng.choice([(), [rng.choice([0, 3, 16]) for _ in widths]])
    problem = with_parts(problem, **parts)
    if kind in ("rows", "blocks"):
        block = rng.choice([32, 128]) if kind == "blocks" else WHOLE
        return with_quantiser(problem, rng.choice([format, format, E4M3]), block)
    return problem


@pytest.mark.parametrize("where", ["gfx90a", "gfx942", "gfx950", "gfx1100", "sm_90", PLACES[-1]])
def test_random_parts_with_any_of_their_tiles(where):
    rng, (device, target) = random.Random(where), place(where)
    for _ in range(80 if where == "cuda" else 5):
        problem = _random_case(rng, device)
        verify(problem, target, rng.choice(KERNEL.tiles(problem, target)))


@pytest.mark.parametrize("where", ["gfx942", "sm_90", PLACES[-1]])
@pytest.mark.parametrize("block", [WHOLE, 32])
@pytest.mark.parametrize("name", RULES)
def test_codes_and_scales_are_the_quantisers_own(name, block, where):
    """Times the identity, each result is one code times its scale."""
    (format, rule), (device, target) = RULES[name], place(where)
    sizes = torch.tensor([1e-36, 1e-25, 1e25, 3e37])[:, None]
    x = torch.cat([hard_rows(96), (torch.randn(4, 96) * sizes).bfloat16()]).to(device)
    identity = Weight8bit(torch.eye(96).to(format), torch.ones(1, 1), TENSOR)
    quantizer = Quantizer(x.dtype, format, rule, block)
    whole = Linear8bit(x, (identity.map(lambda x: x.to(device)),), (None,), torch.float32)
    for rows in (x, x[:1], x[6:7]):
        problem = replace(whole, x=rows, quantizer=quantizer)
        tile = KERNEL.tiles(problem, target)[0]
        (got,) = solve(KERNEL, problem, target, tile._replace(outputs=32))
        (wanted,) = reference(problem.map(torch.Tensor.cpu))
        is_finite = wanted.isfinite().all(1)
        assert torch.equal(got.isfinite().all(1).cpu(), is_finite)
        # gfx942's sums are a quarter of these at first, which rounds a subnormal result.
        torch.testing.assert_close(got.cpu()[is_finite], wanted[is_finite], rtol=0, atol=1e-44)


@pytest.mark.parametrize("where", ["gfx950", PLACES[-1]])
@pytest.mark.parametrize("block", [WHOLE, 128])
@pytest.mark.parametrize("norm", ["rms", "layer"])
def test_one_launch_gives_what_two_do(norm, block, where):
    device, target = place(where)
    plain = random_linear_8bit(device, 3, [32], 256, INT8, dtype=torch.float16)
    problem = with_quantiser(with_parts(plain, branch="plain", norm=norm, residuals=1), INT8, block)
    one, two = (solve(kernel, problem, target) for kernel in (KERNEL, QuantThenLinear8bit()))
    torch.testing.assert_close(one, two, rtol=2**-10, atol=2**-10)


@pytest.mark.parametrize("last", [False, True])
def test_a_corner_keeps_the_parts_in_line_with_whole_blocks(last):
    plain = random_linear_8bit(CPU, 3, [600, 130], 128, block=BLOCKS)
    problem = with_parts(plain, branch="rms", norm="rms", ranks=[4, 2])
    problem = with_quantiser(problem, E4M3).map(in_float64)
    for part, whole in zip(OPERATION.reference(problem.corner(4, last)), reference(problem)):
        torch.testing.assert_close(part, corners.cut(whole, part.shape, last))


def _small(rows=2, depth=256, **given):
    return random_linear_8bit(CPU, rows, [16], depth, **given)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: with_quantiser(_small(17), E4M3), "parts join at up to 16"),
        (lambda: with_parts(_small(65), residuals=1), "parts join at up to 64"),
        (lambda: with_parts(_small(x_format=E4M3), norm="rms"), "only a residual can join"),
        (lambda: with_quantiser(_small(), E4M3, 256), "blocks of 256 are not a power of two of"),
        (lambda: with_quantiser(_small(block=(1, 32)), E4M3, 128), "that divides the weight's"),
        (lambda: with_quantiser(_small(depth=200), E4M3, 128), "K=200 is not a multiple"),
        (lambda: with_parts(_small(), ranks=[65]), "rank is 65"),
    ],
)
def test_refusals(make, reason):
    assert reason in KERNEL.why_illegal(make(), targets.named("gfx942"))
