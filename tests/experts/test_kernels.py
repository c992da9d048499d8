"""Our kernels for experts against float64, interpreted on a CPU, and for real on a GPU."""

import math
import random
from dataclasses import replace

import pytest
import torch

from rocmfx import _triton, targets
from rocmfx.kernels.activations import REFERENCES
from rocmfx.kernels.experts import OPERATION, ROUTED_LINEAR, reference, slots
from rocmfx.kernels.experts.examples import (
    CLAMPED_SWIGLU,
    SWIGLU,
    random_experts,
    random_routed,
)
from rocmfx.kernels.experts.tiles import Tile
from rocmfx.kernels.experts.triton_kernel import TritonExperts, TritonRoutedLinear
from rocmfx.problems import corners
from rocmfx.problems.experts import Bank, Experts, Gating
from tests.support import assert_as_accurate, in_float64, poisoned, solve

ONE_ROW, FEW_ROWS, MANY_ROWS = Tile(1, 32, 64, 4, 1), Tile(16, 32, 32, 4, 2), Tile(64, 64, 32, 4, 2)
TILES = ONE_ROW, FEW_ROWS, MANY_ROWS


def target_of(device, name="gfx942"):
    return targets.of_device(device) if device.type == "cuda" else targets.named(name)


def check(problem, tile=None, name="gfx942"):
    is_whole = isinstance(problem, Experts)
    kernel = TritonExperts() if is_whole else TritonRoutedLinear()
    plainly = reference.experts if is_whole else reference.routed_linear
    (got,) = solve(kernel, problem, target_of(problem.x.device, name), tile)
    assert_as_accurate(got, plainly(problem)[0], plainly(problem.map(in_float64))[0])
    return got


@pytest.mark.parametrize("seed", range(24))
def test_random_blocks(seed, device):
    rng = random.Random(seed)
    tile, layout = TILES[seed % 3], rng.choice(["nk", "kn", "mxfp4"])
    widths = [32 * rng.randint(1, 2) if layout == "mxfp4" else rng.randint(1, 70) for _ in "hi"]
    experts = rng.randint(1, 5)
    other = Gating(rng.choice(list(REFERENCES)), after=(-0.1, 0.9), interleaved=rng.random() < 0.5)
    gating = rng.choice([SWIGLU, CLAMPED_SWIGLU, other])
    problem = random_experts(
        device,
        rng.randint(1, 3 if tile is ONE_ROW else 50),
        (rng.randint(1, min(experts, 3)), experts),
        widths,
        gating,
        layout=layout,
        bias=rng.random() < 0.5,
        has_up=gating.interleaved or rng.random() < 0.7,
        dtype=rng.choice([torch.bfloat16, torch.float16]),
        wraps=rng.random() < 0.5,
        shares_scale_input=rng.random() < 0.3,
    )
    ids = torch.randint_like(problem.ids, -2, experts + 1).to(
        rng.choice([torch.int32, torch.int64])
    )
    ids[0, 0] = 0
    check(replace(problem, ids=ids), tile, rng.choice(["gfx942", "gfx950", "sm_90"]))


