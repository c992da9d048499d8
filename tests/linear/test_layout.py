from pathlib import Path

import numpy as np
import pytest
import torch

import rocmfx

VECTORS = np.load(Path(__file__).parents[1] / "data" / "aiter.npz")


@pytest.mark.parametrize("case", range(5))
def test_shuffle_equals_aiters_output(case):
    dtype = getattr(torch, str(VECTORS[f"shuffle/{case}/dtype"]))
    w, expected = (torch.from_numpy(VECTORS[f"shuffle/{case}/{x}"]).to(dtype) for x in ("w", "out"))
    got = rocmfx.shuffle_weight(w)
    assert got.dtype == dtype and got.is_contiguous()
    assert torch.equal(got.view(torch.uint8), expected.view(torch.uint8))


def test_shuffle_takes_leading_axes_and_any_strides():
    w = torch.randn(2, 3, 64, 32).half().mT
    got = rocmfx.shuffle_weight(w)
    assert got.shape == w.shape
    assert torch.equal(got[1, 2], rocmfx.shuffle_weight(w[1, 2].contiguous()))


def test_shuffle_never_returns_its_argument():
    w = torch.ones(16, 32, dtype=torch.uint8)
    rocmfx.shuffle_weight(w, layout=(1, 16)).zero_()
    assert w.all()


@pytest.mark.parametrize(
    ("n", "k", "layout", "expected"),
    [
        (16, 32, (16, 16), True),
        (16, 48, (16, 16), False),
        (24, 32, (16, 16), False),
        (48, 64, (32, 16), False),
        (64, 64, (32, 32), True),
    ],
)
def test_can_shuffle(n, k, layout, expected):
    assert rocmfx.can_shuffle(n, k, layout) is expected


@pytest.mark.parametrize(
    ("shape", "layout", "message"),
    [
        ((16, 48), (16, 16), "K=48 is not a multiple of 32"),
        ((24, 32), (16, 16), "N=24 is not a multiple of 16"),
        ((32,), (16, 16), r"needs a weight \[..., N, K\]"),
        ((16, 32), (16, 0), "two positive integers"),
        ((16, 32), (16, 2), "2 \\* IK must be a multiple of 8"),
    ],
)
def test_a_shape_that_cannot_be_shuffled_names_the_rule(shape, layout, message):
    with pytest.raises(ValueError, match=message):
        rocmfx.shuffle_weight(torch.zeros(shape, dtype=torch.bfloat16), layout)
