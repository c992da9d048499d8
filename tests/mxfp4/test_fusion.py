"""Folding a quantiser's producer into it."""

import pytest
import torch
import torch.nn.functional as F

import rocmfx
from rocmfx import accuracy
from rocmfx.kernels import producing
from tests.mxfp4.support import differing, random, same_bytes, values_of, vector
from tests.support import OUR_PROVIDERS, applied, compiled, poisoned

MOST_DIFFERING = 0.001
"""The bound in docs/mxfp4.md, as a share of the bytes."""


def run(function, *inputs, **options):
    with poisoned():
        return compiled(function, providers=OUR_PROVIDERS, **options)(*inputs)


def llama(x, w):
    h = x.float()
    return w * (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def gemma(x, w):
    h = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)
    return (h * (1.0 + w.float())).type_as(x)


def by_division(x, w):
    h = x.float()
    return (h / torch.sqrt(1e-3 + (h * h).mean(x.dim() - 1, True)) * w).to(x.dtype)


NORMS = {
    "llama": llama,
    "gemma": gemma,
    "division": by_division,
    "torch": lambda x, w: F.rms_norm(x, w.shape, w, 1e-5),
    "default eps": lambda x, w: F.rms_norm(x, w.shape, w),
    "no weight": lambda x, w: F.rms_norm(x, w.shape, None, 0.1),
    "weight after": lambda x, w: F.rms_norm(x, w.shape, None, 1e-5) * w,
    "power": lambda x, w: (x * (x.float().square().mean(-1, True) + 1e-6) ** -0.5).to(w.dtype) * w,
}


def assert_within_bound(got, wanted, bound=MOST_DIFFERING):
    for ours, theirs in zip(got, wanted, strict=True):
        assert (ours.shape, ours.dtype, ours.stride()) == (
            theirs.shape,
            theirs.dtype,
            theirs.stride(),
        )
        assert accuracy.error(ours, theirs) <= bound


@pytest.mark.parametrize("target", ["gfx950", "gfx1250"])
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_add_norm_and_quantise_are_one_kernel(quantisations, norm, target):
    def layer(x, residual, w):
        total = x + residual
        return *rocmfx.quantize_mxfp4(norm(total, w)), total

    inputs = random(2, 9, 640) * 1e-3, random(2, 9, 640) * 1e-3, random(640)
    got, wanted = run(layer, *inputs, emulate=target), layer(*inputs)
    assert_within_bound(got, wanted)
    assert torch.equal(got[2], wanted[2])
    [problem] = quantisations
    assert problem.x is inputs[0] and problem.residual is inputs[1]
    assert problem.keep_total and not problem.keep_value


@pytest.mark.parametrize("target", ["gfx950", "gfx1250"])
@pytest.mark.parametrize("case", range(4))
def test_aiters_fused_vectors(quantisations, case, target):
    """Case 2 has M = 132, fp16 and shuffled scales. aiter rounds nothing on the way."""
    given = vector(f"rms/{case}")
    eps, shuffle = given["eps"].item(), given["shuffle"].item()

    def layer(x, w, residual):
        total = x.float() if residual is None else x.float() + residual.float()
        normed = total * torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + eps) * w.float()
        return *rocmfx.quantize_mxfp4(normed, shuffle=shuffle), total.to(x.dtype)

    inputs = given["x"], given["weight"], given.get("res")
    scales = given["scales"].where(given["valid"], 127) if shuffle else given["scales"]
    wanted = given["codes"], scales, given.get("res_out", given["x"])
    assert same_bytes(layer(*inputs), wanted)
    assert same_bytes(run(layer, *inputs, emulate=target), wanted)
    assert quantisations[0].eps == eps
    assert quantisations[0].keep_total == (given["x"].dtype if "res" in given else None)


@pytest.mark.parametrize("target", ["gfx950", "gfx1250"])
def test_a_differing_code_sits_on_a_tie(target):
    """The shape on which aiter's own test missed a code, long enough that some are likely to."""

    def layer(x, w):
        normed = F.rms_norm(x.float(), w.shape, w.float(), 1e-6)
        return rocmfx.quantize_mxfp4(normed, shuffle=True)

    x, w = random(132, 4096, dtype=torch.float16), random(4096, dtype=torch.float16)
    (codes, shuffled), wanted = run(layer, x, w, emulate=target), layer(x, w)
    assert torch.equal(shuffled, wanted[1]) and differing(codes, wanted[0]) <= MOST_DIFFERING
    exact = F.rms_norm(x.double(), w.shape, w.double(), 1e-6)
    scales = rocmfx.quantize_mxfp4(exact.float())[1]
    ours, theirs = values_of(codes, scales), values_of(wanted[0], scales)
    torch.testing.assert_close(
        ((ours + theirs) / 2)[ours != theirs], exact[ours != theirs], rtol=1e-6, atol=0
    )


def test_statistics_in_16_bits_are_taken_in_fp32(quantisations):
    def layer(x, w):
        return rocmfx.quantize_mxfp4(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * w)

    inputs = random(32, 1024), random(1024)
    assert_within_bound(run(layer, *inputs), layer(*inputs), 0.04)
    assert quantisations[0].eps == 1e-6


