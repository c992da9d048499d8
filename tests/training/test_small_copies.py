"""Small casts of weights and gradients share launches, in graphs that train."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import rocmfx
from rocmfx._torch import inductor
from rocmfx.backend import Backend
from rocmfx.bench import launches
from rocmfx.graph import small_copies
from tests.support import check_gradients, compiled, normal, refused, trained, with_gradients

LAST_PASS = "post_grad_custom_post_pass"
cast, flip = torch.ops.prims.convert_element_type.default, torch.ops.prims.rev.default


def half(x):
    return cast(x, torch.bfloat16)


def wide(x):
    return cast(x, torch.float32)


def sizes_of_groups(graph):
    found = graph.find_nodes(op="call_function", target=small_copies.TOGETHER)
    return [len(node.args[0]) for node in found]


def merged(function, *args, mode="fake"):
    """The sizes of its groups. It must give the same values with the same strides as before."""
    module = make_fx(function, tracing_mode=mode)(*args)
    small_copies.merge(module.graph)
    module.graph.lint()
    module.recompile()
    results, expected = module(*args), function(*args)
    torch.testing.assert_close(results, expected, atol=0, rtol=0, check_stride=True)
    return sizes_of_groups(module.graph)


def weights(count, size=8):
    return [torch.randn(size, size) / size for _ in range(count)]


def forward(x, layers):
    for weight in layers:
        x = x @ half(weight).T
    return x


def backward(x, upstreams):
    return [wide((x.T @ upstream).T) for upstream in upstreams]


def test_casts_of_weights_and_of_gradients_are_merged():
    assert merged(forward, normal(4, 8), weights(3)) == [3]
    assert merged(backward, normal(4, 8), [normal(4, 8) for _ in range(3)]) == [3]


def test_a_flip_for_the_backward_joins_the_cast_that_it_reads():
    def function(x, weight):
        return x @ (weight := half(weight)), flip(weight, [0]).T

    assert merged(function, normal(4, 8), *weights(1)) == [2]


def test_groups_are_bounded_in_number_and_in_bytes(monkeypatch):
    assert merged(forward, normal(4, 8), weights(70)) == [64, 6]
    monkeypatch.setattr(small_copies, "_MOST_BYTES", 3 * 8 * 8 * 2)
    assert merged(forward, normal(4, 8), weights(7)) == [3, 3]


NEAR_MISSES = {
    "Inductor fuses them": lambda x, a, b: x * half(a) + half(b),
    "they hold arithmetic": lambda x, a, b: x @ half(a * 2) @ half(b * 2),
    "they give integers": lambda x, a, b: (cast(a, torch.int32), cast(b, torch.int32)),
    "there is one": lambda x, a, b: x @ half(a),
    "something else reads them": lambda x, a, b: [(y := wide(x @ x)), y + (z := wide(x @ x.T)), z],
    "waiting would hold more": lambda x, a, b: (half(a @ b), half(b @ a), wide((x @ x)[0])),
    "a weight is written to": lambda x, a, b: (x @ half(c := a.clone()), x @ half(c.add_(1)), b),
    "an input is written to": lambda x, a, b: (x @ half(a), x @ half(b.abs_()), x @ half(b)),
}


@pytest.mark.parametrize("function", NEAR_MISSES.values(), ids=NEAR_MISSES)
def test_near_misses_are_left(function):
    assert merged(function, normal(8, 8), *weights(2)) == []


def test_large_weights_and_those_of_varying_size_are_left(monkeypatch):
    assert merged(forward, normal(4, 8), weights(2), mode="symbolic") == []
    monkeypatch.setattr(small_copies, "_LARGEST", 63)
    assert merged(forward, normal(4, 8), weights(2)) == []


def test_sizes_that_turned_out_to_be_constant_are_merged():
    def function(x, layers):
        assert all(weight.shape == (8, 8) for weight in layers)
        return forward(x, layers)

    assert merged(function, normal(4, 8), weights(2), mode="symbolic") == [2]


def test_a_subgraph_is_left():
    module = make_fx(forward, tracing_mode="fake")(normal(4, 8), weights(2))
    inductor.with_last_pass({}, small_copies.merge)[LAST_PASS](module.graph)
    assert sizes_of_groups(module.graph) == []


@pytest.mark.parametrize("seed", range(20))
def test_random_graphs_keep_their_values(seed):
    def function(*given):
        draw, values = random.Random(seed), [*given]
        steps = half, wide, torch.t, torch.relu, torch.clone, lambda x: flip(x, [1])
        for _ in range(40):
            x, y = draw.choices(values, k=2)
            values.append(half(x) @ half(y) if draw.random() < 0.3 else draw.choice(steps)(x))
        return [*draw.sample(values, 8), *forward(half(given[0]), given[1:])]

    assert merged(function, *weights(4))


class Mixed(nn.Module):
    """Depthwise and Linear layers on fp32 weights, under autocast."""

    def __init__(self, channels, depth):
        super().__init__()
        self.filters = nn.ModuleList(
            nn.Conv2d(channels, channels, 3, padding=1, groups=channels) for _ in range(depth)
        )
        self.mixers = nn.ModuleList(nn.Linear(channels, channels) for _ in range(depth))

    def forward(self, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            for filters, mixer in zip(self.filters, self.mixers):
                x = F.gelu(mixer(filters(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        return x


def images(*shape, device="cpu"):
    return torch.randn(shape, device=device).to(memory_format=torch.channels_last).requires_grad_()


def test_inductor_merges_them_in_both_directions(monkeypatch):
    groups, copy_together = [], small_copies._copy_together

    def noting(chains, before):
        groups.append(len(chains))
        copy_together(chains, before)

    monkeypatch.setattr(small_copies, "_copy_together", noting)
    uncached = {"fx_graph_cache": False}
    check_gradients(Mixed(16, 1), images(2, 16, 6, 6), with_inductor=True, inductor=uncached)
    assert trained("grouped_conv") == ["triton.depthwise_conv_backward"]
    assert len(groups) == 2 and min(groups) >= 3


def remembering(y, first, second, old):
    result = y @ (weight := first.bfloat16()) + y @ old
    old.copy_(weight.detach())
    return result + y @ second


def overwriting(y, first, second, old):
    result = y @ (one := first.bfloat16()) + y @ (other := second.bfloat16()), one + old
    old.copy_(other.detach())
    return result


class Scheduled(BaseException):
    """Raised with Inductor's kernels, in place of compiling them."""


