import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rocmfx
from tests.support import applied, assert_as_accurate, check, compiled, normal, refused


class Holder(nn.Module):
    """Calls `function(x, *parameters)`."""

    def __init__(self, function, *shapes, dtype=torch.bfloat16):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(normal(*shape, dtype=dtype) / 8 for shape in shapes)

    def forward(self, x):
        return self.function(x, *self.weights.parameters())


SPELLINGS = {
    "linear": (F.linear, (3, 5, 64), (48, 64), (48,)),
    "vector": (F.linear, (64,), (48, 64)),
    "rank 5": (F.linear, (2, 1, 3, 2, 64), (48, 64)),
    "strided input": (lambda x, w: F.linear(x.permute(2, 0, 1), w), (3, 64, 5), (48, 64)),
    "expanded input": (lambda x, w: F.linear(x.expand(5, 64), w), (1, 64), (48, 64)),
    "sliced input": (lambda x, w: F.linear(x[:, -1, 3:67], w), (4, 3, 70), (48, 64)),
    "matmul .t()": (lambda x, w: x @ w.t(), (2, 5, 64), (48, 64)),
    "matmul .T": (lambda x, w: x @ w.T, (5, 64), (64, 64)),
    "matmul [K, N]": (torch.matmul, (5, 64), (64, 64)),
    "weight on the left": (lambda x, w: w @ x, (3, 64, 5), (48, 64)),
    "matrix times vector": (lambda x, w: w @ x, (64,), (48, 64)),
    "linalg.matmul": (torch.linalg.matmul, (5, 64), (64, 32)),
    "tensordot": (lambda x, w: torch.tensordot(x, w, ([-1, 0], [0, 2])), (8, 3, 8), (8, 16, 8)),
    "mm": (torch.mm, (5, 64), (64, 48)),
    "addmm": (lambda x, w, b: torch.addmm(b, x, w), (5, 64), (64, 48), (48,)),
    "alpha and beta": (
        lambda x, w, b: torch.addmm(b, x, w.T, alpha=0.25, beta=3).relu(),
        (5, 64),
        (32, 64),
        (32,),
    ),
    "matrix addend": (
        lambda x, w, b: torch.addmm(b, x, w, beta=0.5).relu(),
        (32, 64),
        (64, 32),
        (32, 32),
    ),
    "column addend": (lambda x, w, b: torch.addmm(b, x, w), (32, 64), (64, 32), (32, 1)),
    "beta 0 ignores NaN": (
        lambda x, w, b: torch.addmm(b * torch.nan, x, w, beta=0),
        (5, 64),
        (64, 32),
        (32,),
    ),
    "wider addend": (lambda x, w, b: F.linear(x, w) + b.float(), (5, 64), (32, 64), (32,)),
    "einsum": (lambda x, w: torch.einsum("btk,nk->btn", x, w), (2, 3, 64), (48, 64)),
    "einsum, weight first": (
        lambda x, w: torch.einsum("kn, ...k -> ...n", w, x),
        (2, 3, 64),
        (64, 48),
    ),
    "einsum, implicit": (lambda x, w: torch.einsum("zk,ak", x, w), (48, 64), (48, 64)),
    "einsum to heads": (lambda x, w: torch.einsum("btk,khd->bhtd", x, w), (2, 3, 64), (64, 3, 16)),
    "einsum from heads": (
        lambda x, w: torch.einsum("bhtd,dhn->btn", x, w),
        (2, 8, 3, 8),
        (8, 8, 16),
    ),
    **{
        name: (lambda x, w, b, f=f: f(F.linear(x, w, b)), (5, 64), (48, 64), (48,))
        for name, f in {
            "gelu": F.gelu,
            "tanh gelu": lambda y: F.gelu(y, approximate="tanh"),
            "relu_": torch.relu_,
            "silu": F.silu,
        }.items()
    },
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling_is_taken_and_right(name):
    function, x_shape, *shapes = SPELLINGS[name]
    check(Holder(function, *shapes), normal(*x_shape))
    assert applied("linear") == ["triton.linear"]


@pytest.mark.parametrize("equation", ["bk,bk->b", "bk,bk->bk", "bk,nk->n", "bb,bk->k"])
def test_other_einsums_are_no_place_for_the_pass(equation):
    check(Holder(lambda x, w: torch.einsum(equation, x, w), (32, 32)), normal(32, 32))
    assert applied("linear") == refused("linear") == []


def test_weights_that_are_plain_arguments_are_read_in_place():
    check(F.linear, normal(5, 64), normal(32, 64), normal(32))
    assert applied("linear") == ["triton.linear_in_place"]
    assert "not a parameter" in rocmfx.report().decisions[0].reason


@pytest.mark.parametrize(
    ("n", "k", "dtype", "reason"),
    [
        (32, 72, torch.bfloat16, "K=72 is not a multiple of 32"),
        (32, 48, torch.float16, "K=48 is not a multiple of 32"),
        (32, 64, torch.float32, "the dtype is fp32, not bf16 or fp16: cast the model"),
    ],
)
def test_ineligible_layer_is_left_alone_with_its_numbers(n, k, dtype, reason):
    layer, x = nn.Linear(k, n, dtype=dtype), normal(3, k, dtype=dtype)
    assert torch.equal(compiled(layer)(x), layer(x))
    (given,) = refused("linear")
    assert given.startswith(reason)


def test_an_odd_width_is_read_in_place():
    check(nn.Linear(64, 23, dtype=torch.bfloat16), normal(3, 64))
    assert applied("linear") == ["triton.linear_in_place"]
    assert "N=23 is not a multiple of 16" in rocmfx.report().decisions[0].reason


@pytest.mark.parametrize("inside", [False, True])
def test_autocast_packs_the_cast_weight(inside):
    layer, x = nn.Linear(64, 32), torch.randn(5, 64)
    cast = torch.autocast("cpu", torch.bfloat16)
    got = compiled(cast(layer.forward))(x) if inside else cast(compiled(layer).forward)(x)
    assert_as_accurate(got, cast(layer.forward)(x), layer(x))
    assert applied("linear") == ["triton.linear"]
    assert rocmfx.report().packed_bytes == 64 * 32 * 2


@pytest.mark.parametrize("with_inductor", [False, True])
def test_one_compile_serves_every_number_of_rows(with_inductor):
    layer = nn.Linear(128, 64, dtype=torch.bfloat16)
    run = compiled(layer, dynamic=True, with_inductor=with_inductor)
    for rows in (24, 2, 70, 300):
        check(layer, normal(rows, 128), run=run)
    assert applied("linear") == ["triton.linear"]
    for rows in (1, 0):  # Dynamo compiles these by themselves
        check(layer, normal(rows, 128), run=run)


def test_a_graph_first_called_with_many_rows_still_serves_few_with_our_kernel():
    layer = nn.Linear(1024, 1024, dtype=torch.bfloat16)
    run = compiled(layer, dynamic=True, select="heuristic")
    for shape in ((9, 8), (2, 2)):
        check(layer, normal(*shape, 1024), run=run)
    (decision,) = rocmfx.report().decisions
    assert decision.kernel == "triton.linear_in_place" and "sizes are small" in decision.reason


def test_many_rows_are_left_to_the_vendor_by_default():
    layer = nn.Linear(2048, 2048, dtype=torch.bfloat16, device="meta")
    few, many = (
        rocmfx.explain(
            layer, torch.empty(rows, 2048, dtype=torch.bfloat16, device="meta"), target="h100"
        )
        for rows in (8, 512)
    )
    assert applied("linear", few) == ["triton.linear_in_place"]
    assert refused("linear", many) == ["M=512 rows: the vendor's GEMM is faster above 64"]
