"""`quantize_mxfp4` and `dequantize_mxfp4`, in eager and through the kernels."""

import math
import random
import subprocess
import sys

import pytest
import torch

import rocmfx
from rocmfx.kernels.mxfp4_quant import OPERATION
from rocmfx.kernels.mxfp4_quant.reference import shuffle_scales
from rocmfx.problems.mxfp4_quant import Mxfp4Quant
from tests.mxfp4.support import MODES, by_definition, every_value, same_bytes, values_of, vector
from tests.support import OUR_PROVIDERS, applied, compiled, poisoned, refused, solve

KERNELS = {kernel.name: kernel for kernel in OPERATION.kernels}
PLACES = {
    "gfx942": "triton.mxfp4_quant",
    "gfx950": "triton.mxfp4_quant",
    "gfx1250": "gluon.mxfp4_quant",
    "gfx1201": "triton.mxfp4_quant",
}


@pytest.fixture(params=["eager", *PLACES, pytest.param("cuda", marks=pytest.mark.gpu)])
def quantize(request):
    """Each implementation, on poisoned outputs."""

    def run(x, mode="even", shuffle=False):
        if request.param in ("eager", "cuda"):
            with poisoned():
                x = x.cuda() if request.param == "cuda" else x
                return tuple(y.cpu() for y in rocmfx.quantize_mxfp4(x, mode, shuffle))
        problem = Mxfp4Quant(x, x.shape[-1], x.dtype, mode, shuffle)
        kernel = KERNELS[PLACES[request.param]]
        tile = (256, 1024, 4) if x.numel() > 2**18 else None  # few programs interpret faster
        codes, scales = solve(kernel, problem, request.param, tile)
        return codes.view(*x.shape[:-1], -1), scales if shuffle else scales.view(*x.shape[:-1], -1)

    return run


@pytest.mark.parametrize("case", range(7))
def test_aiters_vectors_in_eager(case):
    given = vector(f"quant/{case}")
    assert same_bytes(rocmfx.quantize_mxfp4(given["x"]), (given["codes"], given["scales"]))


@pytest.mark.parametrize("target", PLACES)
def test_aiters_vectors_under_emulation(target):
    cases = [vector(f"quant/{case}") for case in range(7)]
    run = compiled(
        lambda xs: [rocmfx.quantize_mxfp4(x) for x in xs], emulate=target, providers=OUR_PROVIDERS
    )
    for got, given in zip(run([given["x"] for given in cases]), cases):
        assert same_bytes(got, (given["codes"], given["scales"]))
    assert applied("mxfp4_quant") == [PLACES[target]] * 7


@pytest.mark.parametrize(
    ("dtype", "mode"), [*((torch.bfloat16, x) for x in MODES), (torch.float16, "even")]
)
def test_every_16_bit_value(quantize, dtype, mode):
    x = every_value(dtype)
    assert same_bytes(quantize(x, mode), _expected(dtype, mode))


_KNOWN = {}


def _expected(dtype, mode):
    if (dtype, mode) not in _KNOWN:
        _KNOWN[dtype, mode] = by_definition(every_value(dtype), mode)
    return _KNOWN[dtype, mode]


def test_ties_go_to_the_even_code(quantize):
    x = torch.zeros(1, 32, dtype=torch.bfloat16)
    x[0, :9] = torch.tensor([6, 0.25, 0.75, -1.25, 1.75, 2.5, 3.5, -5, 0.2578125])
    decoded = rocmfx.dequantize_mxfp4(*quantize(x), torch.float32)
    assert decoded[0, :9].tolist() == [6, 0, 1, -1, 2, 2, 4, -4, 0.5]


@pytest.mark.parametrize("mode", MODES)
def test_nan_spoils_its_own_block_and_infinity_survives(quantize, mode):
    x = torch.full((1, 128), 6.0)
    x[0, 5], x[0, 40], x[0, 41], x[0, 70] = math.nan, math.inf, -math.inf, -math.nan
    codes, scales = quantize(x, mode)
    assert scales.tolist() == [[255, 253, 255, 127]]
    assert not codes[0, :16].any()
    decoded = rocmfx.dequantize_mxfp4(codes, scales, torch.bfloat16).view(4, 32)
    assert decoded[0].isnan().all() and decoded[2].isnan().all() and (decoded[3] == 6).all()
    assert decoded[1].tolist() == [0] * 8 + [math.inf, -math.inf] + [0] * 22


@pytest.mark.parametrize("case", range(3))
def test_shuffled_scales_have_aiters_layout_and_written_padding(quantize, case):
    given = vector(f"scale_shuffle/{case}")
    assert torch.equal(shuffle_scales(given["scales"]), given["out"].where(given["valid"], 127))
    scales = given["scales"].clamp(1, 250)
    x = (4 * 2.0 ** (scales.double() - 127)).float().repeat_interleave(32, -1)
    assert torch.equal(quantize(x, shuffle=True)[1], shuffle_scales(scales))