@pytest.mark.parametrize("writes", [remembering, overwriting])
def test_the_launch_holds_nothing_but_the_copies(writes):
    """Its branches run at once, so a write that Inductor fused into one would race another."""

    def function(x, *rest):
        with torch.autocast("cpu", torch.bfloat16):
            return writes(layer(x).permute(0, 2, 3, 1).reshape(-1, 16), *rest)

    def stop(kernels):
        raise Scheduled(kernels)

    layer, (first, second, old) = Mixed(16, 1).filters[0], weights(3, size=16)
    as_on_a_gpu = {"cpu_backend": "triton", "_post_fusion_custom_pass": stop}
    with torch.enable_grad(), torch._inductor.config.patch(as_on_a_gpu):
        run = compiled(function, with_inductor=True, inductor={"fx_graph_cache": False})
        with pytest.raises(Scheduled) as found:
            run(images(2, 16, 6, 6), first.requires_grad_(), second.requires_grad_(), old)
    (launch,) = (x for x in found.value.args[0] if x.is_foreach())
    assert len(launch.get_nodes()) == len(launch.get_subkernel_nodes()) >= 5
    assert not any(output.get_mutations() for output in launch.get_outputs())


@pytest.mark.parametrize(
    ("trains", "options", "is_merged"),
    [
        (True, {}, True),
        (False, {}, False),
        (True, {"fusions": False}, False),
        (True, {"inductor": {LAST_PASS: print}}, False),
    ],
)
def test_only_training_asks_for_it_and_a_pass_of_the_users_stays(trains, options, is_merged):
    passes, theirs = [], options.get("inductor", {}).get(LAST_PASS)

    def compiler(graph, inputs, settings):
        passes.append(settings.get(LAST_PASS))
        return graph.forward

    options |= {"emulate": "gfx942", "select": "force", "strict": True}
    with torch.set_grad_enabled(trains):
        torch.compile(Mixed(16, 1), backend=Backend(compiler), options=options)(images(2, 16, 6, 6))
    assert (passes != [theirs]) == is_merged


@pytest.mark.gpu
def test_a_step_has_fewer_launches_and_the_same_bits():
    model, x = Mixed(96, 4).cuda(), images(16, 96, 56, 56, device="cuda")
    runs = [compiled(model, with_inductor=True, emulate=None, fusions=on) for on in (False, True)]
    steps = [lambda run=run: with_gradients(run, [x], [*model.parameters()]) for run in runs]
    torch.testing.assert_close(steps[1](), steps[0](), atol=0, rtol=0, check_stride=True)
    apart, together = map(len, launches.of_each(steps))
    assert together <= apart - 20


@pytest.mark.gpu
@pytest.mark.parametrize("select", ["measure", "force"])
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_changing_batches_and_weights(mode, select):
    model = Mixed(96, 2).cuda()
    run = torch.compile(model, backend="rocmfx", options={"mode": mode, "select": select})
    for batch in (64, 64, 64, 48, 40):
        check_gradients(model, images(batch, 96, 56, 56, device="cuda"), run=run)
        for weight in model.parameters():
            weight.mul_(0.9)
    declined = refused("grouped_conv") if select == "measure" else []  # a timing can go either way
    assert len(trained("grouped_conv") + declined) == 4, str(rocmfx.report())
