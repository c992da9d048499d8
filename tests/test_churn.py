"""A graph whose weights are repacked too often goes on without packs, and no other does."""

import contextlib
import copy
import gc
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import rocmfx
from rocmfx import bench, messages
from rocmfx._torch import expiry
from rocmfx.runtime import packs, watching
from tests.support import applied, assert_as_accurate, check, compiled, normal

PACKED, IN_PLACE = "triton.linear", "triton.linear_in_place"


@pytest.fixture
def repacks(repacks, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)  # else the count depends on the clock
    monkeypatch.setattr(expiry, "_awaiting", set())
    monkeypatch.setattr(expiry, "_TRACES_BY_THREAD", True)  # whatever threads other tests have left
    messages.forget()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "rocmfx: .*repacked")
        yield repacks


def new_layer(device="cpu"):
    return nn.Linear(64, 32, dtype=torch.bfloat16, device=device)


DISTURBANCES = {
    "another graph reads it": lambda m: m.weight.data_ptr(),
    "it is written to": lambda m: m.weight.data.neg_(),
    "it is replaced": lambda m: setattr(m.weight, "data", -m.weight.data),
}


@pytest.mark.parametrize("how", DISTURBANCES)
@pytest.mark.parametrize(("every", "threads"), [(1, 1), (3, 1), (3, 2)])
def test_packs_that_cannot_pay_are_given_up_and_say_why(how, every, threads, repacks, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: threads)
    gc.collect()
    layer, other, x = new_layer(), nn.Linear(64, 16).bfloat16(), normal(3, 64)
    run, undisturbed = compiled(layer), compiled(lambda x: other(x))
    undisturbed(x)
    held = packs.total_bytes()
    with pytest.warns(UserWarning, match="compiled again.*repacked too often"):
        for call in range(24 * every):
            if call % every == 0:
                DISTURBANCES[how](layer)
            check(layer, x, run=run)
    made = len(repacks)
    check(other, x, run=undisturbed)
    assert packs.total_bytes() == held and len(repacks) == made <= 19
    report = rocmfx.report()
    assert applied("linear") == [PACKED, IN_PLACE] and packs.GIVEN_UP in report.decisions[1].reason
    assert report.flops == sum(x.flops for x in report.decisions) == 2 * 3 * 64 * (16 + 32)
    assert not report.graph_breaks and "compiled again" in report.notes[-1]


def test_weights_that_change_now_and_then_keep_their_packs(repacks):
    weights = [nn.Parameter(torch.randn(4, 4))]
    recipe = packs.Recipe("doubled", lambda weight: (2 * weight,), nbytes=64)
    look_up = packs.Lookup([(recipe, [0])], weights, retire=lambda: pytest.fail("it was retired"))
    for _ in range(40):
        weights[0].data.add_(1)
        assert all(torch.equal(look_up(weights)[0], 2 * weights[0]) for _ in range(70))
    assert len(repacks) == 40


def test_loading_many_blocks_that_share_a_graph_is_one_repack(repacks):
    blocks, x = [new_layer() for _ in range(20)], normal(3, 64)
    run = compiled(lambda block, x: block(x))
    for _ in range(2):
        for block in blocks:
            block.weight.neg_()
            check(block, x, run=lambda x, block=block: run(block, x))
    assert applied("linear") == [PACKED] and len(repacks) == 40


def test_blocks_that_share_a_graph_give_up_together(repacks):
    gc.collect()
    blocks, x, held = [new_layer(), new_layer()], normal(3, 64), packs.total_bytes()
    run = compiled(lambda block, x: block(x))
    with pytest.warns(UserWarning, match="compiled again"):
        for block in blocks * 20:
            block.weight.neg_()
            check(block, x, run=lambda x, block=block: run(block, x))
    assert applied("linear") == [IN_PLACE] and packs.total_bytes() == held


def test_names_and_what_is_excluded_stay(repacks):
    model, x = nn.Sequential(nn.Linear(64, 64).bfloat16(), new_layer()), normal(3, 64)
    run = compiled(model, exclude=["0"])
    with pytest.warns(UserWarning, match="compiled again"):
        for _ in range(20):
            model[1].weight.neg_()
            check(model, x, run=run)
    assert [(x.module, x.kernel) for x in rocmfx.report().decisions] == [
        ("0", None),
        ("1", IN_PLACE),
    ]


def test_a_write_to_an_input_is_made_once_in_the_call_that_gives_up(repacks):
    layer, x, count = new_layer(), normal(3, 64), torch.zeros(())
    run = compiled(lambda x: (count.add_(1), layer(x))[1])
    with pytest.warns(UserWarning, match="compiled again"):
        for _ in range(20):
            layer.weight.neg_()
            check(layer, x, run=run)
    assert count == 20


def test_quantised_copies_stay_even_of_a_weight_that_another_graph_gave_up(repacks):
    layer, x = nn.Linear(128, 64).bfloat16(), normal(3, 128)
    run = compiled(layer)
    with pytest.warns(UserWarning, match="compiled again"):
        for _ in range(20):
            layer.weight.neg_()
            run(x)
    quantised = compiled(lambda x: layer(x), quantize="fp8_w8a16")
    repacks.clear()
    first = quantised(x)
    assert torch.equal(quantised(x), first) and len(repacks) == 1
    with pytest.warns(UserWarning, match="repacked on every call"):
        for _ in range(20):
            layer.weight.neg_()
            last = quantised(x)
    assert torch.equal(last, first) and len(repacks) == 21


