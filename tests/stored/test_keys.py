"""A stored graph serves the compile that it came from, and no other."""

import copy
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rocmfx
from rocmfx._torch import callables, inductor
from rocmfx.kernels import linear
from rocmfx.passes.registry import PASSES
from tests.injected import Injected
from tests.support import applied, check, compiled, normal


class Scaled(nn.Module):
    def __init__(self, layer, number=2.0, literal=(1.0,), name="layer"):
        super().__init__()
        self.number, self.literal, self.name = number, literal, name
        self.add_module(name, layer)

    def forward(self, x):
        return getattr(self, self.name)(x) * self.number + torch.tensor(self.literal).to(x.dtype)


def under(context, *args, **options):
    with context:
        check(*args, **options)


def test_each_change_to_a_call_gets_a_graph_of_its_own(starts, layer, monkeypatch):
    model, x = Scaled(layer), normal(3, 64)
    assert starts.repeats(check, model, x) and applied("linear")
    assert starts.is_warm(check, Scaled(nn.Linear(64, 32, dtype=torch.bfloat16)), normal(3, 64))
    others = [
        (check, Scaled(layer, number=3.0), x),
        (check, Scaled(layer, literal=(-1.0,)), x),
        (check, Scaled(layer, name="other"), x),
        (check, model, normal(64, 3).T),
        (check, model, normal(4, 64)[1:]),
        (check, Scaled(nn.Linear(64, 32, dtype=torch.half)), x.half()),
        (under, torch.inference_mode(), model, torch.inference_mode()(x.clone)()),
        (under, torch.enable_grad(), copy.deepcopy(model), x),
        (under, torch.autocast("cpu"), model, x),
        (under, torch._inductor.config.patch(epilogue_fusion=False), model, x),
    ]
    assert [i for i, other in enumerate(others) if starts.is_warm(*other)] == []
    for options in ({"emulate": "mi308x"}, {"linear": False}, {"mode": "reduce-overhead"}):
        assert not starts.is_warm(check, model, x, **options)
    assert starts.is_warm(check, model, x)
    with monkeypatch.context() as patch:
        patch.setenv("ROCMFX_PROVIDERS", "aten")
        assert not starts.is_warm(check, model, x) and not applied("linear")
    for owner, name, other in ((inductor, "source_digest", str), (torch, "__version__", "2.99")):
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, type(torch.__version__)(other) if owner is torch else other)
            assert not starts.is_warm(check, model, x)


def test_inputs_that_share_memory_are_not_taken_for_ones_that_do_not(starts):
    def step(x, other, a, b):
        first = F.linear(x, a)
        other.add_(1)
        return first, F.linear(x, b)

    def run(shared):
        x, a, b = normal(3, 64), normal(32, 64), normal(32, 64)
        twin = x.clone()
        expected = step(twin, twin[:] if shared else twin.clone(), a, b)
        got = compiled(step)(x, x[:] if shared else x.clone(), a, b)
        torch.testing.assert_close(got, expected, atol=0.1, rtol=0.02)

    assert starts.repeats(run, False) and starts.repeats(run, True)


def test_a_stored_graph_keeps_an_excluded_block_from_its_twin(starts):
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(64, 64, dtype=torch.bfloat16)

        def forward(self, x):
            return self.layer(x)

    def run():
        model = nn.Sequential(Block(), Block())
        for i in range(2):
            model[i] = compiled(model[i], exclude="1")
        with rocmfx._torch.dynamo.naming_from([model]):
            model(normal(3, 64))
        assert [x.applied for x in rocmfx.report().decisions] == [True, False]

    assert starts.repeats(run) and starts.log.count("using the stored graph") == 2


def test_a_guard_that_a_refusal_added_is_installed_again(starts):
    def attend(q):
        return F.scaled_dot_product_attention(q, q, q)

    def run():
        fast, counts = compiled(attend, dynamic=None, providers="triton"), []
        for size in (32, 288):  # our kernels take heads of up to 256
            torch._dynamo.maybe_mark_dynamic(q := normal(1, 1, 4, size), 3)
            check(attend, q, run=fast)
            counts.append((len(rocmfx.report().decisions), len(applied("attention"))))
        assert counts == [(1, 1), (2, 1)]

    assert starts.repeats(run)


