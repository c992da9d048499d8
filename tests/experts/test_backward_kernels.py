"""The gradients of experts against float64, interpreted on a CPU, and for real on a GPU."""

import math
import random
from dataclasses import replace

import pytest
import torch

from rocmfx import _triton, accuracy, targets
from rocmfx.kernels.activations import REFERENCES
from rocmfx.kernels.experts.backward.examples import of_experts, of_routed
from rocmfx.kernels.experts.backward.triton_kernel import TritonExpertsBackward
from rocmfx.kernels.experts.examples import (
    CLAMPED_SWIGLU,
    SWIGLU,
    random_bank,
    random_experts,
    random_routed,
)
from rocmfx.kernels.experts.triton_kernel import TritonExperts
from rocmfx.kernels.registry import operation_of
from rocmfx.problems import corners
from rocmfx.problems.experts import Bank, Experts, Gating
from rocmfx.problems.gradients import wanting
from tests.experts.test_kernels import TILES, target_of
from tests.support import in_float64, poisoned, solve

SMALL = 16, 32, 32, 4, 2, 32, 32, 16, 4, 2, 2


def check(problem, tile=None, name="gfx942", forward_tile=()):
    """With what the forward kernel keeps. Gives the forward problem, holding the gradients."""
    operation, forward = operation_of(problem), problem.forward
    target = target_of(forward.x.device, name)
    if isinstance(forward, Experts):
        with poisoned():
            _, kept = TritonExperts().apply_keeping(forward, (), (), target, forward_tile)
        problem = replace(problem, kept=kept)
    results = solve(operation.kernels[0], problem, target, tile)
    eagers, truths = operation.reference(problem), operation.reference(problem.map(in_float64))
    for got, x, eager, truth in zip(results, problem.wanted_tensors(), eagers, truths, strict=True):
        assert (got.shape, got.dtype) == (x.shape, x.dtype)
        rounding = torch.finfo(forward.x.dtype).eps / (2 if x.numel() > 64 else 1)  # few are noisy
        allowed = max(2 * accuracy.error(eager, truth), rounding)
        assert accuracy.error(got, truth) <= allowed < 1
    each, wanted = iter(results), iter(problem.wanted)
    return forward.map(lambda _: next(each) if next(wanted) else None)


def only(problem, *tensors):
    return replace(problem, wanted=wanting(problem.forward, lambda x: any(x is y for y in tensors)))


@pytest.mark.parametrize("seed", range(16))
def test_random_blocks(seed, device):
    rng = random.Random(seed)
    forward_tile, experts = TILES[seed % 3], rng.randint(1, 4)
    other = Gating(list(REFERENCES)[seed % 8], interleaved=rng.random() < 0.3)
    gating = other if seed < 11 else rng.choice([SWIGLU, CLAMPED_SWIGLU])
    if seed % 5 == 0:
        gating = gating._replace(before=(-1.1, 1.3), up_bounds=(-0.7, math.inf), up_offset=0.5)
    has_up = gating.interleaved or seed % 4 > 0
    forward = random_experts(
        device,
        5 if forward_tile.rows == 1 else rng.randint(10, 30),
        (rng.randint(1, min(experts, 3)), experts),
        (rng.randint(9, 50), rng.randint(9, 50)),
        gating,
        layout=rng.choice(["nk", "kn"]),
        bias=rng.random() < 0.5,
        has_up=has_up,
        dtype=rng.choice([torch.bfloat16, torch.float16]),
        wraps=rng.random() < 0.5,
        shares_scale_input=rng.random() < 0.3,
        is_result_wide=rng.random() < 0.2,
        gate_half=rng.choice([None, 0, 1]) if has_up and not gating.interleaved else None,
    )
    ids = torch.randint_like(forward.ids, -1, experts + 1).to(
        rng.choice([torch.int32, torch.int64])
    )
    ids[:5, 0] = 0
    mask = torch.rand(ids.shape, device=device) < 0.1 if rng.random() < 0.3 else None
    shares = forward.shares.float() if rng.random() < 0.3 else forward.shares
    problem = of_experts(replace(forward, ids=ids, mask=mask, shares=shares))
    if seed % 2:
        problem = only(problem, *rng.sample(problem.wanted_tensors(), 2))
    check(problem, rng.choice([SMALL, ()]), rng.choice(["gfx942", "sm_90"]), forward_tile)


