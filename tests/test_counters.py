"""Counters that a graph advances in place share one launch, and positions cost none."""

import json
import random

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from rocmfx._torch.shards import Boundary
from rocmfx.backend import Backend
from rocmfx.graph.rewritten import Rewritten, Wiring
from rocmfx.runtime.advancing import ADVANCE
from rocmfx.stored import plain, wiring
from rocmfx.strided import COPIED
from tests.support import compiled, normal

aten = torch.ops.aten


def with_a_site(program):
    """A graph without one goes to Inductor as it is."""
    return lambda q, counters: (F.linear(q[:1], q), program(*counters))


def assert_like_eager(run, model, make):
    q, ours, theirs = normal(16, 64), make(), make()
    for _ in range(2):
        torch.testing.assert_close(run(q, ours)[1], model(q, theirs)[1])
        torch.testing.assert_close(ours, theirs)


def calls_in(program, make, **options):
    """The rewritten graph's calls, once results and counters have matched eager's."""
    graphs, model = [], with_a_site(program)

    def keep(graph, inputs, settings):
        graphs.append(graph.graph)
        return graph.forward

    options |= {"emulate": "gfx942", "select": "force", "strict": True}
    assert_like_eager(torch.compile(model, backend=Backend(keep), options=options), model, make)
    return [x for graph in graphs for x in graph.nodes if x.op == "call_function"]


def amounts(calls):
    return [x.args[1] for x in calls if x.target is ADVANCE]


def count(calls, op):
    return sum(x.target is op for x in calls)


def three(dtype=torch.int64):
    return [torch.tensor(n, dtype=dtype) for n in (5, 70, 900)]


def like_caches(tokens, read=COPIED):
    """`COPIED` stands for a kernel of ours that reads the positions."""

    def program(*lengths):
        seen = []
        for length in lengths:
            positions = torch.arange(tokens, device=length.device) + length
            length.add_(tokens)
            seen.append(read(positions))
        return seen

    return program


def test_one_tokens_position_is_the_length_itself():
    calls = calls_in(like_caches(1), three)
    assert amounts(calls) == [[1, 1, 1]] and calls[-1].target is ADVANCE
    assert count(calls, aten.add.Tensor) == count(calls, aten.arange.default) == 0


def test_a_length_is_followed_through_a_move_to_its_own_device():
    calls = calls_in(lambda *lengths: like_caches(1)(*[x.to("cpu") for x in lengths]), three)
    assert amounts(calls) == [[1, 1, 1]] and count(calls, aten.add.Tensor) == 0


def test_the_positions_of_several_tokens_stay_a_sum():
    calls = calls_in(like_caches(3), three)
    assert amounts(calls) == [[3, 3, 3]] and count(calls, aten.add.Tensor) == 3


@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_inductor_adds_no_launch_of_its_own(grad_mode):
    model = with_a_site(like_caches(1))
    run = compiled(model, with_inductor=True)
    with grad_mode():
        _, (code,) = run_and_get_code(assert_like_eager, run, model, three)
    assert code.count("torch.ops.rocmfx.advance.default(") == 1
    assert "int64_t*" not in code and ".copy_(" not in code


def test_the_fusions_option_turns_it_off():
    calls = calls_in(like_caches(1), three, fusions=False)
    assert amounts(calls) == [] and count(calls, aten.add_.Tensor) == 3


def test_unequal_steps_add_up_and_dtypes_stay_apart():
    def program(a, b, c, d):
        c.view(1).add_(1), a.add_(2).sub_(7), b.add_(1), c.sub_(1), d.add_(4)

    calls = calls_in(program, lambda: three()[:2] + three(torch.int32)[:2])
    assert sorted(amounts(calls)) == [[-5, 1], [0, 4]]


@pytest.mark.parametrize(
    "third",
    [
        lambda c: c.add_(1) * 2,
        lambda c: c.add_(1),
        lambda c: (c.view(1), c.add_(1))[0] + 0,
        lambda c: c.add_(1).mul_(2).shape,
        lambda c: c.add_(1, alpha=3).shape,
        lambda c: c.add_(2**40).shape,
        lambda c: c.add_(c.clone()).shape,
        lambda c: c.view(1).view(torch.int32)[1].add_(1).shape,
    ],
    ids=["read", "returned", "viewed", "written", "scaled", "huge", "a tensor", "a part"],
)
def test_a_step_that_is_a_near_miss_stays_where_it_is(third):
    def program(a, b, c):
        a.add_(1), b.add_(1)
        return third(c)

    assert amounts(calls_in(program, three)) == [[1, 1]]


@pytest.mark.parametrize(
    "read",
    [
        lambda x: (COPIED(x), x[None]),
        lambda x: COPIED(x.mul_(2)),
        lambda x: x * 2,
    ],
    ids=["returned", "written", "Inductor's alone"],
)
def test_positions_that_are_a_near_miss_stay_a_sum(read):
    calls = calls_in(like_caches(1, read), three)
    assert amounts(calls) == [[1, 1, 1]] and count(calls, aten.add.Tensor) == 3


def test_a_length_that_changes_before_its_position_is_read_is_not_that_position():
    def program(*lengths):
        positions = [torch.arange(1) + x for x in lengths]
        lengths[0].mul_(2)
        return [(x.add_(1), COPIED(at))[1] for x, at in zip(lengths, positions)]

    assert count(calls_in(program, three), aten.add.Tensor) == 1


@pytest.mark.parametrize(
    "make",
    [
        lambda: [x.float() for x in three()],
        lambda: [x.repeat(2) for x in three()],
        lambda: [(x := torch.tensor([4])), x[0], torch.tensor(3)],
    ],
    ids=["floats", "vectors", "one storage"],
)
def test_other_tensors_are_no_counters(make):
    assert amounts(calls_in(like_caches(1), make)) == []


@pytest.mark.parametrize("seed", range(8))
def test_random_steps_and_reads(seed):
    rng = random.Random(seed)
    moves = [(rng.randrange(3), rng.choice("aasrmpp"), rng.choice([1, 1, 2])) for _ in range(12)]
    moves += [(index, "a", 1) for index in range(3)]

    def program(*counters):
        seen = []
        for index, move, amount in moves:
            counter = counters[index]
            if move in "rp":
                seen.append(counter + (amount if move == "r" else torch.arange(amount)))
            else:
                {"a": counter.add_, "s": counter.sub_, "m": counter.mul_}[move](amount)
        return [COPIED(x) for x in seen]

    assert list(map(len, amounts(calls_in(program, three)))) == [3]


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_cuda_graph_advances_them_on_each_replay(tokens):
    q, counters = normal(16, 64, device="cuda"), [x.cuda() for x in three()]
    for counter in counters:
        torch._dynamo.mark_static_address(counter)
    model = with_a_site(like_caches(tokens))
    run = compiled(model, with_inductor=True, emulate=None, mode="reduce-overhead")
    for call in range(5):
        expected = [x.item() + tokens * call for x in three()]
        assert [x[0].item() for x in run(q, counters)[1]] == expected


def test_a_stored_graph_names_the_module_that_defines_the_op():
    graph = torch.fx.Graph()
    graph.output(graph.call_function(ADVANCE, ([graph.placeholder("length")], [1])))
    module = torch.fx.GraphModule({}, graph)
    data = wiring.encode(Rewritten(module, Wiring(Boundary((), {}), (), ()), (), False))
    assert data["imports"] == ["rocmfx.runtime.advancing"]
    plain.decode(json.loads(json.dumps(plain.encode(module))))(length := torch.tensor(4))
    assert length == 5
