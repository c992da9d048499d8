import copy
import pickle

import pytest
import torch
from torch import nn

import rocmfx
from rocmfx.kernels import aiter_base
from rocmfx.kernels.linear import aiter_assembly
from tests.support import applied, assert_as_accurate, check, compiled, normal


def explained(n, k, target, dtype=torch.bfloat16, rows=512, **options):
    layer, x = (
        nn.Linear(k, n, dtype=dtype, device="meta"),
        torch.empty(rows, k, dtype=dtype, device="meta"),
    )
    (decision,) = rocmfx.explain(layer, x, target=target, options=options).decisions
    return decision


@pytest.mark.parametrize(
    ("target", "kernel"),
    [
        ("gfx942", "aiter.hipb_mm"),
        ("gfx950", "aiter.gemm_a16w16_asm"),
        ("gfx90a", None),
        ("gfx1250", None),
        ("sm_90", None),
    ],
)
def test_each_target_gets_its_own_gemm_by_default(target, kernel):
    assert explained(4096, 4096, target).kernel == kernel


@pytest.mark.parametrize(
    ("n", "k", "target", "dtype", "reason"),
    [
        (4096, 4112, "gfx942", torch.bfloat16, "K=4112 is not a multiple of 32"),
        (1024, 992, "gfx942", torch.bfloat16, "N*K=1015808 (N=1024, K=992) is under 1048576"),
        (4096, 4096, "gfx950", torch.float16, "its kernels are bf16, and the dtype is fp16"),
        (4096, 4128, "gfx950", torch.bfloat16, "K=4128 is not a multiple of 64"),
        (2**17, 2**14, "gfx950", torch.bfloat16, "K=16384, its 32-bit offsets would pass 4 GiB"),
    ],
)
def test_refusals_name_their_numbers(n, k, target, dtype, reason):
    decision = explained(n, k, target, dtype)
    assert not decision.applied and reason in decision.reason


def test_without_aiter_our_kernel_serves_few_rows():
    assert (
        explained(4096, 4096, "gfx942", rows=4, providers="gluon, triton").kernel == "triton.linear"
    )


@pytest.mark.parametrize(("target", "name"), [("gfx942", "hipb_mm"), ("gfx950", "gemm_a16w16_asm")])
def test_aiter_is_given_only_what_its_contract_allows(aiter, target, name):
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64, bias=False)).bfloat16()
    inputs = (
        normal(3, 5, 64),
        normal(64, 7).t(),
        normal(1, 64).expand(4, 64),
        normal(64, 1).t(),
        normal(256, 64),
    )
    for x in (*inputs, normal(0, 64)):
        check(model, x, emulate=target)
    assert set(applied("linear")) == {f"aiter.{name}"}
    assert aiter.calls.count(name) == 2 * len(inputs)


def test_alpha_goes_to_our_kernel_instead(aiter):
    layer = nn.Linear(64, 64, dtype=torch.bfloat16)
    check(lambda x: torch.addmm(layer.bias.to(x), x, layer.weight.to(x), alpha=2), normal(3, 64))
    assert "aiter.hipb_mm: it cannot apply alpha=2" in rocmfx.report().decisions[0].reason


def test_measuring_tries_hipblaslts_solutions(aiter, stopwatch):
    stopwatch.times = lambda: 1.0 if getattr(aiter, "last_solution", None) == 702 else 9.0
    check(
        nn.Linear(1024, 1024, dtype=torch.bfloat16),
        normal(3, 1024),
        select="measure",
        providers="aiter",
    )
    assert rocmfx.report().decisions[0].tile == "Solution(solution_index=702)"
    assert aiter.last_solution == 702


def test_hipblaslts_solutions_are_listed_once_for_each_shape(aiter, stopwatch):
    widths = (1024, 1024), (1024, 1024), (1024, 2048)
    model = nn.Sequential(*(nn.Linear(*sizes, dtype=torch.bfloat16) for sizes in widths))
    check(model, normal(3, 1024), select="measure", providers="aiter")
    assert ["aiter.hipb_mm" in x.times_us for x in rocmfx.report().decisions] == [True] * 3
    assert aiter.calls.count("hipb_findallsols") == 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_assembly_tile_follows_the_rows_and_never_splits_k(aiter, dynamic):
    layer = nn.Linear(64, 8192, dtype=torch.bfloat16)
    run = compiled(layer, emulate="gfx950", dynamic=dynamic)
    for rows in (3, 300, 2048):
        check(layer, normal(rows, 64), run=run)
    assert aiter.ops.gemm.tiles_used == [32, 160, 256]