@pytest.mark.parametrize("seed", range(8))
def test_random_lone_products(seed, device):
    rng = random.Random(seed)
    sizes, k = (rng.randint(2, 5), rng.randint(1, 70), rng.randint(2, 70)), [None, 2][seed % 2]
    forward = random_routed(device, rng.randint(20, 50), sizes, k, ["nk", "kn"][seed // 2 % 2])
    if k:
        forward.ids[0, 0], forward.ids[-1, -1] = -1, sizes[0]
    problem = of_routed(forward)
    if seed >= 4:
        problem = only(problem, rng.choice(problem.wanted_tensors()))
    check(problem, rng.choice([SMALL, ()]))


@pytest.mark.parametrize("layout", ["nk", "kn"])
def test_a_weights_gradient_has_its_strides(layout, device):
    forward = random_experts(device, 9, (2, 3), (40, 24), layout=layout, gate_half=0)
    found = check(of_experts(forward))
    assert [x.weight.stride() for x in found.banks] == [x.weight.stride() for x in forward.banks]


def test_a_clamp_after_the_activation(device):
    gating = Gating("gelu", after=(-0.1, 0.9))
    check(of_experts(random_experts(device, 30, (2, 3), (32, 64), gating, bias=True)))


def test_no_rounding_takes_a_value_across_a_bound(device):
    forward = random_experts(device, 4, (1, 1), (16, 16), CLAMPED_SWIGLU, bias=True)
    forward.x.fill_(1), forward.gate.weight.fill_(2**-12), forward.gate.bias.fill_(7)
    problem, target = of_experts(forward), target_of(device)
    _, kept = TritonExperts().apply_keeping(forward, (), (), target, ())
    problem = replace(only(problem, forward.gate.bias), kept=kept)
    assert not solve(TritonExpertsBackward(), problem, target)[0].any()


def test_workgroups_that_make_several_tiles(device):
    target = replace(target_of(device), compute_units=1)
    problem = of_routed(random_routed(device, 40, (3, 300, 90)))  # more than one band of tiles
    kernel, problem = operation_of(problem).kernels[0], only(problem, problem.forward.bank.weight)
    (truth,) = operation_of(problem).reference(problem.map(in_float64))
    assert accuracy.error(*solve(kernel, problem, target, SMALL), truth) < 2**-8


@pytest.mark.parametrize("scales_input", [False, True])
def test_nan_in_empty_experts_and_in_absent_slots_reaches_nothing(scales_input, device):
    forward = random_experts(
        device, 9, (2, 3), (40, 24), bias=True, shares_scale_input=scales_input
    )
    forward.ids.fill_(1)
    forward.ids[2] = torch.tensor([3, 2**32])  # the second would be expert 0 in 32 bits
    problem = of_experts(forward)
    forward.x[2] = forward.shares[2] = problem.upstream[0][2] = math.nan
    for tensor in (x for bank in forward.banks for x in bank.tensors()):
        tensor[::2] = math.nan
    found = check(problem)
    assert not (found.x[2].any() or found.shares[2].any())
    assert not any(x[::2].any() for bank in found.banks for x in bank.tensors())


def test_rows_past_the_last_offset_get_zeros_and_give_nothing(device):
    forward = random_routed(device, 24, (4, 32, 64))
    problem = of_routed(replace(forward, ends=forward.ends.new_tensor([0, 5, 5, 19])))
    forward.x[19:] = forward.bank.weight[::2] = problem.upstream[0][19:] = math.nan
    found = check(problem)
    assert not (found.x[19:].any() or found.bank.weight[::2].any())


def test_an_infinite_gradient_reaches_the_weights_as_a_gradient_scaler_needs(device):
    problem = of_experts(random_experts(device, 9, (2, 3), (32, 16), dtype=torch.float16))
    problem.upstream[0][4, 7] = math.inf
    gradients = solve(TritonExpertsBackward(), problem, target_of(device))
    assert not any(x.isfinite().all() for x in gradients)


@pytest.mark.parametrize("tokens", [0, 3])
def test_no_tokens_or_none_with_an_expert(tokens, device):
    whole = random_experts(device, tokens, (2, 3), (32, 16), bias=True)
    lone = [random_routed(device, tokens, (3, 16, 32), k) for k in (None, 2)]
    whole.ids.fill_(3), lone[0].ends.zero_(), lone[1].ids.fill_(3)
    for problem in of_experts(whole), *map(of_routed, lone):
        assert not any(x.any() for x in check(problem).tensors())


def test_operands_with_strides_and_an_upstream_gradient_of_ones(device):
    whole = random_experts(device, 20, (2, 3), (32, 24), bias=True)
    x, ids, shares = (t.T.contiguous().T for t in (whole.x, whole.ids, whole.shares))
    lone = replace(random_routed(device, 20, (3, 24, 32)), x=x)
    for problem in of_experts(replace(whole, x=x, ids=ids, shares=shares)), of_routed(lone):
        check(replace(problem, upstream=(x.new_ones(()).expand_as(problem.upstream[0]),)))


@pytest.mark.parametrize("k", [None, 1])
def test_weights_and_rows_past_two_to_the_31_elements(k, device):
    forward = random_routed(device, 3, (3, 32, 64), k)
    huge = torch.empty(2**31 + 4096, dtype=torch.bfloat16, device=device)  # 13 KB are touched
    weight = huge.as_strided((3, 32, 64), (2**30, 64, 1)).copy_(forward.bank.weight)
    x = huge.as_strided((3, 64), (2**30, 1), 2048).copy_(forward.x)
    routes = {"ids": forward.ids * 0 + 2} if k else {"ends": forward.ends.new_tensor([0, 0, 3])}
    check(of_routed(replace(forward, x=x, bank=Bank(weight), **routes)))


def test_offsets_that_are_out_of_order_stay_inside_the_tensors():
    forward = replace(random_routed("cpu", 20, (4, 16, 32)), ends=torch.tensor([12, -5, 900, 3]))
    problem = of_routed(forward)  # the interpreter checks each address
    assert solve(operation_of(problem).kernels[0], problem, "gfx942")[1].isfinite().all()


@pytest.mark.parametrize("layout", ["mxfp4", "nk_8bit", "kn_8bit"])
def test_frozen_codes(layout, device):
    coding = torch.int8, (48, 32)  # up starts inside the gate's last block
    forward = random_experts(device, 12, (2, 3), (64, 32), layout=layout, bias=True, coding=coding)
    check(of_experts(forward))
    check(of_routed(random_routed(device, 12, (3, 40, 64), 2, layout, coding=coding)))


def test_frozen_banks_take_no_launch(monkeypatch):
    problem, names = of_experts(random_experts("cpu", 9, (2, 3), (32, 16), CLAMPED_SWIGLU)), []
    monkeypatch.setattr(_triton, "launch", lambda kernel, *_, **__: names.append(kernel.__name__))
    solve(TritonExpertsBackward(), only(problem, problem.forward.x), "gfx942")
    steps = "sort_slots", "routed_product", "gating_gradients", "routed_product", "add_slots"
    assert names == [f"rocmfx_{step}" for step in steps]


def test_the_scales_of_codes_get_no_gradients():
    forward, target = random_experts("meta", 4, (2, 4), (32, 32)), targets.named("gfx942")
    coded = of_experts(replace(forward, down=random_bank("meta", (4, 32, 32), "nk_8bit")))
    refusal = TritonExpertsBackward().refusal
    assert "8-bit weights or their scales" in refusal(
        only(coded, coded.forward.down.scales), target
    )
    assert refusal(coded, target) is None


def test_wide_experts_with_many_rows_are_left_to_pytorchs_grouped_gemm_on_sm_90():
    def advice(tokens=4096, widths=(4096, 14336), name="sm_90", is_grouped=True):
        problem = of_experts(random_experts("meta", tokens, (2, 8), widths, is_grouped=is_grouped))
        return TritonExpertsBackward().why_not_by_default(problem, targets.named(name))

    assert "1024 rows for each expert" in advice()
    assert not (advice(512) or advice(widths=(2880, 2880)))
    assert not (advice(name="gfx942") or advice(is_grouped=False))


@pytest.mark.parametrize("last", [False, True])
def test_a_corner_has_the_same_gradients(last):
    whole = of_experts(random_experts("cpu", 12, (2, 16), (32, 16), bias=True, gate_half=1))
    assert whole.corner(4, last) is whole
    frozen = only(whole, whole.forward.x, whole.forward.shares)
    for problem in frozen, of_routed(random_routed("cpu", 12, (4, 24, 32), k=2)):
        problem, reference = problem.map(in_float64), operation_of(problem).reference
        for got, expected in zip(
            reference(problem.corner(4, last)), reference(problem), strict=True
        ):
            assert 3 * got.numel() < expected.numel()
            torch.testing.assert_close(got, corners.cut(expected, got.shape, last))


@pytest.mark.gpu
def test_a_weights_gradient_past_two_to_the_31_elements():
    device, (experts, width) = torch.device("cuda"), (33, 8192)
    weight = torch.empty(1, 1, width, dtype=torch.bfloat16, device=device)
    forward = random_routed(device, 40, (experts, 8, width))
    forward = replace(forward, bank=Bank(weight.expand(experts, width, -1).contiguous()))
    forward.ends.zero_()[-1] = 40
    problem = only(of_routed(forward), forward.bank.weight)
    (got,) = solve(operation_of(problem).kernels[0], problem, target_of(device))
    assert accuracy.error(got[-1], problem.upstream[0].T.float() @ forward.x.float()) < 2**-8
    assert not got[:-1].any()


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_routing_and_gives_the_same_bits():
    forward = random_experts(torch.device("cuda"), 300, (2, 8), (256, 128), bias=True, gate_half=0)
    problem, target, graph = (
        of_experts(forward),
        target_of(forward.x.device),
        torch.cuda.CUDAGraph(),
    )

    def step():
        _, kept = TritonExperts().apply_keeping(forward, problem.wanted, (), target, ())
        return TritonExpertsBackward().apply(replace(problem, kept=kept), (), target, ())

    step()
    with torch.cuda.graph(graph):
        replayed = step()
    forward.ids.fill_(3)
    graph.replay()
    for _ in range(6):  # the later calls repeat recorded launches
        assert all(map(torch.equal, replayed, step()))
