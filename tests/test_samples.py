"""What measuring runs on: samples that could really occur, and that show up a wrong kernel."""

from dataclasses import dataclass, replace

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import rocmfx
from rocmfx import pipeline
from rocmfx.kernels import registry
from rocmfx.kernels.base import Kernel, Operation
from rocmfx.passes.base import Match, Pass
from rocmfx.problems import Problem
from rocmfx.problems.attention import Attention
from rocmfx.selection import buckets
from tests.injected import Injected
from tests.support import applied, check, compiled, normal, refused

aten = torch.ops.aten


class Misreading(Kernel):
    """The reference, on a problem that `change` has altered."""

    def __init__(self, name, change):
        self.name, self.change = f"triton.{name}", change

    def refusal(self, problem, target):
        return None

    def apply(self, problem, packs, target, tile):
        return registry.operation_of(problem).reference(self.change(problem))


@pytest.fixture
def add_operation(monkeypatch, stopwatch):
    """Adds one as a user would, with no word on its samples. The flawed kernel would win."""

    def add(problem, reference, anchor, inputs, flaw):
        kernels = [Misreading("flawed", flaw), Misreading("sound", lambda p: p)]
        operation = Operation(problem, reference, kernels, lambda device: ())
        monkeypatch.setattr(registry, "OPERATIONS", [*registry.OPERATIONS, operation])
        ours = Pass("ours", [anchor], lambda node, _: [Match(inputs(node), (node,), problem)])
        monkeypatch.setattr(pipeline, "PASSES", [ours])

    return add


@dataclass(frozen=True, eq=False)
class Routed(Problem):
    weights: Tensor
    ids: Tensor
    x: Tensor


def routed(weights, ids, x):
    return torch.bmm(weights[ids], x)


@pytest.fixture
def experts(add_operation):
    def inputs(product):
        weights, (ids,) = product.args[0].args
        return weights, ids, product.args[1]

    def expert_0(problem):
        return replace(problem, ids=torch.zeros_like(problem.ids))

    add_operation(Routed, lambda p: (routed(**vars(p)),), aten.bmm.default, inputs, expert_0)
    return normal(8, 16, 32)


ROUTINGS = {
    "top-k of a product": lambda scores, given: scores.softmax(-1).topk(2).indices[:, 1],
    "sorted": lambda scores, given: scores.argmax(-1).int().sort().values,
    "given as zeros": lambda scores, given: given,
    "looked up by zeros": lambda scores, given: torch.arange(8).flip(0)[given],
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("routing", ROUTINGS)
def test_a_kernel_that_always_uses_expert_0_is_rejected(experts, routing, dynamic):
    def layer(x, router, weights, given):
        return routed(weights, ROUTINGS[routing](x @ router, given), x[..., None])

    run, router = compiled(layer, select="measure", dynamic=dynamic), normal(32, 8)
    run(torch.zeros(12, 32).bfloat16(), router, experts, torch.zeros(12, dtype=torch.long))
    args = normal(12, 32), router, experts, torch.randint(8, (12,))
    assert torch.equal(run(*args), layer(*args)) and applied("ours") == ["triton.sound"]


def test_integers_that_are_not_known_to_be_valid_are_not_made_up(add_operation):
    @dataclass(frozen=True, eq=False)
    class Lengths(Problem):
        lengths: Tensor

    def never(problem):
        raise AssertionError

    add_operation(Lengths, never, aten.cumsum.default, lambda node: node.args[:1], never)
    compiled(lambda n: n.cumsum(0), select="measure")(torch.zeros(5, dtype=torch.long))
    assert "no values that are both valid and varied" in refused("ours")[0]


def test_an_index_that_would_be_out_of_range_is_never_used(experts):
    def layer(x, router, weights):  # in range only because this router is so faint
        return routed(weights, ((x @ router)[:, 0] * 100).long(), x[..., None])

    args = normal(12, 32), normal(32, 8) * 1e-3, experts
    assert torch.equal(compiled(layer, select="measure")(*args), layer(*args))
    assert applied("ours") == ["triton.sound"]


@dataclass(frozen=True, eq=False)
class Widening(Problem):
    codes: Tensor


@pytest.mark.parametrize("is_computed", [False, True])
@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn, torch.float8_e5m2fnuz])
def test_a_kernel_that_drops_the_sign_of_a_byte_is_rejected(add_operation, dtype, is_computed):
    def unsigned(problem):
        return Widening(problem.codes.float().abs().clamp(max=127).to(dtype))

    def inputs(node):
        return node.args[0].args[:1]

    def widen(x):
        return ((x @ x.T).to(dtype) if is_computed else x).float().sin()

    add_operation(Widening, lambda p: (p.codes.float().sin(),), aten.sin.default, inputs, unsigned)
    x = torch.rand(16, 16) * 3
    compiled(widen, select="measure")(x if is_computed else x.to(dtype))
    assert applied("ours") == ["triton.sound"]