@pytest.mark.parametrize("target", ["gfx942", "gfx1250"])
@pytest.mark.parametrize(
    ("name", "activation"),
    [("silu", F.silu), ("gelu", F.gelu), ("gelu_tanh", lambda x: F.gelu(x, approximate="tanh"))],
)
def test_gated_activation_on_halves_of_one_tensor(quantisations, name, activation, target):
    def layer(both):
        gate, up = both.chunk(2, -1)
        hidden = up * activation(gate)
        return *rocmfx.quantize_mxfp4(hidden), hidden

    both = random(3, 7, 2 * 1056, dtype=torch.float16)
    assert_within_bound(run(layer, both, emulate=target), layer(both))
    [problem] = quantisations
    assert problem.activation == name and problem.keep_value and problem.factor is not None


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_flattening_heads_makes_no_copy(quantisations, shuffle, dynamic):
    def layer(x):
        return rocmfx.quantize_mxfp4(x.transpose(1, 2).contiguous().flatten(2), shuffle=shuffle)

    x = random(2, 3, 5, 96)
    assert same_bytes(run(layer, x, dynamic=dynamic), layer(x))
    assert quantisations[0].x.data_ptr() == x.data_ptr()


def test_a_norm_over_each_head_then_a_flatten(quantisations):
    def layer(x, w):
        return rocmfx.quantize_mxfp4(llama(x, w).flatten(1), shuffle=True)

    inputs = random(5, 3, 64), random(64)
    assert_within_bound(run(layer, *inputs), layer(*inputs))
    assert (quantisations[0].width, quantisations[0].eps) == (192, 1e-5)


def test_symbolic_sizes_and_eps_still_fuse(quantisations):
    def layer(x, residual, w, eps):
        total = x + residual
        return *rocmfx.quantize_mxfp4(F.rms_norm(total, w.shape, w, eps).flatten(0, 1)), total

    fused = compiled(layer, dynamic=True)
    for rows in (3, 11):
        inputs = random(2, rows, 128), random(2, rows, 128), random(128), 0.5
        assert_within_bound(fused(*inputs), layer(*inputs))
    assert len(applied("mxfp4_quant")) == 1 and all(x.residual is not None for x in quantisations)


def test_two_modes_share_one_norm(quantisations):
    def layer(x, w):
        normed = llama(x, w)
        return *rocmfx.quantize_mxfp4(normed), *rocmfx.quantize_mxfp4(normed, "floor")

    inputs = random(5, 128), random(128)
    assert_within_bound(run(layer, *inputs), layer(*inputs))
    assert [problem.is_fused for problem in quantisations] == [True, False]


def _scaled(x, statistic):
    return x * torch.rsqrt(statistic + 1e-6)


def _written_to(x, y, w):
    total = x + y
    scale = torch.rsqrt(total.pow(2).mean(-1, keepdim=True) + 1e-6)
    total.mul_(2)
    return total * scale


NOT_NORMS = {
    "other axis": lambda x, y, w: _scaled(x, x.pow(2).mean(0, keepdim=True)),
    "no keepdim": lambda x, y, w: _scaled(x, x.pow(2).mean(-1)),
    "other tensor": lambda x, y, w: _scaled(x, y.pow(2).mean(-1, keepdim=True)),
    "other power": lambda x, y, w: _scaled(x, x.pow(4).mean(-1, keepdim=True)),
    "two axes": lambda x, y, w: F.rms_norm(x, x.shape),
    "weight by row": lambda x, y, w: F.rms_norm(x, w.shape) * w[:, None],
    "broadcast gate": lambda x, y, w: F.silu(x) * w,
    "written to": _written_to,
}


@pytest.mark.parametrize("producer", NOT_NORMS.values(), ids=NOT_NORMS)
def test_a_near_miss_is_quantised_unfused(quantisations, producer):
    def layer(x, y, w):
        return rocmfx.quantize_mxfp4(producer(x, y, w))

    inputs = [random(*shape, dtype=torch.float32) for shape in ((64, 64), (64, 64), (64,))]
    assert same_bytes(run(layer, *inputs), layer(*inputs))
    assert not quantisations[0].is_fused


@pytest.mark.parametrize("add", [lambda x, y: torch.add(x, y, alpha=2), lambda x, y: x + y[0]])
def test_another_sum_stays_outside_the_norm(quantisations, add):
    def layer(x, y, w):
        return rocmfx.quantize_mxfp4(llama(add(x, y), w))

    inputs = random(8, 64), random(8, 64), random(64)
    assert_within_bound(run(layer, *inputs), layer(*inputs))
    assert quantisations[0].eps and quantisations[0].residual is None


def test_a_row_too_long_for_registers_is_quantised_unfused(quantisations):
    def layer(x):
        return rocmfx.quantize_mxfp4(F.rms_norm(x, x.shape[-1:]))

    x = random(1, producing.LONGEST_ROW + 32)
    assert same_bytes(run(layer, x), layer(x)) and not quantisations[0].is_fused


def test_the_fused_graph_runs_under_inductor():
    def layer(x, residual, w):
        total = x + residual
        return *rocmfx.quantize_mxfp4(llama(total, w)), total

    inputs = random(5, 128), random(5, 128), random(128)
    assert_within_bound(run(layer, *inputs, with_inductor=True), layer(*inputs))
    assert applied("mxfp4_quant") == ["triton.mxfp4_quant"]


@pytest.mark.gpu
@pytest.mark.parametrize("producer", [llama, gemma, lambda x, w: F.silu(x) * x.flip(0)])
def test_the_bound_holds_on_a_gpu(quantisations, producer):
    def layer(x, residual, w):
        total = x + residual
        return *rocmfx.quantize_mxfp4(producer(total, w)), total

    inputs = [random(*shape).cuda() for shape in ((132, 5120), (132, 5120), (5120,))]
    assert_within_bound(run(layer, *inputs, emulate=None), layer(*inputs))
    assert quantisations[0].is_fused
