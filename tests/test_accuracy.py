"""Each kind of result has a comparison that passes rounding, and fails a real fault."""

import pytest
import torch

from rocmfx import accuracy


def spoilt(tensor, share, change):
    """With `change` applied to this share of its bytes, or at least to one."""
    result, count = tensor.clone(), max(1, int(share * tensor.numel()))
    raw = result.view(torch.uint8) if tensor.element_size() == 1 else result
    raw[:count] = change(raw[:count])
    return result


def made(dtype):
    if dtype in (torch.uint8, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2):
        return torch.full((1000,), 0x53, dtype=torch.uint8).view(dtype)
    return (torch.randn(1000).sign() * (torch.rand(1000) * 50 + 10)).to(dtype)


@pytest.mark.parametrize(
    ("dtype", "share", "change", "passes"),
    [
        (torch.int64, 0, lambda x: x + 1, False),
        (torch.int32, 0, lambda x: x + 1, False),
        (torch.uint8, 0, lambda x: x + 1, False),
        (torch.bool, 0, lambda x: x ^ 1, False),
        (torch.int8, 0.04, lambda x: x + 1, True),
        (torch.int8, 0.06, lambda x: x + 1, False),
        (torch.int8, 0, lambda x: x + 2, False),
        (torch.float8_e4m3fn, 0.04, lambda x: x + 1, True),
        (torch.float8_e4m3fn, 0.01, lambda x: x ^ 128, False),
        (torch.float8_e4m3fnuz, 0.04, lambda x: x - 16, False),
        (torch.float8_e8m0fnu, 0.04, lambda x: x + 1, True),
        (torch.float8_e8m0fnu, 0, lambda x: x + 2, False),
        (torch.float4_e2m1fn_x2, 0.04, lambda x: x + 2, True),
        (torch.float4_e2m1fn_x2, 0.06, lambda x: x + 1, False),
        (torch.float4_e2m1fn_x2, 0, lambda x: x ^ 8, False),
        (torch.float4_e2m1fn_x2, 0, lambda x: x ^ 128, False),
    ],
)
def test_a_result_is_compared_as_its_dtype_calls_for(dtype, share, change, passes):
    expected = accuracy.by_dtype(truth := made(dtype), None)
    assert expected.miss(truth) is None and expected.miss(truth[1:])
    assert (expected.miss(spoilt(truth, share, change)) is None) == passes


def test_an_operation_may_name_the_comparisons_of_its_first_results():
    codes = made(torch.uint8)
    first, second = accuracy.expectations([codes, codes], None, [accuracy.fp4_codes])
    stepped = spoilt(codes, 0.01, lambda x: x + 1)
    assert first.miss(stepped) is None and second.miss(stepped) == "error 0.01, allowed 0"
