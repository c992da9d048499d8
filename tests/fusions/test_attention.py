"""Norms, RoPE and the cache's writes around a decoding step's attention: spellings, near misses."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from rocmfx.checks import timing
from rocmfx.kernels.decoding import launching
from tests.stored import conftest as stored
from tests.support import applied, assert_as_accurate, compiled, in_float64, normal, refused

BATCH, HEADS, KV_HEADS, ROWS, SIZE = 3, 4, 2, 20, 16
FUSED = "triton.decoding"

starts = stored.starts


def halves(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def neighbours(x, cos, sin):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return x * cos + torch.stack([-odd, even], -1).flatten(-2) * sin


def one_table(x, cos, sin):
    pairs, table = x.float().reshape(*x.shape[:-1], -1, 2), cos.view(-1, 1, 1, SIZE // 2, 2)
    a, b, cos, sin = pairs[..., 0], pairs[..., 1], table[..., 0], table[..., 1]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(3).type_as(x)


def partial(x, cos, sin):
    turned, rest = x.split([6, SIZE - 6], -1)
    return torch.cat([halves(turned, cos[0, 0, 0, :6], sin[0, 0, 0, :6]), rest], -1)


def nothing_left_over(x, cos, sin):
    return torch.cat([halves(x[..., :SIZE], cos, sin), x[..., SIZE:]], -1)


def backwards(x, cos, sin):
    return x * cos + torch.cat([x[..., 8:], -x[..., :8]], -1) * sin


def rms(x, weight):
    return F.rms_norm(x, (SIZE,), weight, 1e-6)


def copy_row(cache, position, new):
    return cache.index_copy_(2, position, new)


def put_row(cache, position, new):
    cache[:, :, position] = new
    return cache


def slide(cache, position, new, by=-1):
    rolled = cache.roll(by, -2)
    rolled[:, :, torch.tensor([-1])] = new
    return cache.copy_(rolled)


def step(norm=rms, rope=halves, write=copy_row, also=lambda seen: ()):
    """`also` gives more results, from what is known just before attention."""

    def run(x, weight, cos, sin, k_cache, v_cache, position, mask):
        q, k, v = x.split([HEADS, KV_HEADS, KV_HEADS], 1)
        q, normed = rope(norm(q, weight), cos, sin), norm(k, weight)
        k = rope(normed, cos, sin)
        keys, values = write(k_cache, position, k), write(v_cache, position, v)
        more = also({"normed": normed, "k": k, "keys": keys})
        return F.scaled_dot_product_attention(q, keys, values, mask, enable_gqa=True), *more

    return run


def operands(batch=BATCH, rows=ROWS, position=11):
    angles, caches = 3 * normal(batch, 1, 1, SIZE), normal(2, batch, KV_HEADS, rows, SIZE)
    x, weight = normal(batch, HEADS + 2 * KV_HEADS, 1, SIZE), 1 + normal(SIZE) / 4
    mask = (torch.arange(rows) <= position).view(1, 1, 1, -1)
    caches = [cache.clone() for cache in caches]
    return [x, weight, angles.cos(), angles.sin(), *caches, torch.tensor([position]), mask]


def check(function, given=None, run=None, **options):
    """The results and all the operands, which the function may have written to, are right."""
    given = given or operands()

    def outcome(call, values):
        return [*call(*values), *(x for x in values if x.is_floating_point())]

    truths = outcome(function, [in_float64(x.clone()) for x in given])
    eagers = outcome(function, [x.clone() for x in given])
    results = outcome(run or compiled(function, **options), given)
    for got, eager, truth in zip(results, eagers, truths, strict=True):
        assert_as_accurate(got.contiguous(), eager.contiguous(), truth)


def joined():
    return applied("fusions").count(FUSED)


@pytest.mark.parametrize(
    "parts",
    [
        {"rope": neighbours, "write": put_row},
        {"rope": one_table, "write": slide},
        {"rope": nothing_left_over},
        {"rope": partial, "norm": lambda x, w: F.layer_norm(x, (SIZE,), w, w)},
    ],
    ids=lambda parts: parts["rope"].__name__,
)
def test_every_part_joins(parts):
    check(step(**parts))
    assert (applied("attention"), joined(), refused("fusions")) == ([FUSED], 6, [])


def by_head(x, cos, sin):
    return halves(x, cos.view(-1, 1, 1, SIZE)[:1] * x[:1].detach().sign(), sin)


@pytest.mark.parametrize(
    ("parts", "count", "reason"),
    [
        ({"also": lambda seen: [seen["normed"] + 1]}, 5, "the norm's result is also used by add"),
        ({"also": lambda seen: [seen["k"]]}, 4, "the rotation's result is also returned"),
        ({"also": lambda seen: [seen["keys"].sum(2)]}, 2, "sum uses the cache between its write"),
        ({"norm": lambda x, w: x * x.square().mean(1, True).rsqrt()}, 4, "along another axis"),
        ({"rope": backwards}, 2, "do not rotate halves or neighbours"),
        ({"rope": by_head}, 2, "tables differ between heads"),
        ({"write": lambda *row: slide(*row, by=1)}, 2, "other than by sliding it"),
        (
            {"write": lambda x, at, new: x.index_copy_(3, at, x[..., :1] + new[..., :1])},
            2,
            "indexed along another axis",
        ),
    ],
)
def test_a_near_miss_is_left_alone_and_the_rest_joins(parts, count, reason):
    check(step(**parts))
    assert (applied("attention"), joined()) == ([FUSED], count)
    assert any(reason in each for each in refused("fusions")), refused("fusions")


def test_later_readers_see_the_write_and_earlier_ones_do_not():
    def run(x, weight, cos, sin, k_cache, v_cache, position, mask):
        before, view = k_cache.sum(2), v_cache[:, 0]
        (first,) = step()(x, weight, cos, sin, k_cache, v_cache, position, mask)
        shared = F.scaled_dot_product_attention(first, k_cache, v_cache, mask, enable_gqa=True)
        (second,) = step()(x.flip(0), weight, cos, sin, k_cache, v_cache, position + 1, mask)
        return before, first, shared, second, view.sum(1), k_cache

    check(run)
    assert [x == FUSED for x in applied("attention")] == [True, False, True]


def tokens_first(x, k_cache, v_cache, position):
    q, k, v = x.split([HEADS, KV_HEADS, KV_HEADS], 2)
    keys, values = k_cache.index_copy_(1, position, k), v_cache.index_copy_(1, position, v)
    q, keys, values = (each.transpose(1, 2) for each in (q, keys, values))
    return (F.scaled_dot_product_attention(q, keys, values, enable_gqa=True),)


def halves_of_one(x, caches, position):
    return tokens_first(x, caches[0], caches[1], position)


def with_one_buffer():
    x, caches = normal(3, 1, HEADS + 2 * KV_HEADS, SIZE), normal(2, 3, ROWS, KV_HEADS, SIZE)
    return [x, caches, torch.tensor([3])]


@pytest.mark.parametrize(("dynamic", "count"), [(False, 2), (True, 0)])
def test_a_cache_with_its_tokens_before_its_heads_in_one_buffer(dynamic, count):
    """Inductor would take an offset that varies for zero, and the values would land on the keys."""
    check(halves_of_one, with_one_buffer(), dynamic=dynamic, with_inductor=True)
    assert joined() == count
    assert ["dynamic=False" in reason for reason in refused("fusions")] == [True] * (2 - count)


def through_a_slice(x, k_cache, v_cache, position):
    q, k, v = x.split([HEADS, KV_HEADS, KV_HEADS], 2)
    k_cache[:, :9, :][:, position], v_cache[:, :9, :][:, position] = k, v
    q, keys, values = (each.transpose(1, 2) for each in (q, k_cache, v_cache))
    return (F.scaled_dot_product_attention(q, keys, values, enable_gqa=True),)


@pytest.mark.parametrize(
    ("function", "cut", "reason"),
    [
        (tokens_first, lambda both: (both[1], both.flip(0)[1]), "cut from a larger tensor"),
        (tokens_first, lambda both: (both[0], both[1]), "cut from a larger tensor"),
        (lambda x, both, at: halves_of_one(x, both * 2, at), lambda x: [x], "made in the graph"),
        (through_a_slice, lambda both: [x.clone() for x in both], "read through another"),
    ],
    ids=["at an offset", "one storage", "not an input", "another view"],
)
def test_a_write_that_could_go_astray_is_left_alone(function, cut, reason):
    x, caches, position = with_one_buffer()
    check(function, [x, *cut(caches), position])
    assert joined() == 0 and [reason in each for each in refused("fusions")] == [True, True]


def test_a_query_that_is_a_row_of_the_cache_is_not_raced_with():
    def run(x, k_cache, v_cache, position):
        keys, values = copy_row(k_cache, position, x), copy_row(v_cache, position, x)
        return (F.scaled_dot_product_attention(keys[:, :, 3:4], keys, values),)

    caches = normal(1, 2, ROWS, SIZE), normal(1, 2, ROWS, SIZE)
    check(run, [normal(1, 2, 1, SIZE), *caches, torch.tensor([3])])
    assert FUSED not in applied("attention") and len(refused("fusions")) == 2


def test_one_graph_serves_any_batch_and_length():
    run = compiled(function := step(), dynamic=True)
    for batch, rows in ((3, 300), (5, 21)):
        check(function, operands(batch, rows, rows - 9), run)
    assert (applied("attention"), joined()) == ([FUSED], 6)


def test_a_graph_with_a_second_stream_is_left_alone():
    """Dynamo marks what runs under `torch.cuda.stream` like this. Layers share their counters."""

    def run(*given):
        with torch.fx.traceback.annotate({"stream": 1}):
            aside = step()(*given)
        return *aside, *step()(*given)

    check(run)
    assert ["between streams" in reason for reason in refused("attention")] == [True, True]


def test_nothing_joins_with_the_option_off():
    check(step(), fusions=False)
    assert FUSED not in applied("attention") and not applied("fusions")


@pytest.fixture
def timed():
    """The code of each kernel's graph that was timed."""
    return []


