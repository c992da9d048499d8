"""Norms, residual adds and adapters join the product next to them, or are left with a reason."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rocmfx
from rocmfx.backend import Backend
from rocmfx.kernels.linear.triton_kernel import InPlaceLinear
from tests.support import applied, check, check_gradients, normal, refused

WIDTH = 64
OURS = "triton.linear_in_place"


class Written(nn.Module):
    """An RMSNorm as transformers writes it. With an `offset`, as Gemma does."""

    def __init__(self, offset=0, axis=-1):
        super().__init__()
        self.weight, self.offset, self.axis = nn.Parameter(torch.randn(WIDTH)), offset, axis

    def forward(self, x):
        y = x.to(torch.promote_types(x.dtype, torch.float32))
        y = y * torch.rsqrt(y.pow(2).mean(self.axis, keepdim=True) + 1e-6)
        if self.offset:
            return (y * (self.offset + self.weight.to(y.dtype))).type_as(x)
        return self.weight * y.to(x.dtype)


class Adapted(nn.Module):
    def __init__(self, outputs=WIDTH, rank=8, bias=False):
        super().__init__()
        self.base = nn.Linear(WIDTH, outputs)
        self.down, self.up = nn.Linear(WIDTH, rank, False), nn.Linear(rank, outputs, bias)

    def forward(self, x):
        y = self.base(x)
        return (y + self.up(self.down(x.to(self.down.weight.dtype))) * 2.0).to(y.dtype)


class Made(nn.Module):
    """`forward(self, x)`, with these modules."""

    def __init__(self, forward, **modules):
        super().__init__()
        self.run = forward
        for name, module in modules.items():
            self.add_module(name, module)
        self.bfloat16().eval()

    def forward(self, x):
        return self.run(self, x)


def linear(outputs=WIDTH):
    return nn.Linear(WIDTH, outputs)


def ops_left(model, x, **options):
    """Check the model, and give the ops of its rewritten graph that are not views."""
    graphs = []
    backend = Backend(lambda graph, inputs, settings: graphs.append(graph) or graph.forward)
    options = {"emulate": "sm_90", "select": "force", "strict": True} | options
    options.setdefault("max_packed_bytes", 0)
    check(model, x, run=torch.compile(model, backend=backend, dynamic=False, options=options))
    ops = (x.target for x in graphs[0].graph.nodes if hasattr(x.target, "is_view"))
    return [op.name() for op in ops if not op.is_view]


def layer_norm():
    norm = nn.LayerNorm(WIDTH)
    norm.weight.normal_(), norm.bias.normal_()
    return norm


NORMS = {
    "written": Written,
    "gemma": lambda: Written(offset=1),
    "named": lambda: nn.RMSNorm(WIDTH, eps=1e-3),
    "layer": layer_norm,
    "bare": lambda: nn.LayerNorm(WIDTH, elementwise_affine=False),
}


def mlp(m, x):
    y = m.norm(x)
    return x + m.down(F.silu(m.gate(y)) * m.up(y))


@pytest.mark.parametrize(("norm", "rows"), list(zip(NORMS, (1, 2, 16, 3, 1))))
def test_an_mlp_is_two_launches(norm, rows):
    model = Made(mlp, norm=NORMS[norm](), gate=linear(), up=linear(), down=linear())
    assert ops_left(model, normal(rows, 1, WIDTH)) == ["rocmfx::linear"] * 2
    assert applied("fusions") == [OURS] * 2 and not refused("fusions")
    assert "norm" in [x.module for x in rocmfx.report().decisions if x.pass_name == "fusions"]


def test_through_inductor_and_with_packs():
    model = Made(mlp, norm=Written(), gate=linear(), up=linear(), down=linear())
    check(model, normal(2, WIDTH), with_inductor=True)
    assert applied("fusions") == ["triton.linear"] * 2


def test_branches_side_by_side_both_join_the_stream():
    def both(m, x):
        first = F.dropout(m.a(m.left(x)), 0.1, False)
        return m.b(m.right(x)) + first + x

    model = Made(both, left=layer_norm(), right=layer_norm(), a=linear(), b=linear())
    assert ops_left(model, normal(2, 1, WIDTH)) == ["rocmfx::linear"] * 2
    assert len(applied("fusions")) == 4


def test_a_branch_with_a_norm_of_its_own_joins_the_next_product():
    def sandwich(m, x):
        x = x + m.after(m.a(x))
        return x, m.b(m.before(x))

    model = Made(sandwich, after=Written(1), before=Written(1), a=linear(), b=linear())
    assert ops_left(model, normal(2, 1, WIDTH)) == ["rocmfx::linear"] * 2
    assert len(applied("fusions")) == 3


def test_a_sum_after_something_else_joins_the_next_product():
    def after_another(m, x):
        x = x + x.flip(-1)
        return x + m.a(m.norm(x))

    model = Made(after_another, norm=Written(), a=linear())
    assert ops_left(model, normal(1, WIDTH)).count("rocmfx::linear") == 1
    model = Made(lambda m, x: m.a(m.norm(x + x.flip(-1))), norm=Written(), a=linear())
    assert ops_left(model, normal(1, WIDTH)) == ["aten::flip", "rocmfx::linear"]


def test_a_sum_in_place():
    model = Made(lambda m, x: m.a(x).add_(x), a=linear())
    assert ops_left(model, normal(2, WIDTH)) == ["rocmfx::linear"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_adapters_join_with_the_norm_and_the_gate(dtype):
    model = Made(mlp, norm=Written(), gate=Adapted(), up=Adapted(rank=16), down=Adapted())
    for layer in (model.gate, model.up, model.down):
        layer.down.to(dtype), layer.up.to(dtype)
    assert ops_left(model, normal(2, 1, WIDTH)) == ["rocmfx::linear"] * 2
    assert len(applied("fusions")) == 5
    report = rocmfx.report()
    assert sum(x.flops for x in report.decisions if x.applied) == report.flops


def test_pefts_adapters_join():
    peft = pytest.importorskip("peft")

    def projections(m, x):
        y = m.norm(x)
        return m.q(y), m.k(y), m.v(y)

    model = Made(projections, norm=Written(), q=linear(), k=linear(32), v=linear(32))
    config = peft.LoraConfig(r=8, target_modules=["q", "v"], init_lora_weights=False)
    model = peft.get_peft_model(model, config).eval()
    assert ops_left(model, normal(1, 1, WIDTH)) == ["rocmfx::linear"]
    assert len(applied("fusions")) == 3


@pytest.mark.parametrize("outputs", [1, 97])
def test_any_vocabulary(outputs):
    model = Made(lambda m, x: m.a(m.norm(x)[:, -1:]), norm=Written(), a=linear(outputs))
    assert ops_left(model, normal(2, 1, WIDTH)) == ["rocmfx::linear"]


def read_twice(m, x):
    y = m.norm(x)
    return m.a(y), y.cumsum(-1)


def added_again(m, x):
    y = m.norm(x)
    return y + m.a(y)


def written_between(m, x):
    x = x.flip(-1)
    y = m.norm(x)
    x.mul_(2)
    return m.a(y), x


def as_a_bias(m, x):
    y = m.norm(x[0])
    return F.linear(y, m.a.weight, y)


def adapted_twice(m, x):
    y, wide = m.a.base(x), torch.promote_types(x.dtype, torch.float32)
    for _ in range(2):
        y = y + F.linear(F.linear(x.to(wide), m.a.down.weight.to(wide)), m.a.up.weight.to(wide))
    return y.to(x.dtype)


def normed(m, x):
    return m.a(m.norm(x))


NEAR_MISSES = {
    "the norm is also used by cumsum": (read_twice, Written, linear),
    "the norm is also used by add": (added_again, Written, linear),
    "along another axis than the last": (normed, lambda: Written(axis=0), linear),
    "spans several axes": (normed, lambda: nn.LayerNorm((4, WIDTH)), linear),
    "mul_ writes in place": (written_between, Written, linear),
    "the adapter has a bias": (normed, nn.Identity, lambda: Adapted(bias=True)),
    "as with two active adapters": (adapted_twice, nn.Identity, Adapted),
    "also used as a weight or a bias": (as_a_bias, Written, linear),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_near_misses_are_left_with_the_reason(reason):
    forward, norm, layer = NEAR_MISSES[reason]
    ops_left(Made(forward, norm=norm(), a=layer()), normal(4, WIDTH))
    assert any(reason in each for each in refused("fusions")), refused("fusions")
    assert applied("linear")


def test_a_cast_of_the_stream_to_its_own_dtype_is_no_step_of_the_norm():
    model = Made(lambda m, x: (y := x.to(x.dtype)) + m.a(m.norm(y)), norm=Written(), a=linear())
    assert ops_left(model, normal(2, WIDTH)) == ["rocmfx::linear"]


def test_a_norm_joins_though_the_sum_needs_gradients():
    model = Made(lambda m, x: m.a(m.norm(x.detach())) + x, norm=Written(), a=linear())
    check_gradients(model.requires_grad_(False).train(), normal(2, WIDTH).requires_grad_())
    assert len(applied("fusions")) == 1 and "needs gradients" in refused("fusions")[0]


def test_a_product_that_something_else_reads_keeps_its_sum_apart():
    model = Made(lambda m, x: ((y := m.a(x)) + x, y), a=linear())
    assert "aten::add.Tensor" in ops_left(model, normal(2, WIDTH))


def test_nothing_joins_when_turned_off_or_at_many_rows_or_varying_ones():
    model = Made(normed, norm=Written(), a=linear())
    ops_left(model, normal(2, WIDTH), fusions=False)
    torch.compiler.reset()
    ops_left(model, normal(17, WIDTH))
    assert not applied("fusions") + refused("fusions")
    torch.compiler.reset()
    check(model, normal(2, WIDTH), dynamic=True)
    assert not applied("fusions") and "its sizes vary" in refused("fusions")[0]


def test_an_excluded_norm_stays_and_the_sum_still_joins():
    model = Made(mlp, norm=Written(), gate=linear(), up=linear(), down=linear())
    ops_left(model, normal(2, WIDTH), exclude=["norm"])
    assert len(applied("fusions")) == 1 and "excluded by 'norm'" in refused("fusions")[0]


@pytest.mark.parametrize(("with_norm", "joins"), [(54.0, True), (56.0, False)])
def test_measuring_joins_a_part_only_if_that_is_quicker(stopwatch, offer, with_norm, joins):
    class OneTile(InPlaceLinear):
        def tiles(self, problem, target):
            return super().tiles(problem, target)[:1]

    offer(OneTile())
    times = iter([100.0, 50.0, 105.0, with_norm])  # Inductor and ours, without and then with
    stopwatch.times = lambda: next(times)
    model = Made(normed, norm=Written(), a=linear())
    ops_left(model, normal(1, WIDTH), select="measure", emulate="gfx942")
    assert applied("linear") == [OURS] and applied("fusions") == [OURS] * joins
    assert joins or "56.0 us with it, against 50.0 us without" in refused("fusions")[0]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_default_options_and_changing_rows_on_a_gpu(mode):
    size = 2048
    layers = {name: nn.Linear(size, size, False) for name in ("gate", "up", "down")}
    model = Made(mlp, norm=nn.RMSNorm(size), **layers).cuda()
    run = torch.compile(model, backend="rocmfx", mode=mode)
    for rows in (1, 1, 1, 8, 300, 1):
        check(model, normal(rows, size, device="cuda"), run=run)
    assert applied("fusions") or mode == "default"