@pytest.mark.parametrize("seed", range(9))
def test_random_lone_products(seed, device):
    rng = random.Random(seed)
    tile, layout = TILES[seed % 3], ["nk", "kn", "mxfp4"][seed // 3]
    sizes = rng.randint(2, 5), rng.randint(1, 70), 64 if layout == "mxfp4" else rng.randint(1, 70)
    k = 2 if tile is ONE_ROW else rng.choice([None, 1, 2])
    problem = random_routed(device, rng.randint(2, 4 if tile is ONE_ROW else 70), sizes, k, layout)
    if k:
        problem.ids[0, 0], problem.ids[-1, -1] = -1, sizes[0]
    check(problem, tile)


@pytest.mark.parametrize("tile", TILES)
def test_all_on_one_expert_with_nan_in_the_others(tile, device):
    tokens = 2 if tile is ONE_ROW else 9 * tile.rows // 2 + 3  # more than one band of tiles
    problem = random_experts(device, tokens, (2, 3), (40, 24), bias=True)
    problem.ids.fill_(1)
    for tensor in (x for bank in problem.banks for x in bank.tensors()):
        tensor[::2] = math.nan
    assert check(problem, tile).isfinite().all()


@pytest.mark.parametrize("tile", [ONE_ROW, FEW_ROWS])
def test_nan_stays_with_its_token_and_absent_slots_add_nothing(tile, device):
    problem = random_experts(device, 4, (2, 3), (32, 16), CLAMPED_SWIGLU, bias=True)
    problem.x[1, 3] = problem.shares[2] = math.nan
    problem.ids[2] = torch.tensor([3, 2**32])  # the second would be expert 0 in 32 bits
    got = check(problem, tile)
    assert got[1].isnan().all() and not got[2].any() and got[::3].isfinite().all()


def test_no_tokens(device):
    assert check(random_experts(device, 0, (2, 3), (32, 16))).shape == (0, 32)
    assert check(random_routed(device, 0, (3, 16, 32))).shape == (0, 16)


def test_operands_with_strides_and_codes_off_a_boundary(device):
    problem = random_experts(device, 5, (2, 3), (32, 32), layout="mxfp4")
    codes = problem.down.weight
    shifted = torch.cat([codes.new_zeros(1), codes.flatten()])[1:].view(codes.shape)
    x, ids, shares = (t.T.contiguous().T for t in (problem.x, problem.ids, problem.shares))
    check(replace(problem, x=x, ids=ids, shares=shares, down=Bank(shifted, problem.down.scales)))


@pytest.mark.parametrize("k", [None, 1])
def test_weights_past_two_to_the_31_elements(k, device):
    problem = random_routed(device, 8, (3, 32, 64), k)
    huge = torch.empty(2**31 + 2048, dtype=torch.bfloat16, device=device)  # 12 KB are touched
    weight = huge.as_strided((3, 32, 64), (2**30, 64, 1)).copy_(problem.bank.weight)
    routes = {"ids": problem.ids * 0 + 2} if k else {"ends": problem.ends.new_tensor([2, 3, 8])}
    check(replace(problem, bank=Bank(weight), **routes))


def test_offsets_that_are_out_of_order_stay_inside_the_tensors():
    problem = random_routed("cpu", 20, (4, 16, 32))
    problem = replace(problem, ends=torch.tensor([12, -5, 900, 3]))
    (got,) = solve(TritonRoutedLinear(), problem, "gfx942")  # the interpreter checks each address
    assert got.shape == (20, 16)


@pytest.mark.parametrize("count", [1, 300, 2500])
def test_the_sort_is_stable(count, device):
    ids = torch.randint(-1, 6, (count,), device=device)
    with poisoned():
        order, ends = slots.sort(ids, 5, False, target_of(device))
    experts = ids.masked_fill(ids < 0, 5)
    assert order.tolist() == experts.argsort(stable=True).tolist()
    assert ends.tolist() == experts.bincount(minlength=6).cumsum(0).tolist()


@pytest.mark.parametrize(("tokens", "sorts"), [(1, False), (40, True)])
def test_few_tokens_are_not_sorted(tokens, sorts, monkeypatch):
    names = []
    monkeypatch.setattr(_triton, "launch", lambda kernel, *_, **__: names.append(kernel.__name__))
    solve(TritonExperts(), random_experts("cpu", tokens, (2, 8), (32, 16)), "gfx942", tile=())
    assert ("rocmfx_sort_slots" in names, len(names)) == (sorts, 3 + sorts)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"choice": (2, 5000)}, "5000 experts"),
        ({"choice": (100, 128)}, "over 64"),
        ({"widths": (2**20, 32)}, "inside one expert, the strides"),
        ({"widths": (32, 0)}, "a weight is empty"),
        ({"tokens": 2**24}, "split the batch"),
    ],
)
def test_refusals(change, reason):
    sizes = {"tokens": 4, "choice": (2, 4), "widths": (32, 32)} | change
    problem = random_experts("meta", **sizes, layout="mxfp4" if 0 in sizes["widths"] else "nk")
    assert reason in TritonExperts().refusal(problem, targets.named("gfx942"))


@pytest.mark.parametrize("last", [False, True])
def test_a_corner_has_the_same_results_and_fewer_weights(last):
    whole = random_experts("cpu", 12, (2, 16), (32, 16), bias=True, wraps=True)
    whole.ids[0, 0], whole.ids[-1, 0] = -1, 16
    lone = random_routed("cpu", 12, (16, 24, 32)), random_routed("cpu", 12, (16, 24, 32), k=2)
    for operation, problem in ((OPERATION, whole), *((ROUTED_LINEAR, x) for x in lone)):
        corner = problem.map(in_float64).corner(4, last)
        (got,), (expected,) = map(operation.reference, (corner, problem.map(in_float64)))
        torch.testing.assert_close(got, corners.cut(expected, got.shape, last))
        assert 3 * sum(x.numel() for x in corner.tensors()) < sum(
            x.numel() for x in problem.tensors()
        )


@pytest.mark.gpu
def test_a_cuda_graph_follows_new_routing_and_gives_the_same_bits():
    problem = random_experts(torch.device("cuda"), 100, (2, 8), (256, 128))
    target, graph = target_of(problem.x.device), torch.cuda.CUDAGraph()
    TritonExperts().apply(problem, (), target, ())
    with torch.cuda.graph(graph):
        (got,) = TritonExperts().apply(problem, (), target, ())
    problem.ids.fill_(3)
    graph.replay()
    assert torch.equal(got, check(problem))