@pytest.fixture
def quick_kernels(stopwatch, timed, monkeypatch):
    """Inductor's code, which a stopwatch is given as a module, measures slower than any kernel."""

    def time_calls(calls):
        calls[0]()
        if isinstance(calls[0].func, torch.nn.Module):
            return timing.Timing(100.0, 0.0, 0.0)
        timed.append(calls[0].func.__self__.code)
        return timing.Timing(9.0, 0.0, 0.0)

    monkeypatch.setattr(timing, "time_calls", time_calls)
    return {"select": "measure", "providers": ["triton"], "mode": "reduce-overhead"}


def test_measuring_leaves_the_users_cache_alone_and_shared_work_out(quick_kernels, timed):
    """A window that slid once more would be wrong in every row."""

    def twice(*given):
        return *step(write=slide)(*given), *step(write=slide)(*given)

    check(twice, operands(1, 130), **quick_kernels)
    assert (applied("attention"), joined()) == ([FUSED] * 2, 12)
    assert any("decoding" in x for x in timed) and not any("zeros(" in x for x in timed)


def test_measuring_finds_one_wrong_row_of_a_cache(quick_kernels, monkeypatch):
    def spoiling(q, k, v, *rest, real=launching.decode_and_write, **named):
        result = real(q, k, v, *rest, **named)
        v[0, 0, -1] *= 1.03125
        return result

    monkeypatch.setattr(launching, "decode_and_write", spoiling)
    check(step(lambda x, weight: x, lambda x, cos, sin: x), operands(1, 100), **quick_kernels)
    assert applied("attention") == ["triton.attention"]
    assert ["failed its check" in reason for reason in refused("fusions")] == [True, True]


