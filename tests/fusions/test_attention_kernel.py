"""The kernel of a decoding step's attention, against float64."""

import itertools
import math
import random
import re
import types
from dataclasses import replace

import pytest
import torch

from rocmfx import _triton, accuracy, targets
from rocmfx.kernels.attention.examples import additive, hiding, with_sinks
from rocmfx.kernels.decoding import OPERATION, TritonDecoding, launching
from rocmfx.kernels.decoding.examples import normed, random_problem, rotated, visible
from rocmfx.kernels.decoding.tiles import Tile
from rocmfx.kernels.gate_rules import META
from rocmfx.problems.attention import MaskOp, Term
from tests.support import in_float64, normal, skip_if_triton_is_too_old, solve

KERNEL, CPU = TritonDecoding(), torch.device("cpu")


def run(problem, splits, target="gfx942"):
    rows = 16 if problem.attention.group <= 16 else 32
    return solve(KERNEL, problem.disposable(), target, Tile(rows, 16, 4, 1, splits))


def assert_right(results, problem):
    plain, truths = (OPERATION.reference(x) for x in (problem, problem.map(in_float64)))
    expected = accuracy.expectations(plain, truths, OPERATION.comparisons)
    assert [x.miss(got) for x, got in zip(expected, results, strict=True)] == [None] * len(results)


def with_attention(problem, **fields):
    return replace(problem, attention=replace(problem.attention, **fields))


