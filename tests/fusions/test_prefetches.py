"""What a 16-bit product asks the L2 cache for, before it waits for the kernel before it."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from rocmfx import targets
from rocmfx._triton.interpreter import ASSEMBLY
from rocmfx.kernels import overlap
from rocmfx.kernels.linear import tiles
from rocmfx.kernels.linear.examples import random_linear, with_parts
from rocmfx.kernels.linear.triton_kernel import InPlaceLinear, ShuffledLinear
from tests.support import solve

KERNEL, HOPPER = InPlaceLinear(), targets.named("sm_90")


@pytest.fixture
def asked(monkeypatch):
    """Each range of addresses that has been asked for."""
    ranges = []

    def note(*operands):
        start, stride, rows, size = (np.asarray(x).item() for x in operands)
        ranges.extend((start + i * stride, start + i * stride + size) for i in range(rows))
        return np.zeros_like(operands[2])

    monkeypatch.setitem(ASSEMBLY, overlap._PREFETCH_ROWS.value, note)
    return ranges


def bytes_of(tensor, ranges):
    first = tensor.data_ptr()
    return sum(
        end - start for start, end in ranges if first <= start < end <= first + tensor.nbytes
    )


@pytest.mark.parametrize("seed", range(8))
def test_a_small_layer_is_asked_for_whole_and_nothing_beyond_it(asked, seed):
    choose, gated = random.Random(seed), seed % 2 == 1
    widths = [choose.randint(1, 40)] * 2 if gated else choose.sample(range(1, 40), 3)
    problem = random_linear("cpu", choose.choice([1, 5]), widths, 32 * choose.randint(1, 9))
    problem = with_parts(replace(problem, gated=gated), norm="layer", ranks=[8] * len(widths))
    solve(KERNEL, problem, HOPPER, choose.choice(KERNEL.tiles(problem, HOPPER)))
    joined = problem.joined
    for tensor in (*problem.weights, *(x.up for x in joined.adapters)):
        assert bytes_of(tensor, asked) == tensor.nbytes
    others = [*joined.norm.tensors(), *(x.down for x in joined.adapters)]
    assert all(bytes_of(x, asked) >= x.nbytes for x in others)
    assert sum(bytes_of(x, asked) for x in problem.tensors()) == sum(b - a for a, b in asked)


def test_no_more_is_asked_for_than_the_budget(asked, monkeypatch):
    monkeypatch.setattr(tiles, "_PREFETCHED", 2**14)
    problem = random_linear("cpu", 1, [64], 1024)
    solve(KERNEL, problem, HOPPER)
    assert bytes_of(problem.weights[0], asked) == 2**14


def test_nothing_is_asked_for_on_amd_or_where_a_row_does_not_lie_along_k(asked):
    problem = random_linear("cpu", 1, [32], 64)
    transposed = replace(problem, weights=(torch.randn(64, 32).bfloat16().T,))
    solve(KERNEL, transposed, HOPPER)
    solve(ShuffledLinear(), problem, HOPPER)
    solve(KERNEL, problem, "gfx942")
    assert not asked
