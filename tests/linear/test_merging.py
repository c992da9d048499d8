import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rocmfx
from tests.support import applied, assert_as_accurate, check, compiled, normal, refused


class Siblings(nn.Module):
    """Calls `function(*inputs, *layers)`. Every other layer has a bias."""

    def __init__(self, function, *widths, dtype=torch.bfloat16):
        super().__init__()
        self.function = function
        self.layers = nn.ModuleList(
            nn.Linear(64, n, bias=i % 2 == 1, dtype=dtype) for i, n in enumerate(widths)
        )

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


def each_of(x, *layers):
    return [layer(x) for layer in layers]


@pytest.mark.parametrize(
    ("provider", "kernel"),
    [("triton", "triton.linear"), ("aten", "aten.merged_linear"), ("aiter", "aiter.hipb_mm")],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_unequal_widths_and_mixed_biases_keep_their_strides(aiter, provider, kernel, dynamic):
    def heads(x, q, k, v):
        return q(x).view(-1, 16), k(x).view(-1), v(x)

    check(Siblings(heads, 64, 16, 32), normal(2, 5, 64), providers=provider, dynamic=dynamic)
    assert applied("merge_linears") == [kernel] * 3
    assert applied("linear") == refused("linear") == []
    assert aiter.calls.count("hipb_mm") == (provider == "aiter")


def test_aten_merges_any_dtype_and_shape_on_a_plain_cpu():
    model = Siblings(each_of, 10, 7, dtype=torch.float32)
    check(model, torch.randn(3, 64), emulate=None, with_inductor=True)
    assert applied("merge_linears") == ["aten.merged_linear"] * 2


@pytest.mark.parametrize(
    "function",
    [lambda x, gate, up: F.silu(gate(x)) * up(x), lambda x, up, gate: up(x) * F.gelu(gate(x))],
)
def test_gate_and_up_become_one_result(function, tmp_path):
    check(Siblings(function, 48, 48), normal(5, 64), dump_dir=tmp_path)
    assert applied("merge_linears") == ["triton.linear"] * 2
    (after,) = tmp_path.glob("*/*merge_linears_after.py")
    assert "aten.mul" not in after.read_text()


def test_a_gate_that_is_also_returned_is_still_merged():
    def function(x, gate, up):
        return (g := gate(x)), F.silu(g) * up(x)

    check(Siblings(function, 48, 48), normal(5, 64))
    assert applied("merge_linears") == ["triton.linear"] * 2


def test_cross_attention_merges_only_keys_and_values():
    model = Siblings(lambda x, context, q, k, v: (q(x), k(context), v(context)), 32, 32, 32)
    check(model, normal(5, 64), normal(7, 64))
    taken = {d.module: d.pass_name for d in rocmfx.report().decisions if d.applied}
    assert taken == {"layers.0": "linear", "layers.1": "merge_linears", "layers.2": "merge_linears"}


def test_siblings_merge_under_autocast():
    model, x = Siblings(each_of, 32, 16, dtype=torch.float32), torch.randn(5, 64)
    with torch.autocast("cpu", torch.bfloat16):
        got, eager = compiled(model)(x), model(x)
    for triple in zip(got, eager, model(x)):
        assert_as_accurate(*triple)
    assert applied("merge_linears") == ["triton.linear"] * 2


def test_a_sibling_that_needs_anothers_result_makes_no_cycle():
    def function(x, first, second):
        return F.linear(x, second.weight, first(x)[0])

    check(Siblings(function, 32, 32), normal(5, 64))
    assert refused("merge_linears") == ["one of its operands is computed from another's result"]
    assert len(applied("linear")) == 2


def test_a_write_between_siblings_is_not_crossed():
    def function(x, first, second):
        x = x * 1
        before = first(x)
        x[0].add_(1)
        return before, second(x)

    check(Siblings(function, 32, 32), normal(5, 64))
    assert refused("merge_linears") == [
        "add_ writes in place to one of its tensors part-way through"
    ]


@pytest.mark.parametrize("provider", ["triton", "aten"])
def test_a_write_to_one_result_leaves_its_sibling_alone(provider):
    check(Siblings(lambda x, a, b: (a(x).mul_(2), b(x)), 32, 32), normal(1, 64), providers=provider)
    assert len(applied("merge_linears")) == 2


def test_merged_results_start_at_their_own_storage():
    model = Siblings(lambda x, a, b: (a(x), b(x).as_strided((8,), (1,), 0)), 32, 32)
    check(model, normal(1, 64), providers="aten")
    assert len(applied("merge_linears")) == 2


def test_an_excluded_sibling_stays_out_of_the_group():
    check(Siblings(each_of, 32, 32, 32), normal(5, 64), exclude="layers.1")
    assert [d.module for d in rocmfx.report().decisions if d.applied] == ["layers.0", "layers.2"]
    assert refused("linear") == ["excluded by 'layers.1' in the exclude option"]