def test_a_stored_graph_writes_too(starts):
    assert starts.repeats(lambda: check(step(write=slide), operands(1, 300))) and joined() == 6


def test_a_step_that_fails_is_not_run_a_second_time(monkeypatch):
    """Its caches may have been written to by then, so it cannot fall back to Inductor."""
    run = compiled(step(write=slide), strict=False)
    check(step(write=slide), run=run)
    monkeypatch.setattr(launching, "Specialisation", None)
    with pytest.raises(TypeError, match="not callable"):
        run(*operands())


def test_inductor_writes_in_place_and_layers_share_their_counters():
    def layers(x, weight, cos, sin, k_cache, v_cache, position, mask, other_k, other_v):
        cos, sin = cos.float().cos().to(x.dtype), sin.float().sin().to(x.dtype)
        first = step()(x, weight, cos, sin, k_cache, v_cache, position, mask)
        return *first, *step(write=slide)(x, weight, cos, sin, other_k, other_v, position, mask)

    given = operands(2, 300)
    given += [normal(*given[4].shape) for _ in "kv"]
    run = compiled(layers, with_inductor=True, mode="reduce-overhead")
    _, (code,) = run_and_get_code(check, layers, given, run)
    calls = re.findall(r"rocmfx\.decoding_writing\.default\((.*)", code)
    assert len(calls) == 2 and all(re.search(r"\), arg\d+_1, arg\d+_1, \[", x) for x in calls)
    assert len(re.findall(r"empty_strided_cpu\(\(1024, ?\)", code)) == 1
    assert len(re.findall(r"empty_strided_cpu\(\(", code)) == 3  # the counters, and two tables
    assert "aten.copy_" not in code and "clone" not in code
