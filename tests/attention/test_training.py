"""Attention in graphs that need gradients."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F

from rocmfx import accuracy, targets
from rocmfx.checks.verify import verify_variant
from rocmfx.dry_run import dry_run
from rocmfx.kernels.attention.aiter_kernel import AiterAttention
from rocmfx.kernels.attention.aten_kernel import Sdpa
from rocmfx.kernels.attention.backward.aiter_kernel import AiterAttentionBackward
from rocmfx.kernels.attention.backward.examples import gradients_of
from rocmfx.kernels.attention.examples import additive, hiding, random_problem, visible
from rocmfx.kernels.attention.reference import reference
from rocmfx.problems.attention import Attention
from tests.support import (
    applied,
    check_gradients,
    compiled,
    normal,
    poisoned,
    refused,
    trained,
    with_gradients,
)

sdpa, TRITON, AITER = F.scaled_dot_product_attention, "triton.attention_backward", "aiter.mha_bwd"


def learned(*shape, **kind):
    return normal(*shape, **kind).requires_grad_()


def operands(length=40, kv_heads=2, size=16, **kind):
    made = (normal(2, length, n, size, **kind).transpose(1, 2) for n in (2, kv_heads, kv_heads))
    return [x.requires_grad_() for x in made]


def masked(q, k, v, mask):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return sdpa(q, k, v, mask).transpose(1, 2).flatten(2)


def with_sinks(q, k, v, sinks):
    """As in gpt-oss."""
    column = sinks.reshape(1, -1, 1, 1).expand(q.shape[0], -1, q.shape[2], -1)
    scores = torch.cat([q @ k.mT / 4, column], -1)
    return (scores - scores.max(-1, keepdim=True).values).softmax(-1)[..., :-1] @ v


def shifted(q, k, v, peak=lambda x: x.amax(-1, keepdim=True).detach()):
    scores = q @ k.mT / 4
    return (scores - peak(scores)).softmax(-1) @ v


def test_a_mask_and_repeated_heads():
    mask = visible("cpu", 72, [72, 30])
    check_gradients(masked, *operands(72, kv_heads=1), mask)
    assert trained("attention") == [TRITON]


TAKEN = {
    "sinks": (with_sinks, (2,)),
    "an expanded bias": (lambda q, k, v, b: sdpa(q, k, v, b.expand(2, 2, 40, 40)), (2, 40, 40)),
    "a temperature and a cap": (
        lambda q, k, v, t: (q @ k.mT * t / 9).tanh().softmax(-1) @ v,
        (2, 40, 1),
    ),
    "a detached shift": (lambda q, k, v, _: shifted(q, k, v), (1,)),
    "a shift of detached scores, and detached keys": (
        lambda q, k, v, _: shifted(q, k.detach(), v, lambda x: x.detach().amax(-1, keepdim=True)),
        (1,),
    ),
}


@pytest.mark.parametrize("name", TAKEN)
def test_spellings(name):
    function, shape = TAKEN[name]
    check_gradients(function, *operands(), learned(*shape))
    assert trained("attention") == [TRITON]


def test_each_entry_along_a_stride_of_zero_gets_its_own_gradient():
    shapes = (2, 1, 40, 16), (2, 1, 40, 16), (1, 2, 1, 40)
    k, v, bias = (normal(*shape).expand(2, 2, 40, -1).requires_grad_() for shape in shapes)
    check_gradients(lambda *args: sdpa(*args), operands()[0], k, v, bias)
    assert trained("attention") == [TRITON]


def detached_beside_a_shift(q, k, v):
    scores = (q @ k.mT).detach()
    return (scores - scores.amax(-1, keepdim=True)).softmax(-1) @ v


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda q, k, v: (q @ k.mT).softmax(-1).detach() @ v, "stops a gradient"),
        (detached_beside_a_shift, "stops a gradient"),
        (lambda q, k, v: sdpa(q, k, v, dropout_p=1.0), "dropout is on"),
    ],
)
def test_near_misses(function, reason):
    args = operands()
    got, eager = (with_gradients(run, args)[1] for run in (compiled(function), function))
    torch.testing.assert_close(got, eager)
    assert not applied("attention") and reason in refused("attention")[0]


def test_changing_lengths_share_one_graph():
    run = compiled(masked, dynamic=True)
    for length in (70, 96, 20):
        check_gradients(masked, *operands(length, 1), visible("cpu", length, [length, 9]), run=run)
    assert trained("attention") == [TRITON]


@pytest.mark.parametrize(("kv_heads", "has_mask"), [(32, False), (8, False), (8, True)])
def test_fixed_rules_leave_sdpa_without_a_mask_to_pytorch(kv_heads, has_mask):
    q, k = (learned(2, n, 2048, 128, device="meta") for n in (32, kv_heads))
    mask = torch.empty(2048, 2048, dtype=torch.bool, device="meta") if has_mask else None
    report = dry_run(masked, (q, k, k, mask), {}, targets.named("sm_90"), None, trains=True)
    if has_mask:
        assert trained("attention", report) == ["gluon.attention_backward_hopper"]
    else:
        assert "PyTorch's own flash" in refused("attention", report)[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_sdpa_trains_only_where_its_gradients_are_right(device, dtype):
    mask, target = visible(device, 24, [17, 0]), targets.named("sm_90")
    problem = random_problem(device, 2, (4, 2), (24, 24), 16, dtype, terms=(hiding(mask),))

    def gradients(attend):
        args = [x.requires_grad_() for x in problem.tensors()[:3]]
        return with_gradients(lambda *x: attend(Attention(*x, terms=problem.terms)), args)[1]

    assert Sdpa().why_not_trained(problem, target) is None
    truths = gradients(lambda x: reference(x.map(accuracy.widened)))
    for got, truth in zip(gradients(lambda x: Sdpa().apply(x, (), target, ())), truths):
        assert accuracy.error(got, truth) < 0.01 and not got[1].any()
    low = Attention(*problem.tensors()[:3], terms=(additive(mask, dtype),))
    assert "huge finite value" in Sdpa().why_not_trained(low, target)


@pytest.mark.parametrize(
    ("length", "size", "repeats", "function"),
    [(40, 64, False, "fmha_v3_bwd"), (40, 64, True, "mha_bwd"), (9, 64, False, "mha_bwd")],
)
def test_aiter_goes_both_ways(aiter, length, size, repeats, function):
    with poisoned() if repeats else contextlib.nullcontext():
        attend = functools.partial(sdpa, is_causal=True, enable_gqa=True)
        check_gradients(lambda *args: attend(*args), *operands(length, 1, size))
    assert (applied("attention"), trained("attention")) == (["aiter.flash_attn_func"], [AITER])
    assert aiter.calls[-2:] == ["flash_attn_func", function]


def test_aiter_leaves_masks_to_our_kernels(aiter):
    check_gradients(masked, *operands(), visible("cpu", 40, [40]))
    assert (trained("attention"), aiter.calls) == ([TRITON], [])


@pytest.mark.parametrize("architecture", ["gfx942", "gfx950"])
@pytest.mark.parametrize(("length", "size"), [(9, 128), (40, 64), (200, 128)])
def test_the_probes_build_every_module_that_training_does(
    aiter, monkeypatch, architecture, length, size
):
    monkeypatch.setenv("GPU_ARCHS", architecture)
    kernel, target, cpu = AiterAttentionBackward(), targets.named(architecture), torch.device("cpu")
    site = gradients_of(random_problem(cpu, 1, (2, 1), (length, length), size, causal=True))
    for variant in kernel.variants(site, target, False):
        verify_variant(kernel, variant, target, cpu)
    probed = set(aiter.jit.built)
    AiterAttention().apply_keeping(site.forward, site.wanted, (), target, ())
    kernel.apply(site, (), target, ())
    assert aiter.jit.built == probed


@pytest.mark.gpu
@pytest.mark.parametrize("select", [None, "force"])
def test_changing_lengths_on_a_gpu(select):
    def graphs_of(**settings):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        run = torch.compile(masked, **settings)
        for length in (2048, 3000, 1777):
            made = (normal(2, length, n, 128, device="cuda").transpose(1, 2) for n in (8, 2, 2))
            mask = visible("cuda", length, [length, length // 2], window=300)
            check_gradients(masked, *(x.requires_grad_() for x in made), mask, run=run)
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    ours = graphs_of(backend="rocmfx", options={"strict": True, "select": select})
    declined = refused("attention")  # at this size, that depends on the GPU and its host
    # PyTorch's own attention may compile again for a mask whose length is no multiple of 8.
    assert len(trained("attention") + declined) == ours <= (graphs_of() if declined else 2)
    assert all("Inductor" in reason and not select for reason in declined)
