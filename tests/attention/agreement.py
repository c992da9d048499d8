"""How the result of a kernel for attention is compared with its reference."""

import torch

from rocmfx import accuracy
from tests.support import in_float64


def assert_agrees(got, problem, reference):
    (eager,), (truth,) = reference(problem), reference(problem.map(in_float64))
    assert (got.shape, got.dtype) == (eager.shape, eager.dtype)
    assert torch.equal(got.isnan(), truth.isnan())
    # Eager rounds its masked scores to 16 bits, which in a hidden row leaves nothing of them.
    own = min(accuracy.error(eager.nan_to_num(), truth.nan_to_num()), 0.01)
    assert accuracy.error(got, truth) <= max(2 * own, torch.finfo(got.dtype).eps / 2)
