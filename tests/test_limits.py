"""Problems past a kernel's limits are declined, and tensors past 2**31 elements are right."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F

import rocmfx
from rocmfx import accuracy, targets
from rocmfx.checks import verify
from rocmfx.kernels.attention.examples import random_problem
from rocmfx.kernels.linear.examples import random_linear
from rocmfx.kernels.linear_4bit.examples import mxfp4_weight
from rocmfx.problems.linear_4bit import Linear4bit
from rocmfx.problems.mxfp4_quant import Mxfp4Quant
from tests.support import applied, refused, solve


def attend(q):
    return F.scaled_dot_product_attention(q, q, q)


def convolve(x, weight):
    return F.conv2d(x, weight, groups=16, padding=1)


@pytest.mark.parametrize("target", ["gfx942", "sm_90"])
@pytest.mark.parametrize(
    ("name", "function", "within", "past", "reason"),
    [
        ("attention", attend, [(1, 2, 64, 256)], [(1, 2, 64, 264)], "head size is 264"),
        ("attention", attend, [(2**18, 16, 49, 32)], [(2**19, 16, 49, 32)], "for one grid"),
        (
            *("linear", F.linear),
            [(1, 2**20), (64, 2**20)],
            [(1, 2**21), (64, 2**21)],
            "K=2097152 is over",
        ),
        (
            *("grouped_conv", convolve),
            [(255, 128, 256, 254), (128, 8, 3, 3)],
            [(257, 128, 256, 256), (128, 8, 3, 3)],
            "too large for 32-bit offsets",
        ),
    ],
    ids=["head size", "grid", "depth", "index width"],
)
def test_each_side_of_a_limit(target, name, function, within, past, reason):
    def explained(shapes):
        args = (torch.empty(x, dtype=torch.bfloat16, device="meta") for x in shapes)
        options = {"select": "force", "providers": ["gluon", "triton"]}
        return rocmfx.explain(function, *args, target=target, options=options)

    assert len(applied(name, explained(within))) == 1
    assert reason in refused(name, explained(past))[0]


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


MANY = 2**23 + 300  # rows of 256
HUGE = {  # a problem, and the fields whose first axis is that of the results
    "rows of Linear": lambda: (random_linear("cuda", MANY, [256], 256), "x"),
    "rows of 4-bit Linear": lambda: (
        Linear4bit(normal(MANY, 256), (mxfp4_weight(256, 256, "cuda"),), (None,)),
        "x",
    ),
    "rows to quantise": lambda: (Mxfp4Quant(normal(2 * MANY, 256), 256, torch.bfloat16), "x"),
    "sequences": lambda: (random_problem("cuda", 2**16 + 70, (2, 2), (256, 256), 64), "qkv"),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", HUGE)
def test_both_ends_of_tensors_past_2_to_the_31_elements(name):
    if torch.cuda.mem_get_info()[0] < 2**35:
        pytest.skip("needs 32 GiB of free GPU memory")
    (problem, fields), target, ran = HUGE[name](), targets.of_device(torch.device("cuda")), 0

    def ends(x):
        return torch.cat([x[:64], x[-64:]])

    small = dataclasses.replace(problem, **{x: ends(getattr(problem, x)) for x in fields})
    for operation, kernel in verify.all_kernels():
        is_ours = kernel.provider in ("gluon", "triton") and operation.problem is type(problem)
        if is_ours and kernel.refusal(problem, target) is None:
            results = map(ends, solve(kernel, problem, target))
            for got, wanted in zip(results, operation.expected(small)):
                assert wanted.miss(got) is None, kernel.name
            ran += 1
    del problem
    torch.cuda.empty_cache()
    assert ran


@pytest.mark.gpu
def test_a_weight_past_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 2**35:
        pytest.skip("needs 32 GiB of free GPU memory")
    problem, target = random_linear("cuda", 3, [2**19 + 64], 4096), torch.device("cuda")
    truth = problem.x.float() @ problem.weights[0][-128:].float().T
    kernels = [
        x for _, x in verify.all_kernels() if x.name.removesuffix("_in_place") == "triton.linear"
    ]
    errors = [
        accuracy.error(solve(x, problem, targets.of_device(target))[0][:, -128:], truth)
        for x in kernels
    ]
    del problem
    torch.cuda.empty_cache()
    assert len(errors) == 2 and max(errors) < 2**-8