def drawn(rng, device=CPU, most_keys=70):
    batch, kv_heads, group = rng.randint(1, 2), rng.randint(1, 2), rng.choice([1, 3, 4, 20])
    n_keys, size = rng.randint(1, most_keys), rng.choice([8, 16, 24, 64])
    position = rng.choice([None, rng.randrange(-n_keys, n_keys)])
    dtype, heads = rng.choice([torch.bfloat16, torch.float16]), (kv_heads * group, kv_heads)
    problem = random_problem(device, batch, heads, n_keys, size, position, dtype)
    if rng.random() < 0.8:
        width = 2 * rng.randint(1, size // 2)
        problem = rotated(problem, rng.choice([size, width]), *rng.choices([False, True], k=2))
    if rng.random() < 0.6:
        centred, is_last = rng.choices([False, True], k=2)
        problem = normed(problem, centred, rng.choice([0.0, 1.0]), is_last)
    last = rng.randrange(n_keys)
    mask = visible(device, n_keys, [rng.randint(0, last) for _ in range(batch)], last)
    bias = Term(MaskOp.ADD, normal(1, heads[0], 1, n_keys, dtype=dtype, device=device), -0.5)
    choices = hiding(mask), additive(mask, dtype), Term(MaskOp.DROP, ~mask, -1e4), bias
    fields = {"terms": tuple(rng.sample(choices, rng.randrange(3)))}
    fields |= {"softcap": rng.choice([None, 3.0]), "scale": rng.choice([None, -0.2])}
    if rng.random() < 0.2:
        fields["factor"] = normal(batch, heads[0], 1, 1, dtype=dtype, device=device)
    problem = with_attention(problem, **fields)
    if rng.random() < 0.3:
        problem = replace(problem, attention=with_sinks(problem.attention))
    return replace(problem, token=None) if rng.random() < 0.15 else problem


@pytest.mark.parametrize("seed", range(24))
def test_random_problems(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    problem, target = drawn(rng), rng.choice(["gfx942", "gfx1100", "sm_90"])
    assert_right(run(problem, rng.choice([1, 2, 5]), target), problem)


@pytest.mark.parametrize("position", [None, 40])
def test_the_order_of_workgroups_changes_no_bit(position, monkeypatch):
    """Ten shares also take the merge, and a window's waiting rows, through several steps."""
    from rocmfx._triton.interpreter import program

    def shuffled(*axes):
        return random.Random(0).sample(order := [*itertools.product(*axes)], len(order))

    problem = rotated(random_problem(CPU, 1, (8, 1), 160, 128, position))
    in_order = run(problem, 10)
    monkeypatch.setattr(program, "itertools", types.SimpleNamespace(product=shuffled))
    assert all(map(torch.equal, run(problem, 10), in_order))
    assert_right(in_order, problem)


def test_one_launch_leaves_its_counters_at_zero(monkeypatch):
    calls = []

    def noting(*args, launch=_triton.launch, **named):
        calls.append(named["scratch"][0])
        launch(*args, **named)

    monkeypatch.setattr(_triton, "launch", noting)
    mask = visible(CPU, 100, [0, 60], 90)
    run(normed(rotated(random_problem(CPU, 2, (2, 1), 100, 16, 90, terms=(hiding(mask),)))), 3)
    assert len(calls) == 1 and not calls[0].any()


def test_on_cdna_every_wave_waits_for_its_sums_before_one_counts():
    target, problem = targets.named("gfx942"), random_problem(META, 1, (1, 1), 64, 16, 0)
    skip_if_triton_is_too_old(KERNEL.why_illegal(problem, target))
    with _triton.cross_compiling(target) as compiled:
        KERNEL.apply(problem, (), target, Tile(16, 16, 4, 1, 2))
    marks = r"(?:buffer|global)_store|vmcnt\(0\)|s_barrier|wbl2|atomic_add|buffer_inv"
    order = " ".join(re.findall(marks, compiled[0].asm["amdgcn"]))
    order = re.sub("( s_barrier)+", " s_barrier", order)  # Triton 3.9 adds one of its own
    assert (
        "_store vmcnt(0) s_barrier wbl2 vmcnt(0) atomic_add vmcnt(0) buffer_inv s_barrier" in order
    )


@pytest.mark.parametrize("term", [hiding, additive])
def test_hidden_tiles_and_the_old_row_are_not_read(term, monkeypatch):
    monkeypatch.setattr(launching, "_SCANNED", 1)  # so that the search takes three steps
    mask = visible(CPU, 600, [290], 330)
    problem = random_problem(CPU, 1, (2, 1), 600, 16, 330, terms=(term(mask),))
    spoilt = problem.disposable()
    for cache in spoilt.written():
        cache[:, :, :288] = cache[:, :, 336:] = cache[:, :, 330] = math.nan
    assert torch.equal(run(spoilt, 2)[0], run(problem, 2)[0])
    assert_right(run(problem, 2), problem)


@pytest.mark.parametrize("zero_empty_rows", [False, True])
def test_rows_that_are_hidden_throughout(zero_empty_rows):
    nothing = torch.zeros(1, 1, 1, 50, dtype=torch.bool)
    problem = random_problem(CPU, 1, (2, 1), 50, 16, 7, zero_empty_rows=zero_empty_rows)
    for term in (hiding, additive):
        masked = with_attention(problem, terms=(term(nothing),))
        assert_right(run(masked, 2), masked)


@pytest.mark.parametrize("position", [40, -41, 2**32 + 3, -(2**63)])
def test_a_position_outside_the_cache_writes_nothing_and_gives_nan(position):
    problem = random_problem(CPU, 1, (2, 2), 40, 16, position)
    for splits in (1, 2):
        result, *caches = run(problem, splits)
        assert result.isnan().all() and all(map(torch.equal, caches, problem.written()))


def test_any_strides_and_values_of_another_size():
    problem = random_problem(CPU, 2, (4, 2), 40, 16, None)
    k, v = normal(40, 16, 2, 2).permute(2, 3, 0, 1), normal(2, 40, 2, 41)[..., 1:].transpose(1, 2)
    token = replace(problem.token, v=normal(2, 2, 1, 80)[..., ::2])
    problem = rotated(replace(with_attention(problem, k=k, v=v), token=token))
    assert_right(run(problem, 2), problem)


def test_too_large_a_group_is_refused():
    problem = random_problem(CPU, 1, (71, 1), 8, 64, 0)
    assert "71 heads share" in KERNEL.refusal(problem, targets.named("gfx942"))


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(20))
def test_every_tile_on_a_gpu(seed):
    device = torch.device("cuda")
    problem, target = drawn(random.Random(seed), device, 9000), targets.of_device(device)
    for tile in KERNEL.tiles(problem, target):
        assert_right(solve(KERNEL, problem.disposable(), target, tile), problem)


@pytest.mark.gpu
@pytest.mark.parametrize("position", [None, 3000])
def test_many_launches_in_a_row_on_a_gpu_show_no_race(position):
    """They also go through the launch cache. The values of each differ from those before it."""
    device = torch.device("cuda")
    start, target = (
        random_problem(device, 4, (32, 8), 4096, 128, position),
        targets.of_device(device),
    )
    tile, queries = KERNEL.tiles(start, target)[0], normal(200, 4, 32, 1, 128, device=device)

    def all_steps(step, problem):
        for q in queries:
            token = replace(problem.token, k=q[:, :8], v=q[:, 8:16])
            result, k, v = step(replace(with_attention(problem, q=q), token=token))
            problem = with_attention(problem, k=k, v=v)
            yield result
        yield from (k, v)

    first, second = (
        [*all_steps(lambda x: KERNEL.apply(x, (), target, tile), start.disposable())] for _ in "12"
    )
    truths = list(all_steps(OPERATION.reference, start))
    assert tile.splits > 1 and all(map(torch.equal, first, second))
    assert all(map(torch.equal, first[-2:], truths[-2:]))
    assert max(map(accuracy.error, first, truths)) < 0.02
