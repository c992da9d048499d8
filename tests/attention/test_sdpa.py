"""Hand-written attention as PyTorch's own SDPA."""

import dataclasses
import math

import pytest
import torch

from rocmfx.kernels.attention.aten_kernel import Sdpa
from rocmfx.kernels.attention.examples import additive, hiding, random_problem, visible
from rocmfx.kernels.attention.reference import reference
from rocmfx.problems.attention import Attention, MaskOp, Term
from tests.support import applied, assert_as_accurate, check, in_float64, normal, refused, solve

LOWEST = torch.finfo(torch.bfloat16).min
STAIRS = torch.full((24, 24), LOWEST, dtype=torch.bfloat16).triu(1)
TERMS = {
    "none": lambda mask: (),
    "keep": lambda mask: (hiding(mask),),
    "drop": lambda mask: (Term(MaskOp.DROP, ~mask, -math.inf),),
    "lowest fill": lambda mask: (Term(MaskOp.KEEP, mask, LOWEST),),
    "lowest added": lambda mask: (additive(mask),),
    "two depths": lambda mask: (
        Term(MaskOp.ADD, additive(mask).tensor / 2 + STAIRS.to(mask.device) / 2, 1.0),
    ),
    "bias": lambda mask: (Term(MaskOp.ADD, normal(2, 1, 1, 24, device=mask.device), 1.0),),
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("zero_empty_rows", [True, False])
@pytest.mark.parametrize("terms", TERMS)
def test_each_mask_with_a_sequence_that_is_all_hidden(terms, zero_empty_rows, device):
    fields = {"terms": TERMS[terms](visible(device, 24, [17, 0])), "scale": 0.2}
    problem = random_problem(device, 2, (4, 2), (24, 24), 16, **fields)
    problem = dataclasses.replace(problem, zero_empty_rows=zero_empty_rows)
    results = (
        solve(Sdpa(), problem, "sm_90"),
        reference(problem),
        reference(problem.map(in_float64)),
    )
    got, eager, truth = (x.contiguous() for (x,) in results)
    assert torch.equal(got.isnan(), truth.isnan())
    assert_as_accurate(*(x.nan_to_num() for x in (got, eager, truth)))


def by_hand(fill):
    def attend(q, k, v, hidden):
        return (q @ k.mT / 3).masked_fill(hidden, fill).softmax(-1) @ v

    return attend


@pytest.mark.parametrize(
    ("fill", "select", "reason"),
    [
        (-math.inf, "measure", None),
        (-5.0, "measure", "differs from filling with -5"),
        (-math.inf, "heuristic", "PyTorch picks its kernel by the GPU"),
    ],
)
def test_it_is_used_once_checked_and_only_for_the_same_mathematics(
    offer, stopwatch, fill, select, reason
):
    offer(Sdpa(), problem=Attention)
    check(by_hand(fill), *normal(3, 1, 2, 24, 16), ~visible("cpu", 24, [20]), select=select)
    assert reason in refused("attention")[0] if reason else applied("attention") == ["aten.sdpa"]