@pytest.mark.parametrize("seed", range(12))
def test_any_leading_shape_and_strides(seed):
    draw = random.Random(seed)
    shape = [
        *(draw.randint(1, 5) for _ in range(draw.randint(0, 3))),
        32 * draw.choice([1, 3, 9, 40]),
    ]
    order = draw.sample(range(len(shape)), len(shape))
    dtype = draw.choice([torch.float16, torch.bfloat16, torch.float32])
    room = (
        torch.randn([2 * shape[axis] + 1 for axis in order])
        .mul(10 ** draw.uniform(-3, 3))
        .to(dtype)
    )
    x = room.permute([order.index(axis) for axis in range(len(shape))])
    x = x[tuple(slice(1, None, 2) if draw.random() < 0.5 else slice(size) for size in shape)]
    mode, target = draw.choice(MODES), draw.choice(list(PLACES))
    wanted = by_definition(x, mode)
    assert same_bytes(rocmfx.quantize_mxfp4(x, mode), wanted)
    assert same_bytes(compiled(lambda x: rocmfx.quantize_mxfp4(x, mode), emulate=target)(x), wanted)
    assert len(applied("mxfp4_quant")) == 1


def test_offsets_past_32_bits():
    x = torch.empty(2**31 + 64, dtype=torch.bfloat16).as_strided((3, 64), (2**30, 1))
    x.copy_(torch.randn(3, 64))
    got = solve(KERNELS["triton.mxfp4_quant"], Mxfp4Quant(x, 64, x.dtype), "gfx942")
    assert same_bytes(got, by_definition(x, "even"))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_every_code_under_every_scale_dequantises_exactly(dtype):
    codes = torch.arange(256, dtype=torch.uint8).repeat(255, 1)
    scales = torch.arange(255, dtype=torch.uint8)[:, None].repeat(1, 16)
    wanted = values_of(codes, scales).to(dtype)
    assert same_bytes([rocmfx.dequantize_mxfp4(codes, scales, dtype)], [wanted])
    typed = codes.view(torch.float4_e2m1fn_x2), scales.view(torch.float8_e8m0fnu)
    assert same_bytes([rocmfx.dequantize_mxfp4(*typed, dtype)], [wanted])


@pytest.mark.parametrize("shape", [(0, 64), (3, 0, 32), (4, 0)])
@pytest.mark.parametrize("shuffle", [False, True])
def test_empty_inputs_launch_nothing(monkeypatch, shape, shuffle):
    monkeypatch.setattr("rocmfx._triton.launch", lambda *args, **kwargs: pytest.fail("launched"))
    x = torch.empty(shape)
    eager = rocmfx.quantize_mxfp4(x, shuffle=shuffle)
    assert eager[0].shape == (*shape[:-1], shape[-1] // 2)
    assert same_bytes(compiled(lambda x: rocmfx.quantize_mxfp4(x, shuffle=shuffle))(x), eager)
    assert shuffle or rocmfx.dequantize_mxfp4(*eager, torch.float16).shape == shape


def _bytes(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rocmfx.quantize_mxfp4(torch.ones(2, 40)), "K=40 is not a multiple of 32"),
        (lambda: compiled(lambda x: rocmfx.quantize_mxfp4(x))(torch.ones(2, 40)), "K=40"),
        (lambda: rocmfx.quantize_mxfp4(torch.ones(32), "ceil"), "'ceil'.*rceil"),
        (lambda: rocmfx.quantize_mxfp4(torch.ones(32).long()), "int64"),
        (lambda: rocmfx.quantize_mxfp4(torch.tensor(1.0)), "no dimensions"),
        (
            lambda: rocmfx.dequantize_mxfp4(_bytes(2, 32), _bytes(2, 3), torch.half),
            r"\[2, 2\], not \[2, 3\]",
        ),
        (lambda: rocmfx.dequantize_mxfp4(_bytes(2, 20), _bytes(2, 1), torch.half), "K=40"),
        (lambda: rocmfx.dequantize_mxfp4(torch.ones(16), _bytes(1), torch.half), "float32"),
        (lambda: rocmfx.dequantize_mxfp4(_bytes(16), _bytes(1), torch.int32), "int32"),
    ],
)
def test_bad_input_is_a_value_error_with_the_numbers(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("shuffle", [False, True])
def test_one_compile_serves_all_sizes(shuffle):
    run = compiled(lambda x: rocmfx.quantize_mxfp4(x.flatten(0, 1), shuffle=shuffle), dynamic=True)
    for shape in ((2, 3, 64), (5, 7, 96)):
        x = torch.randn(shape)
        assert same_bytes(run(x), rocmfx.quantize_mxfp4(x.flatten(0, 1), shuffle=shuffle))
    assert len(applied("mxfp4_quant")) == 1


@pytest.mark.parametrize("wanted", [0, 1])
def test_either_result_may_go_unused(wanted):
    x = torch.randn(3, 64)
    got = compiled(lambda x: rocmfx.quantize_mxfp4(x)[wanted])(x)
    assert torch.equal(got, by_definition(x, "even")[wanted]) and applied("mxfp4_quant")


def test_without_a_gpu_the_report_says_why():
    x = torch.randn(3, 64)
    assert same_bytes(
        compiled(lambda x: rocmfx.quantize_mxfp4(x), emulate=None)(x), by_definition(x, "even")
    )
    assert "not on a GPU" in refused("mxfp4_quant")[0]


def test_inductor_compiles_it_whole_on_first_use():
    """Nothing of rocmfx's is loaded until Dynamo meets the name."""
    script = """if True:
        import torch, rocmfx
        def round_trip(x):
            codes, scales = rocmfx.quantize_mxfp4(x, "rceil")
            return codes, scales, rocmfx.dequantize_mxfp4(codes, scales, x.dtype)
        x = torch.randn(5, 96).bfloat16()
        assert all(map(torch.equal, torch.compile(round_trip, fullgraph=True)(x), round_trip(x)))
    """
    subprocess.run([sys.executable, "-c", script], check=True)
