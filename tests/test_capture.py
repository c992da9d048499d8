"""Each way in which a plain retrace of Dynamo's graph goes wrong."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import rocmfx
from rocmfx._torch import saving
from rocmfx.backend import Backend
from tests.support import applied, assert_as_accurate, check, compiled, normal, refused


@pytest.fixture
def layer():
    return nn.Linear(32, 32, dtype=torch.bfloat16)


class Around(nn.Module):
    """Calls `function(layer, *inputs)`."""

    def __init__(self, function, layer):
        super().__init__()
        self.function, self.layer = function, layer

    def forward(self, *inputs):
        return self.function(self.layer, *inputs)


def test_no_grad_inside_the_function_is_enough(layer):
    with torch.enable_grad():
        got = compiled(Around(torch.no_grad()(lambda layer, x: layer(x)), layer))(normal(3, 32))
        assert torch.is_grad_enabled() and not got.requires_grad
    assert applied("linear") == ["triton.linear"]


def test_literals_with_other_values_do_not_hit_inductors_cache(layer):
    x = normal(3, 32)
    for number in (1.0, 2.0):
        torch.compiler.reset()

        def function(layer, x, number=number):
            y = layer(x)
            y[:, 0] = number
            return y, torch.tensor([number, 5.0])

        y, literal = compiled(Around(function, layer), with_inductor=True)(x)
        assert (y[:, 0] == number).all() and literal.tolist() == [number, 5.0]
    assert len(applied("linear")) == 2


def test_an_autocast_region_is_replayed_with_its_dtypes():
    def function(layer, x):
        with torch.autocast("cpu", torch.bfloat16):
            inside = layer(x)
        return inside, x @ torch.eye(32)

    model, x = Around(function, nn.Linear(32, 32)), torch.randn(3, 32)
    inside, outside = compiled(model, with_inductor=True)(x)
    assert_as_accurate(inside, model(x)[0], model.layer(x))
    assert torch.equal(outside, x)
    assert len(applied("linear")) == 1 and "fp32" in refused("linear")[0]


def test_data_attribute_stays_live(layer):
    model = Around(lambda layer, x: F.linear(x, layer.weight.data), layer)
    run = compiled(model)
    for _ in range(2):
        check(model, normal(3, 32), run=run)
        layer.weight.mul_(2)
    assert applied("linear") == ["triton.linear"]


def test_a_subclass_made_in_the_graph_is_not_frozen_into_it(layer):
    from torch.testing._internal.two_tensor import TwoTensor

    model = Around(lambda layer, x: TwoTensor(layer(x), 2 * x) + 1, layer)
    run = compiled(model, with_inductor=True)
    for x in (normal(3, 32), normal(3, 32)):
        got, eager = run(x), model(x)
        torch.testing.assert_close((got.a, got.b), (eager.a, eager.b), atol=0.02, rtol=0.02)


def test_a_subclass_operand_is_refused(layer):
    from torch.testing._internal.two_tensor import TwoTensor

    x = TwoTensor(normal(3, 32), normal(3, 32))
    assert torch.equal(compiled(layer)(x).b, layer(x).b)
    assert "TwoTensor" in refused("linear")[0]


def with_backend(layer, x):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(x, x, layer(x))


def test_changes_of_global_state_are_not_dropped(layer):
    check(Around(with_backend, layer), normal(2, 2, 3, 32))
    assert not applied("linear") and "changes global state" in refused("graph")[0]


@pytest.mark.parametrize("dynamic", [False, True])
def test_vmap_is_traced_as_the_plain_ops_that_it_becomes(layer, dynamic):
    def function(layer, x):
        return layer(torch.vmap(torch.vmap(lambda rows: rows - rows.mean(0)), in_dims=1)(x))

    check(Around(function, layer), normal(2, 4, 3, 32), dynamic=dynamic)
    assert len(applied("linear")) == 1


def scale_without_gradients(weight):
    with torch.no_grad():
        return 2 * weight


@pytest.mark.parametrize("stop", [torch.Tensor.detach, scale_without_gradients])
def test_a_gradient_that_is_stopped_inside_vmap_stays_stopped(layer, stop):
    weight = nn.Parameter(normal(32))
    model = Around(
        lambda layer, x: layer(x) * torch.vmap(stop)(weight), layer.requires_grad_(False)
    )
    with torch.enable_grad():
        assert not check(model, normal(3, 32)).requires_grad
        assert "vmap or DTensor on tensors that need gradients" in refused("graph")[0]
        check(Around(torch.no_grad()(model.function), layer), normal(3, 32))
    assert applied("linear")


@torch.compiler.nested_compile_region
def region(layer, x):
    return layer(x).relu()


@pytest.mark.parametrize(
    "function",
    [lambda layer, x: checkpoint(layer, x, use_reentrant=False), lambda layer, x: region(layer, x)],
)
def test_marked_regions_are_inlined(layer, function):
    check(Around(function, layer), normal(3, 32), with_inductor=True)
    assert applied("linear") == ["triton.linear"]


def flipping(flag, x, is_nested=False):
    """Writes to `x` inside a branch, or inside a branch of a branch."""

    def write(x):
        return x[1:].logical_not_().sum() if x.dtype == torch.bool else x[1:].mul_(-3).sum()

    branch = (lambda x: flipping(flag, x)) if is_nested else write
    return torch.cond(flag, branch, lambda x: x.sum(), (x,))


writes_in_cond = pytest.mark.skipif(torch.__version__ < "2.14", reason="torch forbids such writes")


@writes_in_cond
@pytest.mark.parametrize("how", ["writes", "writes in a nested branch", "only reads"])
def test_products_are_not_merged_across_a_write_inside_cond(layer, how):
    other = copy.deepcopy(layer)

    def function(x, flag):
        x = x + 1
        first = layer(x)
        if how == "only reads":
            total = torch.cond(flag, lambda x: x.neg().mul_(2).sum(), lambda x: x.sum(), (x,))
        else:
            total = flipping(flag, x, is_nested="nested" in how)
        return first, other(x), total

    x = normal(4, 32)
    after = x + 1
    after[1:] *= 1 if how == "only reads" else -3
    torch.testing.assert_close(compiled(function)(x, torch.tensor(True))[1], other(after))
    assert bool(applied("merge_linears")) == (how == "only reads")


@writes_in_cond
def test_a_masks_summary_is_made_again_after_a_write_inside_cond():
    def function(q, mask, flag):
        mask = mask.clone()
        before = F.scaled_dot_product_attention(q, q, q, mask)
        total = flipping(flag, mask)
        return before, F.scaled_dot_product_attention(q, q, q, mask), total

    q, mask = normal(1, 1, 256, 16), (torch.arange(256) < 64).repeat(256, 1)
    got = compiled(function)(q, mask, torch.tensor(True))[1]
    mask[1:].logical_not_()
    torch.testing.assert_close(
        got, F.scaled_dot_product_attention(q, q, q, mask), atol=0.03, rtol=0
    )
    assert len(applied("attention")) == 2


@pytest.mark.skipif(torch.__version__ < "2.10", reason="torch saves only Inductor's graphs")
@pytest.mark.parametrize("needs_gradients", [False, True])
def test_a_graph_compiled_ahead_of_time_goes_to_inductor_and_can_be_saved(
    needs_gradients, tmp_path
):
    x, weight = normal(8, 64), normal(32, 64).requires_grad_(needs_gradients)
    with torch._dynamo.config.patch(enable_aot_compile=True), torch.enable_grad():
        # torch 2.10 guards on the gradient mode of the last ordinary compile, under Inductor too.
        torch.compile(torch.sin, backend="eager")(x)
        run = compiled(rectified, with_inductor=True, fullgraph=True).aot_compile(((x, weight), {}))
        if not needs_gradients:
            run.save_compiled_function(str(tmp_path / "saved"))
            with (tmp_path / "saved").open("rb") as file:
                run = torch.compiler.load_compiled_function(file)
        got = run(x, weight)
    torch.testing.assert_close(got, rectified(x, weight))
    assert got.requires_grad == needs_gradients
    assert saving.IS_POSSIBLE or "ahead of time" in refused("graph")[0]


def rectified(x, weight):
    return (x @ weight.T).relu()


def test_a_literal_in_a_branch_of_cond_is_kept(layer):
    for number in (2.0, 3.0):

        def function(layer, x, flag, number=number):
            return torch.cond(
                flag, lambda y: y * torch.tensor([number]).to(y), torch.neg, (layer(x),)
            )

        torch.compiler.reset()  # Dynamo 2.10 has no guard on this default, whatever the backend
        check(Around(function, layer), normal(3, 32), torch.tensor(True), with_inductor=True)
    assert len(applied("linear")) == 2


def test_a_graph_with_cond_keeps_its_other_rewrites(layer):
    def function(layer, x, flag):
        return torch.cond(flag, lambda y: y.abs(), lambda y: -y.abs(), (layer(x),))

    model = Around(function, layer)
    run = compiled(model, with_inductor=True)
    for flag in (True, False):
        check(model, normal(3, 32), torch.tensor(flag), run=run)
    assert applied("linear") == ["triton.linear"]


def test_other_higher_order_ops_hand_the_graph_on(layer):
    def function(layer, x):
        count = torch.zeros((), dtype=torch.int64)
        return torch.while_loop(lambda i, y: i < 2, lambda i, y: (i + 1, y * 2), (count, layer(x)))[
            1
        ]

    check(Around(function, layer), normal(3, 32))
    assert "higher-order op while_loop" in refused("graph")[0]


def test_weights_and_packs_reach_inductor_as_static_inputs(layer, monkeypatch):
    from torch._inductor import compile_fx

    seen, inner = [], compile_fx.compile_fx_forward

    def spy(graph, inputs, *args, **kwargs):
        static = torch._guards.TracingContext.get().fw_metadata.static_input_indices
        seen.append(sorted(tuple(inputs[i].shape) for i in static))
        return inner(graph, inputs, *args, **kwargs)

    monkeypatch.setattr(compile_fx, "compile_fx_forward", spy)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        check(layer, normal(3, 32), with_inductor=True)
    assert seen == [[(32,), (32, 32)]]


def test_writes_to_inputs_still_happen(layer):
    x = normal(3, 32)
    expected = x + layer(x)
    compiled(Around(lambda layer, x: x.add_(layer(x)), layer), with_inductor=True)(x)
    torch.testing.assert_close(x, expected, atol=0.02, rtol=0.02)
    assert applied("linear") == ["triton.linear"]


def test_inference_mode(layer):
    with torch.inference_mode():
        check(layer, normal(3, 32), with_inductor=True)
    assert applied("linear") == ["triton.linear"]


def test_sizes_that_depend_on_values(layer):
    model = Around(lambda layer, x: layer(x[x[:, 0] > 0]), layer)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        run = compiled(model, fullgraph=True)
        for _ in range(2):
            check(model, normal(9, 32), run=run)
    assert len(applied("linear") + refused("linear")) == 1


def test_a_restart_by_inductor_is_reported_once(layer):
    model = Around(lambda layer, x, slope: F.leaky_relu(layer(x), slope), layer)
    check(model, normal(3, 32), 0.5, dynamic=True, with_inductor=True)
    assert applied("linear") == ["triton.linear"]


def test_freezing_hands_the_graph_on(layer):
    check(layer, normal(3, 32), inductor={"freezing": True})
    assert "freezing" in refused("graph")[0]


def test_modes_and_inductor_options_reach_inductor(layer):
    seen = []
    backend = Backend(lambda graph, inputs, settings: seen.append(settings) or graph.forward)
    torch.compile(layer, backend=backend, mode="reduce-overhead")(normal(3, 32))
    options = {"mode": "max-autotune", "inductor": {"triton.cudagraphs": False}}
    torch.compile(layer, backend=backend, options=options)(normal(3, 32))
    assert seen[0] == {"triton.cudagraphs": True}
    assert seen[1]["max_autotune"] and not seen[1]["triton.cudagraphs"]


def test_torchs_fused_encoder_layer_is_explained():
    model = nn.TransformerEncoderLayer(32, 2, 64, batch_first=True, dtype=torch.bfloat16).eval()
    decisions = rocmfx.explain(model, normal(2, 5, 32), options={"select": "force"}).decisions
    assert any(d.applied or "set_fastpath_enabled(False)" in d.reason for d in decisions)


def test_only_a_write_that_nothing_sees_is_removed(layer):
    def program(layer, x, given):
        unseen, viewed = x.sort()[0], x.clone()
        view, _ = viewed[0], unseen.sum()
        for each in (unseen, viewed, given.type_as(x)):
            each.clamp_(max=0)
        return layer(x), view

    graphs, x, given = [], normal(2, 32), normal(2, 32)
    backend = Backend(lambda graph, *unused: graphs.append(graph) or graph.forward)
    options = {"emulate": "gfx942", "select": "force"}
    _, view = torch.compile(Around(program, layer), backend=backend, options=options)(x, given)
    assert applied("linear") and "sort" not in graphs[0].code
    assert view.max() == given.max() == 0
