"""aiter's 8-bit GEMMs, against the stand-in."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import rocmfx
from rocmfx import targets
from rocmfx.checks import verify
from rocmfx.kernels import codes
from rocmfx.kernels.linear import aiter_hipblaslt
from rocmfx.kernels.linear_8bit import OPERATION, aiter_gemms, aiter_kernel
from rocmfx.kernels.linear_8bit.examples import (
    BLOCKS,
    E4M3,
    FNUZ,
    INT8,
    TENSOR,
    random_codes,
    random_linear_8bit,
)
from rocmfx.kernels.linear_8bit.reference import reference
from rocmfx.problems.linear_8bit import Linear8bit, Weight8bit
from tests.support import applied, assert_as_accurate, compiled, in_float64, normal, refused, solve

BY_ROW, HIPB, BY_BLOCK, INTEGER = aiter_kernel.KERNELS
CPU, META, BF16, E5M2 = torch.device("cpu"), torch.device("meta"), torch.bfloat16, torch.float8_e5m2
CASES = [(HIPB, "gfx942")]
CASES += [(x, name) for x in (BY_ROW, BY_BLOCK, INTEGER) for name in ("gfx942", "gfx950")]


def each(cases):
    names = [f"{kernel.name}-{target}" for kernel, target in cases]
    return pytest.mark.parametrize(("kernel", "target"), cases, ids=names, indirect=["target"])


@pytest.fixture
def target(request, aiter, monkeypatch):
    monkeypatch.setenv("GPU_ARCHS", name := getattr(request, "param", "gfx942"))
    return targets.named(name)


def problem(kernel, rows=5, widths=(256,), depth=512, device=CPU, **named):
    format = named.setdefault("format", INT8 if kernel is INTEGER else E4M3)
    named = {"x_format": format, "block": kernel.block} | named
    return random_linear_8bit(device, rows, widths, depth, **named)


def stored_bytes(given):
    return [
        torch.tensor([], dtype=torch.uint8).set_(x.untyped_storage()).clone()
        for x in given.tensors()
    ]


def check(kernel, given, target):
    before = stored_bytes(given)
    results, truths = solve(kernel, given, target), reference(given.map(in_float64))
    for got, plain, truth in zip(results, reference(given), truths, strict=True):
        assert_as_accurate(got.contiguous(), plain, truth)
    assert all(map(torch.equal, before, stored_bytes(given)))


@each(CASES)
def test_results_match_float64(kernel, target):
    half = BF16 if kernel is HIPB else torch.float16
    check(kernel, problem(kernel, 1, bias=True, activation="gelu"), target)
    check(kernel, problem(kernel, 7, (128, 128), activation="silu", gated=True), target)
    merged = problem(kernel, 70, (256, 128, 64), 1536, bias=True, dtype=half)
    biases = None, merged.biases[1].float(), merged.biases[2]
    check(kernel, replace(merged, biases=biases), target)


@each(CASES)
def test_all_256_codes(kernel, target):
    """As weights and as inputs. Each is alone in its row, so a NaN spoils no other."""
    for format in [INT8] if kernel is INTEGER else [E4M3, FNUZ][: 1 + (target.name == "gfx942")]:
        every = torch.arange(256).to(torch.uint8)
        raw, ones = nn.functional.pad(every.diag(), (0, 256)), torch.ones(256, 512).to(format)
        given, wanted = problem(kernel, 256, format=format), every.view(format).float() / 4
        for pair, axis in (((ones, raw.view(format)), 0), ((raw.view(format), ones), 1)):
            x, weight = (
                Weight8bit(matrix, torch.full_like(like.scales, 0.5), like.block)
                for matrix, like in zip(pair, (given.x, *given.weights))
            )
            (got,) = solve(kernel, Linear8bit(x, (weight,), (None,), BF16), target)
            got = got.select(axis, 3).float()
            torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def transposed(tensor):
    return tensor.T.contiguous().T if tensor.dim() == 2 else tensor.repeat_interleave(2)[::2]


def misaligned(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def with_narrow_scales(tensor):
    return tensor.bfloat16() if tensor.dtype == torch.float32 else tensor


@each(CASES[:2] + CASES[4::2])
@pytest.mark.parametrize("change", [transposed, misaligned, with_narrow_scales])
def test_operands_are_laid_out_as_it_reads_them(kernel, target, change):
    check(kernel, problem(kernel, bias=True).map(change), target)


@each(CASES[:2] + CASES[4::2])
def test_scales_that_cover_several_rows_are_repeated(kernel, target):
    for block in [BLOCKS] if kernel is BY_BLOCK else [TENSOR, (96, 0)]:
        given = problem(kernel, block=block)
        x = random_codes(CPU, (5, 512), given.x.codes.dtype, TENSOR)
        check(kernel, replace(given, x=x), target)


@each(CASES)
def test_no_pack_is_wider_than_its_weight_and_int8_needs_none(kernel, target):
    packs = kernel.pack(problem(kernel, widths=(256, 128), device=META), target)
    assert [x.nbytes for x in packs[:1]] == ([] if kernel is INTEGER else [384 * 512])
    assert sum(x.nbytes for x in packs[1:]) <= 384 * 4


@each(CASES[1::2])
@pytest.mark.parametrize(("rows", "calls"), [(0, 0), (256, 1), (513, 3)])
def test_no_rows_are_skipped_and_many_are_split(kernel, target, aiter, monkeypatch, rows, calls):
    monkeypatch.setattr(aiter_gemms, "ADDRESSABLE_BYTES", 2**18 + 1)
    monkeypatch.setattr(aiter.ops.gemm_8bit, "OFFSET_LIMIT", 2**18 + 1)
    check(kernel, problem(kernel, rows), target)
    assert len(aiter.calls) == calls


@pytest.mark.parametrize(("depth", "step"), [(192, 256), (640, 128), (1664, 64), (2048, 64)])
def test_a_shape_that_is_taken_suits_the_tile_for_any_rows(target, depth, step):
    assert "not a multiple" in BY_ROW.refusal(problem(BY_ROW, 1, [step * 3 // 2], depth), target)
    for rows in (1, 130, 257):
        check(BY_ROW, problem(BY_ROW, rows, [step], depth), target)


def test_only_composable_kernels_rows_of_the_tuned_table_are_followed(target, aiter):
    library = aiter.ops.gemm_8bit
    library.tuned[1, 256, 512] = {"libtype": "ck", "kernelName": "16x64"}
    library.tuned[2, 256, 512] = {"libtype": "asm", "kernelName": "splits K"}
    for rows in (1, 2, 3):
        check(BY_BLOCK, problem(BY_BLOCK, rows), target)
    assert library.names_used == ["16x64", "", ""]


def test_without_hipblaslts_workspace_the_pack_still_serves(target, aiter, monkeypatch):
    check(HIPB, problem(HIPB, 0), target)
    monkeypatch.setattr(aiter_hipblaslt.extension, "why_unavailable", lambda device: "no room")
    check(HIPB, problem(HIPB, bias=True), target)
    assert not aiter.calls


@pytest.mark.parametrize(
    ("kernel", "name", "named", "reason"),
    [
        *(
            (x, "gfx942", {"x_format": None}, "round the 16-bit input")
            for x in aiter_kernel.KERNELS
        ),
        (BY_ROW, "gfx1250", {}, "not gfx1250"),
        (BY_ROW, "gfx950", {"format": FNUZ}, "takes e4m3fn, not e4m3fnuz"),
        (BY_ROW, "gfx942", {"x_format": E5M2}, "not e5m2"),
        (BY_ROW, "gfx942", {"block": BLOCKS}, "blocks of K"),
        (BY_ROW, "gfx942", {"dtype": torch.float32}, "not fp32"),
        (BY_ROW, "gfx942", {"depth": 128}, "under 192"),
        (BY_ROW, "gfx942", {"depth": 576}, "K=576 is not a multiple of 128"),
        (BY_ROW, "gfx942", {"widths": [2**18], "depth": 2**13}, "2 GiB"),
        (BY_ROW, "gfx942", {"widths": [0]}, "empty"),
        (HIPB, "gfx950", {}, "not gfx950"),
        (HIPB, "gfx942", {"dtype": torch.float16}, "only gives bf16"),
        (BY_BLOCK, "gfx942", {"block": (1, 128)}, "128 x 128"),
        (BY_BLOCK, "gfx942", {"block": (64, 64)}, "128 x 128"),
        (BY_BLOCK, "gfx942", {"depth": 320}, "K=320 is not a multiple of 128"),
        (BY_BLOCK, "gfx942", {"widths": [192, 128]}, "span two"),
        (INTEGER, "gfx942", {"x_format": E4M3}, "takes int8, not e4m3fn"),
        (INTEGER, "gfx942", {"widths": [24, 8]}, "N=24 is not a multiple of 16"),
        (INTEGER, "gfx942", {"depth": 2**17}, "overflow"),
    ],
)
def test_what_the_real_library_would_get_wrong_is_refused(kernel, name, named, reason):
    assert reason in kernel.refusal(problem(kernel, device=META, **named), targets.named(name))


def test_only_hipblaslt_is_left_without_composable_kernel(target, monkeypatch):
    monkeypatch.setenv("ENABLE_CK", "0")
    assert [x for x in aiter_kernel.KERNELS if not x.refusal(problem(x), target)] == [HIPB]


@each(CASES[::2])
def test_its_probe_builds_what_a_site_calls(kernel, target, aiter):
    (variant,) = kernel.variants(given := problem(kernel), target, is_tuned=True)
    verify.verify_variant(kernel, variant, target, CPU)
    probed = set(aiter.jit.built)
    solve(kernel, given, target)
    assert aiter.jit.built == probed != set()


class Layer(nn.Module):
    """It holds codes, and dequantises them in the graph. So it does an input that has scales."""

    def __init__(self, weight):
        super().__init__()
        self.block = weight.block
        self.register_buffer("codes", weight.codes)
        self.register_buffer("scales", weight.scales)

    def forward(self, x, x_scales=None, dtype=BF16):
        if x_scales is not None:
            x = codes.dequantize(Weight8bit(x, x_scales, (1, self.block[1])), dtype)
        weight = codes.dequantize(Weight8bit(self.codes, self.scales, self.block), dtype)
        return nn.functional.linear(x.to(dtype), weight)


def check_layer(layer, run, *args):
    assert_as_accurate(run(*args), layer(*args), layer(*args, dtype=torch.float64))


@each([(BY_ROW, "gfx942"), (BY_BLOCK, "gfx942"), (INTEGER, "gfx950")])
def test_a_compiled_layer_takes_it_for_any_rows_and_follows_its_weight(kernel, target, aiter):
    layer = Layer(*problem(kernel).weights)
    run = compiled(layer, emulate=target.name, dynamic=None)
    for rows in (5, 9, 3):
        check_layer(layer, run, *problem(kernel, rows).x.tensors())
        layer.load_state_dict(Layer(*problem(kernel).weights).state_dict())
    assert applied("linear_8bit") == [kernel.name] * 2 and len(aiter.calls) == 3
    packed = 0 if kernel is INTEGER else layer.codes.nbytes + layer.scales.nbytes
    assert rocmfx.report().decisions[0].packed_bytes == packed


@pytest.mark.parametrize(
    ("options", "reason"),
    [({"select": "heuristic"}, "timed as the fastest"), ({"max_packed_bytes": 9}, "does not fit")],
)
def test_it_needs_a_timing_and_room_for_its_pack(target, aiter, options, reason):
    given = problem(BY_ROW, 2, [1024], 1024)
    layer = Layer(*given.weights)
    check_layer(
        layer, compiled(layer, providers="aiter", linear=False, **options), *given.x.tensors()
    )
    assert reason in refused("linear_8bit")[0] and set(aiter.calls) <= {"hipb_create_extension"}


def test_a_product_that_pytorch_lacks_still_keeps_to_the_budget(target):
    given = problem(BY_ROW, 2)
    layer = Layer(*given.weights)

    def product(x, scales):
        return torch._scaled_mm(x, layer.codes.T, scales, layer.scales.T, out_dtype=BF16)

    got = compiled(product, max_packed_bytes=9, select="heuristic")(*given.x.tensors())
    assert_as_accurate(got, *reference(given), *reference(given.map(in_float64)))
    assert applied("linear_8bit") == ["triton.linear_8bit"]
    assert "does not fit" in rocmfx.report().decisions[0].reason


def test_a_weight_only_layer_never_reaches_it(target, aiter):
    layer = Layer(*problem(BY_ROW).weights)
    check_layer(layer, compiled(layer, providers="aiter", linear=False), normal(5, 512))
    assert "round the 16-bit input" in refused("linear_8bit")[0] and not aiter.calls


@pytest.mark.parametrize(
    ("scheme", "select", "is_taken"),
    [
        ("fp8_w8a8", "measure", True),
        ("fp8_w8a8", "heuristic", False),
        ("fp8_w8a16", "measure", False),
    ],
)
def test_the_quantize_option_takes_it_only_by_timing(target, stopwatch, scheme, select, is_taken):
    stopwatch.times = lambda: 50.0 * stopwatch.count
    layer, x = nn.Linear(512, 128, dtype=BF16), normal(5, 512)
    got = compiled(layer, quantize=scheme, select=select, providers=["aiter", "aten"])(x)
    assert applied("linear_8bit") == [BY_ROW.name if is_taken else "aten.linear_8bit"]
    given = Linear8bit(x, (layer.weight,), (layer.bias,), BF16, quantizes_x=scheme == "fp8_w8a8")
    assert OPERATION.expected(given)[0].miss(got) is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"XQ": torch.ones(2, 512).to(E4M3)}, "own FP8"),
        ({"XQ": torch.ones(512, 2).to(FNUZ).T}, "ignores strides"),
        ({"x_scale": torch.ones(1, 1)}, "bare pointer"),
        ({"w_scale": torch.ones(128, 1).bfloat16()}, "read this as"),
        ({"splitK": 1}, "no fixed order"),
    ],
)
def test_the_stand_in_refuses_silent_mistakes(target, aiter, change, message):
    given = {"XQ": torch.ones(2, 512).to(FNUZ), "WQ": torch.ones(128, 512).to(FNUZ)}
    given |= {"x_scale": torch.ones(2, 1), "w_scale": torch.ones(128, 1), "Out": normal(2, 128)}
    assert aiter.gemm_a8w8_bpreshuffle_ck(**given).eq(512).all()
    with pytest.raises(RuntimeError, match=message):
        aiter.gemm_a8w8_bpreshuffle_ck(**given | change)
