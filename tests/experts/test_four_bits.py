"""Experts in MXFP4: made by `quantize`, or dequantised by the graph."""

import copy

import pytest
import torch
import torch.nn.functional as F

import rocmfx
from rocmfx import dequantize_mxfp4, quantize_mxfp4
from tests.experts import spellings as s
from tests.experts.spellings import Block, routed
from tests.support import applied, assert_as_accurate, compiled

WIDTHS = 64, 32


def rounded(block):
    """A copy whose weights have been through MXFP4, in blocks along K."""
    block = copy.deepcopy(block)
    for weight in (block.first, block.second):
        weight.copy_(dequantize_mxfp4(*quantize_mxfp4(weight.contiguous()), weight.dtype))
    return block


@pytest.mark.parametrize(
    ("spelling", "transposed", "scheme"),
    [(s.by_sorting, False, "mxfp4_w4a16"), (s.by_bmm, True, "mxfp4_w4a4")],
)
def test_quantize_covers_experts_and_follows_their_weights(spelling, transposed, scheme):
    block, args = Block(spelling, bias=True, transposed=transposed, widths=WIDTHS), routed(width=64)
    run = compiled(block, quantize=scheme)
    for _ in range(2):
        before, expected = block.w1.clone(), rounded(block)
        assert_as_accurate(run(*args), expected(*args), expected.truth(*args))
        assert torch.equal(block.w1, before)
        block.w1.neg_()
    assert applied("experts") == ["triton.experts"] * 2
    assert (
        rocmfx.report().decisions[0].packed_bytes == (block.w1.numel() + block.w2.numel()) * 17 / 32
    )


def test_quantize_covers_products_that_are_taken_alone():
    block, args = Block(s.by_einsum, torch.tanh, widths=WIDTHS), routed(width=64)
    got, expected = compiled(block, quantize="mxfp4_w4a16")(*args), rounded(block)
    assert_as_accurate(got, expected(*args), expected.truth(*args))
    assert applied("experts") == ["triton.routed_linear"] * 2


def test_widths_that_mxfp4_cannot_hold_stay_in_16_bits_and_the_report_says_so():
    s.check_block(Block(s.by_bmm), *routed(), quantize="mxfp4_w4a16")
    assert "quantize does not apply: K=16 is not a multiple" in rocmfx.report().decisions[0].reason


class Stored(Block):
    """It holds codes, and dequantises them in each call."""

    def __init__(self, spelling):
        super().__init__(spelling, widths=WIDTHS)
        self.stored = [quantize_mxfp4(weight) for weight in (self.w1, self.w2)]

    first = property(lambda self: dequantize_mxfp4(*self.stored[0], torch.bfloat16))
    second = property(lambda self: dequantize_mxfp4(*self.stored[1], torch.float32).bfloat16())


def gathering_codes(m, x, ids, shares):
    first, second = (dequantize_mxfp4(c[ids], e[ids], x.dtype) for c, e in m.stored)
    y = s.swiglu(torch.einsum("th,tknh->tkn", x, first))
    return (torch.einsum("tkn,tkhn->tkh", y, second) * shares[..., None]).sum(1)


@pytest.mark.parametrize("spelling", [s.by_sorting, s.by_bmm, gathering_codes])
def test_codes_are_read_where_they_lie(spelling):
    s.check_block(Stored(spelling), *routed(width=64))
    first = rocmfx.report().decisions[0]
    assert "uint8" in first.problem and "bf16[4," not in first.problem and not first.packed_bytes


def test_blocks_that_run_along_n_are_dequantised_by_the_graph():
    codes, x = quantize_mxfp4(torch.randn(4, 32, 64)), torch.randn(6, 32).bfloat16()

    def product(x, ids, dtype=torch.bfloat16):
        return F.relu(x[:, None] @ dequantize_mxfp4(*codes, dtype)[ids])

    ids = torch.randint(4, (6,))
    truth = product(x.double(), ids, torch.float64)
    assert_as_accurate(compiled(product)(x, ids), product(x, ids), truth)
    assert "uint8" not in rocmfx.report().decisions[0].problem