def test_dynamic_sizes_are_served_beyond_the_first(starts, layer):
    def run():
        fast = compiled(model := nn.Sequential(layer, nn.Flatten(0)), dynamic=True)
        for rows in (3, 5):
            check(model, normal(rows, 64), run=fast)
        assert len(applied("linear")) == 1

    assert starts.repeats(run)


def test_a_float_that_varies_is_not_taken_for_the_one_that_was_stored(starts):
    def attend(q, scale):
        return (q @ q.mT * scale).softmax(-1) @ q

    def run(*scales):
        fast = compiled(attend, dynamic=True, providers="triton")
        for scale in scales:
            check(attend, normal(1, 1, 4, 32), scale, run=fast)

    assert starts.repeats(run, 0.125, 0.01) and applied("attention")
    assert not starts.is_warm(run, 0.125 + 1e-16)


@torch._dynamo.allow_in_graph
def hidden(x):
    return x * hidden.factor


def test_code_that_only_the_retrace_runs_is_never_stored(starts, layer):
    for hidden.factor in (2, 3):
        assert not starts.is_warm(lambda: compiled(lambda x: hidden(layer(x)))(normal(3, 64)))
    assert "not stored: it calls hidden" in starts.log and not starts.files


@pytest.mark.parametrize("table", ["operations", "kernels", "passes"])
def test_what_a_user_has_registered_is_not_passed_over(starts, layer, offer, table):
    x, kernels = normal(3, 64), linear.OPERATION.kernels
    assert not starts.is_warm(check, layer, x)
    before = [*kernels], [*PASSES]
    try:
        if table == "operations":
            offer(Injected("own"))
        elif table == "kernels":
            kernels.insert(0, Injected("own"))
        else:
            PASSES.insert(0, dataclasses.replace(PASSES[-1], name="own"))
        assert not starts.is_warm(check, layer, x) and "other passes, operations" in starts.log
        assert applied("own") if table == "passes" else applied("linear") == ["triton.own"]
    finally:
        kernels[:], PASSES[:] = before


def test_a_dump_is_written_whatever_is_stored(starts, layer, tmp_path):
    assert not starts.is_warm(check, layer, normal(3, 64))
    assert not starts.is_warm(check, layer, normal(3, 64), dump_dir=tmp_path / "dumps")
    assert list(tmp_path.glob("dumps/graph_0/*_linear_after.py"))
    assert not starts.is_warm(check, layer, normal(3, 64), store_graphs="off")
    assert not starts.is_warm(
        under, torch._inductor.config.patch(force_disable_caches=True), layer, normal(3, 64)
    )


def test_a_method_added_to_tensors_is_never_taken_from_a_file(starts, layer, monkeypatch):
    def function(x):
        return layer(x).scaled()

    x = normal(3, 64)
    for factor in (2, 3):
        monkeypatch.setattr(torch.Tensor, "scaled", lambda x, k=factor: x * k, raising=False)
        torch.compiler.reset()
        torch.testing.assert_close(compiled(function)(x), function(x), atol=0.05, rtol=0.02)
    assert not starts.files and "a method that is not torch's" in starts.log


def test_what_rids_inductor_of_a_stale_graph_rids_us_of_ours(starts, layer, monkeypatch, tmp_path):
    x = normal(3, 64)
    assert starts.repeats(check, layer, x)
    for context in (
        torch.compiler.config.patch(cache_key_tag="another"),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        assert not starts.is_warm(under, context, layer, x)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "emptied"))
    assert starts.repeats(check, layer, x)


def test_a_stored_graph_cannot_name_an_op_that_opens_a_file():
    assert callables.named("aten::fill_.Scalar") is torch.ops.aten.fill_.Scalar
    with pytest.raises(ValueError, match="may call"):
        callables.named("aten::from_file.default")
