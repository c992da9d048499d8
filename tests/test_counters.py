"""Counters that a graph advances in place share one launch."""

import random

import pytest
import torch
import torch.nn.functional as F

from rocmfx.backend import Backend
from tests.support import compiled, normal

aten = torch.ops.aten


def merged_by(program, make, calls=2, with_inductor=False, **options):
    """The sizes of the merged steps, once results and counters have matched eager's."""
    graphs, q = [], normal(1, 2, 16, 32)

    def model(q, counters):  # with a site, as a graph without one goes to Inductor as it is
        return F.scaled_dot_product_attention(q, q, q), program(*counters)

    def keep(graph, inputs, settings):
        graphs.append(graph.graph)
        return graph.forward

    options |= {"emulate": "gfx942", "select": "force", "strict": True}
    if with_inductor:
        run = compiled(model, with_inductor=True)
    else:
        run = torch.compile(model, backend=Backend(keep), options=options)
    ours, theirs = make(), make()
    for _ in range(calls):
        torch.testing.assert_close(run(q, ours)[1], model(q, theirs)[1])
        torch.testing.assert_close(ours, theirs)
    merges = aten._foreach_add_.Scalar, aten._foreach_sub_.Scalar
    return [len(x.args[0]) for graph in graphs for x in graph.nodes if x.target in merges]


def three():
    return [torch.tensor(n) for n in (5, 70, 900)]


def like_caches(*counters):
    positions = []
    for counter in counters:
        positions.append(torch.arange(2) + counter)
        counter.add_(2)
    return positions


def test_the_lengths_of_all_layers_advance_together():
    assert merged_by(like_caches, three) == [3]


def test_inductor_takes_the_merged_steps():
    merged_by(like_caches, three, with_inductor=True)


def test_the_fusions_option_turns_it_off():
    assert merged_by(like_caches, three, fusions=False) == []


@pytest.mark.parametrize(
    "third",
    [
        lambda c: c.add_(1) * 2,
        lambda c: c.add_(1),
        lambda c: (c.view(1), c.add_(1))[0] + 0,
        lambda c: c.add_(1).mul_(2).shape,
        lambda c: c.add_(1, alpha=3).shape,
        lambda c: c.add_(2).shape,
        lambda c: c.add_(c.clone()).shape,
        lambda c: c.view(1).view(torch.int32)[1].add_(1).shape,
    ],
    ids=["read", "returned", "viewed", "written", "scaled", "unequal", "a tensor", "a part"],
)
def test_a_near_miss_stays_where_it_is(third):
    def program(a, b, c):
        a.add_(1), b.add_(1)
        return third(c)

    assert merged_by(program, three) == [2]


@pytest.mark.parametrize(
    "make",
    [
        lambda: [x.float() for x in three()],
        lambda: [x.repeat(2) for x in three()],
        lambda: [(x := torch.tensor([4])), x[0]],
    ],
    ids=["floats", "vectors", "one storage"],
)
def test_other_tensors_are_no_counters(make):
    assert merged_by(like_caches, make) == []


@pytest.mark.parametrize("seed", range(8))
def test_random_steps_and_reads(seed):
    rng = random.Random(seed)
    moves = [(rng.randrange(3), rng.choice("aaassrm"), rng.choice([1, 1, 2])) for _ in range(14)]
    moves += [(index, "a", 1) for index in range(3)]

    def program(*counters):
        seen = []
        for index, move, amount in moves:
            counter = counters[index]
            if move == "r":
                seen.append(counter + amount)
            else:
                {"a": counter.add_, "s": counter.sub_, "m": counter.mul_}[move](amount)
        return seen

    assert 3 in merged_by(program, three)


@pytest.mark.gpu
def test_a_cuda_graph_advances_them_on_each_replay():
    q, counters = normal(1, 2, 16, 32, device="cuda"), [x.cuda() for x in three()]
    for counter in counters:
        torch._dynamo.mark_static_address(counter)

    def model(q):
        return F.scaled_dot_product_attention(q, q, q), like_caches(*counters)

    run = compiled(model, with_inductor=True, emulate=None, mode="reduce-overhead")
    for call in range(5):
        assert [x[0].item() for x in run(q)[1]] == [x.item() + 2 * call for x in three()]