def test_the_function_is_traced_as_before_and_its_sizes_stay_dynamic(repacks):
    layer = new_layer()

    def function(x):
        y = layer(x)
        with torch.autocast("cpu", enabled=False):
            return y.float().sin()

    run = compiled(function, dynamic=None)
    with torch.autocast("cpu", torch.bfloat16):
        run(normal(3, 64))
        with pytest.warns(UserWarning, match="compiled again"):
            for _ in range(20):
                layer.weight.neg_()
                run(normal(4, 64))
        with torch.compiler.set_stance("fail_on_recompile"):
            x = normal(5, 64)
            torch.testing.assert_close(run(x), function(x), atol=0.02, rtol=0)
    assert applied("linear") == [PACKED, IN_PLACE] and not rocmfx.report().graph_breaks


@contextlib.contextmanager
def another_thread_on_an_old_torch():
    done = threading.Event()
    with mock.patch.object(expiry, "_TRACES_BY_THREAD", False), ThreadPoolExecutor() as pool:
        pool.submit(done.wait)
        try:
            yield
        finally:
            done.set()


FORBIDDING = {
    "a stance": lambda: torch.compiler.set_stance("fail_on_recompile"),
    "an error": lambda: torch._dynamo.config.patch(error_on_recompile=True),
    "the limit": lambda: torch._dynamo.config.patch(recompile_limit=1),
    "ranks": lambda: torch._dynamo.config.patch(enable_compiler_collectives=True),
    "threads": another_thread_on_an_old_torch,
    "a second caller": contextlib.nullcontext,
    "fullgraph": contextlib.nullcontext,
}


@pytest.mark.parametrize("what", FORBIDDING)
def test_nothing_is_compiled_where_that_could_fail(what, repacks):
    layer, x = new_layer(), normal(3, 64)
    run = compiled(layer, fullgraph=what == "fullgraph")
    run(x)
    if what == "a second caller":
        with ThreadPoolExecutor() as pool:
            pool.submit(torch.no_grad()(run), x).result()
    with FORBIDDING[what](), pytest.warns(match="on every call"):
        for _ in range(20):
            layer.weight.neg_()
            check(layer, x, run=run)
    assert applied("linear") == [PACKED]


def test_a_graph_that_has_expired_still_serves_if_compiling_is_then_forbidden(repacks):
    layer, x = new_layer(), normal(3, 64)
    run = compiled(layer)
    with pytest.warns(UserWarning, match="compiled again"):
        for _ in range(17):
            layer.weight.neg_()
            run(x)
    with torch.compiler.set_stance("fail_on_recompile"):
        check(layer, x, run=run)
    assert not applied("linear")
    check(layer, x, run=run)
    assert applied("linear") == [IN_PLACE]


def test_a_graph_that_trains_stays_for_its_checkpoints(repacks):
    q, k = (new_layer().requires_grad_(False) for _ in "qk")
    run, x = compiled(lambda x: q(x) * k(x), providers="aten"), normal(100, 64).requires_grad_()
    with torch.enable_grad(), pytest.warns(match="on every call"):
        for _ in range(20):
            q.weight.neg_()
            checkpoint(run, x, use_reentrant=False).sum().backward()
    assert set(applied("merge_linears")) == {"aten.merged_linear"}


def test_a_pack_in_a_users_cuda_graph_goes_on_following_its_weight(repacks, monkeypatch):
    weights = [nn.Parameter(torch.randn(4, 4))]
    recipe = packs.Recipe("doubled", lambda weight: (2 * weight,), nbytes=64)
    look_up = packs.Lookup([(recipe, [0])], weights, retire=lambda: pytest.fail("it was retired"))
    look_up(weights)
    with monkeypatch.context() as patch:
        patch.setattr(watching, "is_capturing", lambda device: True)
        (captured,) = look_up(weights)
    with pytest.warns(UserWarning, match="on every call"):
        for _ in range(20):
            weights[0].data.add_(1)
            look_up(weights)
    assert torch.equal(captured, 2 * weights[0])


def test_a_benchmarks_contender_repacks_once_a_turn_even_beside_other_threads(repacks, monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    layer, x = new_layer(), normal(3, 64)
    run = compiled(layer)
    with bench.comparison.sharing_weights():
        for _ in range(20):
            layer.weight.data_ptr()
            run(x), run(x)
    assert len(repacks) == 20 and applied("linear") == [PACKED]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_prompt_under_inductor_and_steps_under_rocmfx(mode, repacks):
    layer = new_layer("cuda")
    prompt = torch.compile(lambda x: layer(x), mode="reduce-overhead")
    step = compiled(layer, with_inductor=True, mode=mode, providers="triton")
    with pytest.warns(UserWarning, match="compiled again"):
        for _ in range(30):
            prompt(normal(100, 64, device="cuda"))
            x = normal(3, 64, device="cuda")
            assert_as_accurate(step(x), layer(x), copy.deepcopy(layer).double()(x.double()))
    assert applied("linear") == [IN_PLACE] and len(repacks) <= 18