def test_every_assembly_tile_is_probed_before_dynamic_rows_can_reach_it(aiter_with, forked_probes):
    aiter_with("del ops.gemm.UNSPLIT_KERNELS['_ZN5aiter36bf16gemm_bf16_tn_256x256_bpreshuffleE']")
    layer, x = nn.Linear(64, 256, dtype=torch.bfloat16), normal(3, 64)
    for dynamic in (True, False):
        torch.compiler.reset()
        check(layer, x, emulate="gfx950", dynamic=dynamic)
    assert applied("linear")[1:] == ["aiter.gemm_a16w16_asm"] != applied("linear")[:1]
    assert "for the tile of 256 outputs: its probe failed" in rocmfx.report().decisions[0].reason


def test_by_default_few_rows_go_to_our_kernel_which_may_split_k():
    decision = explained(4096, 4096, "gfx950", rows=4)
    assert decision.kernel == "triton.linear" and "would use 64 of 256 CUs" in decision.reason


@pytest.mark.parametrize(("n", "k", "rows"), [(128256, 4096, 17000), (4096, 16384, 2**17)])
def test_rows_are_split_where_the_result_or_the_input_nears_4_gib(aiter, n, k, rows):
    x, weight = (torch.empty(size, k, dtype=torch.bfloat16, device="meta") for size in (rows, n))
    aiter_assembly.gemm.__wrapped__(x, weight, bias=None, tile=[], compute_units=256)
    assert aiter.calls == ["gemm_a16w16_asm"] * 2


@pytest.mark.parametrize("way", ["static", "dynamic", "apply_swizzle"])
def test_rows_that_were_split_give_the_whole_product(aiter, monkeypatch, way):
    monkeypatch.setattr(aiter_base, "ADDRESSABLE_BYTES", 2**21 + 1)  # 768 rows, and a spare tile
    monkeypatch.setattr(aiter.ops.gemm, "OFFSET_LIMIT", 2**21 + 1)
    monkeypatch.setenv("ROCMFX_EMULATE", "gfx950")
    layer = nn.Linear(1024, 1024, dtype=torch.bfloat16)
    if way == "apply_swizzle":
        run = rocmfx.apply_swizzle(copy.deepcopy(layer))
    else:
        run = compiled(layer, emulate="gfx950", dynamic=way == "dynamic")
    for rows in (5, 1600):
        check(layer, normal(rows, 1024), run=run)
    assert aiter.calls == ["gemm_a16w16_asm"] * (1 + 3)


def large_and_small():
    return nn.Sequential(nn.Linear(1024, 1024), nn.Linear(1024, 32)).bfloat16()


def test_apply_swizzle_without_aiter_says_how_to_install_it():
    with pytest.raises(ImportError, match="install it from source"):
        rocmfx.apply_swizzle(large_and_small())


def test_apply_swizzle_takes_large_layers_and_keeps_the_state_dict(aiter):
    model, x = large_and_small(), normal(2, 3, 1024)
    plain = copy.deepcopy(model)
    assert rocmfx.apply_swizzle(model) is model
    before = repr(model), dict(vars(model[0]))
    assert (repr(rocmfx.apply_swizzle(model)), vars(model[0])) == before
    assert_as_accurate(model(x), plain(x), copy.deepcopy(plain).double()(x.double()))
    assert aiter.calls.count("hipb_mm") == 1
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "duplicate", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
def test_a_swizzled_model_follows_new_weights(aiter, duplicate):
    model, other, x = rocmfx.apply_swizzle(large_and_small()), large_and_small(), normal(3, 1024)
    model(x)
    model = duplicate(model)
    model.load_state_dict(other.state_dict())
    assert_as_accurate(model(x), other(x), other.double()(x.double()))
    assert aiter.calls.count("hipb_mm") == 2


def test_a_swizzled_layers_replica_and_tangent_are_its_own(aiter):
    layer, x = rocmfx.apply_swizzle(large_and_small())[0], normal(3, 1024)
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = layer.weight * 0, layer.bias
    assert torch.equal(replica(x), layer.bias.expand(3, -1))
    assert torch.equal(torch.func.jvp(layer, (x,), (x,))[1], x @ layer.weight.T)


def test_a_swizzled_model_still_trains_and_changes_dtype(aiter):
    model = rocmfx.apply_swizzle(large_and_small())
    with torch.enable_grad():
        model(normal(3, 1024)).sum().backward()
    assert model[0].weight.grad.any()
    assert model.float()(torch.randn(3, 1024)).dtype == torch.float32
    assert aiter.calls == []