def test_operands_of_one_shape_get_different_values(offer, stopwatch):
    swapped = Misreading("swapped", lambda p: replace(p, k=p.v, v=p.k))
    offer(swapped, problem=Attention)
    zeros = [torch.zeros(1, 2, 8, 16, dtype=torch.bfloat16) for _ in "qkv"]
    compiled(lambda *x: F.scaled_dot_product_attention(*x), select="measure")(*zeros)
    assert "failed its check" in refused("attention")[0]


@pytest.fixture
def attended(offer, stopwatch, monkeypatch):
    """The real problems that an attention kernel is given."""
    seen = []

    def note(problem):
        seen.extend([problem] if type(problem.q) is Tensor else [])
        return problem

    offer(Misreading("noting", note), problem=Attention)
    stopwatch.times = lambda: 1000 / stopwatch.count
    monkeypatch.setattr(buckets, "_LENGTHS", (4, 64, 256))
    return seen


def test_k_and_v_are_lengthened_together(attended):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    run = compiled(attend, select="measure", dynamic=None)
    for queries, keys in ((24, 40), (40, 24), (1, 40)):
        check(attend, normal(2, 2, queries, 16), *(normal(2, 2, keys, 16) for _ in "kv"), run=run)
    assert all(x.k.shape == x.v.shape for x in attended) and 256 in {x.n_keys for x in attended}
    assert len(applied("attention")) == 3


def test_a_page_table_stays_inside_a_pool_that_shrinks(attended):
    def attend(q, keys, values, table):
        k, v = (cache[table].flatten(1, 2).transpose(1, 2) for cache in (keys, values))
        return F.scaled_dot_product_attention(q, k, v)

    run = compiled(attend, select="measure", dynamic=None)
    for pages in (20, 30):
        pools, table = (normal(pages, 4, 2, 16) for _ in "kv"), torch.randint(pages, (3, 5))
        check(attend, normal(3, 2, 1, 16), *pools, table, run=run)
    assert all(x.k.shape == x.v.shape and 0 < x.table.max() < len(x.k) for x in attended)
    assert 4 in {len(x.k) for x in attended} and len(applied("attention")) == 2


@pytest.mark.parametrize("how", ["filled through a view", "advanced in place"])
def test_indices_that_are_written_are_checked_as_they_are_used(attended, how):
    def attend(q, pool, tables, slots):
        if how == "filled through a view":
            slots = torch.zeros(len(q), dtype=torch.long)
            slots[:] = torch.arange(len(q))
        else:
            slots += 1
        k = pool[tables[slots]].flatten(1, 2).transpose(1, 2)
        return F.scaled_dot_product_attention(q, k, k)

    run, tables = compiled(attend, select="measure", dynamic=None), torch.zeros(4, 3).long()
    for batch in (2, 3):
        run(normal(batch, 2, 1, 16), normal(8, 4, 2, 16), tables, torch.arange(batch))
    assert len(applied("attention")) == 2 and not any("Error" in x for x in refused("attention"))


def test_a_step_that_counts_on_autocast_gets_a_random_sample(offer, stopwatch):
    offer(Injected("good"))
    layer = nn.Linear(32, 32)
    with torch.autocast("cpu", torch.bfloat16):
        run = compiled(lambda x, w: layer(F.prelu(x, w)), select="measure")
        run(normal(4, 32), torch.rand(1))
    assert applied("linear") == ["triton.good"]


def test_no_made_up_mask_hides_a_whole_row(attended):
    def attend(q, mask):
        return F.scaled_dot_product_attention(q, q, q, mask)

    compiled(attend, select="measure", dynamic=True)(
        normal(30, 1, 9, 16), torch.ones(30, 1, 9, 9) > 0
    )
    assert all(x.terms[0].tensor.any(-1).all() for x in attended)
    assert 4 in {x.n_keys for x in attended}


def test_a_slice_of_a_fixed_buffer_is_not_lengthened_beyond_it(attended):
    buffer, q = normal(2, 2, 100, 16), normal(2, 2, 1, 16)
    run = compiled(
        lambda q, k: F.scaled_dot_product_attention(q, k, k), select="measure", dynamic=None
    )
    for length in (10, 12):
        run(q, buffer[:, :, :length])
    assert 12 < max(x.n_keys for x in attended) <= 100


def test_quantised_results_are_compared_as_codes_and_scales(offer, stopwatch):
    from rocmfx.problems.mxfp4_quant import Mxfp4Quant

    def nudged(by):
        def change(y):
            y = y.clone()
            y[0, 0] += by * (y.shape[1] == 8)  # one scale
            return y

        return Injected(f"by_{by}", change)

    offer(nudged(3), nudged(1), problem=Mxfp4Quant)
    norm = nn.RMSNorm(256, dtype=torch.bfloat16)
    compiled(lambda x: rocmfx.quantize_mxfp4(norm(x))[1], select="measure")(normal(8, 256))
    assert applied("mxfp4_quant") == ["triton.by_1"]
