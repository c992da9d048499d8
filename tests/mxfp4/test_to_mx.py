"""torchao's `to_mx`, recognised in a graph."""

import math

import pytest
import torch
import torch.nn.functional as F
from torchao.prototype.mx_formats import mx_tensor
from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode, to_mx

from tests.mxfp4.support import MODES, every_value, same_bytes
from tests.support import applied, compiled, refused

FP4 = torch.float4_e2m1fn_x2


def _hard_fp32():
    """Maxima a few ulps either side of each mode's threshold, at every size, and infinities."""
    exponents = torch.arange(0, 255, dtype=torch.int32)[:, None, None] << 23
    mantissas = torch.tensor([0x100, 0x400000, 0x600000], dtype=torch.int32)[:, None]
    ulps = torch.tensor([-1, 0, 1, 2, 3, 5, 7, 11, 19, 29, 37, 67, 131], dtype=torch.int32)
    peaks = (exponents + mantissas + ulps).view(torch.float32).flatten()
    x = peaks[:, None] * torch.linspace(1, -1, 32)
    x[-1, 3] = math.inf
    return F.pad(x, (0, 0, 0, -len(x) % 32)).view(-1, 1024)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("make", "target"),
    [(_hard_fp32, "gfx950"), (lambda: every_value(torch.bfloat16)[::3].contiguous(), "gfx1250")],
)
def test_it_gives_torchaos_bytes_and_dtypes(make, target, mode):
    def quantize(x):
        return to_mx(x, FP4, 32, ScaleCalculationMode[mode.upper()])

    x = make()
    assert same_bytes(compiled(quantize, emulate=target)(x), quantize(x))
    assert len(applied("mxfp4_quant")) == 1


@pytest.mark.parametrize("mode", MODES)
def test_a_nan_block_gets_torchaos_scale(mode):
    def quantize(x):
        return to_mx(x, FP4, 32, ScaleCalculationMode[mode.upper()])

    x = torch.randn(2, 64)
    x[0, 7] = math.nan
    (scales, codes), wanted = compiled(quantize)(x), quantize(x)
    assert same_bytes([scales, codes.flatten()[16:]], [wanted[0], wanted[1].flatten()[16:]])


@pytest.mark.parametrize("dynamic", [False, True])
def test_it_fuses_and_leaves_none_of_its_ops(dynamic, tmp_path):
    def layer(x, residual, w):
        total = x + residual
        return *to_mx(
            F.rms_norm(total, w.shape, w, 1e-5), FP4, 32, ScaleCalculationMode.EVEN
        ), total

    run = compiled(layer, dynamic=dynamic, dump_dir=tmp_path)
    for rows in (5, 9) if dynamic else (5,):
        inputs = [
            torch.randn(shape).bfloat16() for shape in ((2, rows, 128), (2, rows, 128), (128,))
        ]
        assert same_bytes(run(*inputs), layer(*inputs))
    assert len(applied("mxfp4_quant")) == 1
    after = min(tmp_path.rglob("*mxfp4_quant*after*.py")).read_text()
    assert not any(f"aten.{op}" in after for op in ("amax", "rms_norm", "where", "index_put"))


def test_two_calls_on_one_tensor_and_swizzled_scales():
    def both(x):
        first = MXTensor.to_mx(x, FP4, 32, is_swizzled_scales=True)
        return (
            first.qdata,
            first.scale,
            *to_mx(x, FP4, 32),
            *to_mx(x, FP4, 32, ScaleCalculationMode.RCEIL),
        )

    x = torch.randn(5, 96).bfloat16()
    assert same_bytes(compiled(both)(x), both(x))
    assert len(applied("mxfp4_quant")) == 3


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ((FP4, 16), "16 elements"),
        ((FP4, 32, ScaleCalculationMode.CEIL), "FLOOR, RCEIL or EVEN"),
        ((torch.float8_e4m3fn, 32), "for FP4"),
    ],
)
def test_other_formats_are_left_alone(arguments, reason):
    x = torch.randn(5, 96).bfloat16()
    untouched = torch.compile(lambda x: to_mx(x, *arguments), backend="eager")
    assert same_bytes(compiled(lambda x: to_mx(x, *arguments))(x), untouched(x))
    assert not applied("mxfp4_quant") and reason in refused("mxfp4_quant")[0]


def test_a_version_with_other_bytes_is_left_alone(monkeypatch):
    def swapping_nibbles(*arguments):  # as torchao did before 0.15
        scales, codes = to_mx(*arguments)
        return scales, codes >> 4 | codes << 4

    monkeypatch.setattr(mx_tensor, "to_mx", swapping_nibbles)
    x = torch.randn(5, 96).bfloat16()
    assert same_bytes(
        compiled(lambda x: swapping_nibbles(x, FP4, 32))(x), swapping_nibbles(x, FP4, 32)
    )
    assert not applied("mxfp4_quant") and "is not recognised" in refused("mxfp4_quant")[0]


def test_an_unrelated_maximum_gets_no_decision():
    compiled(lambda x: x.reshape(-1, 32).abs().amax(-1))(torch.randn(5, 96))
    assert not applied("mxfp4_quant") and not refused("mxfp4_quant")


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_every_bf16_value_on_a_gpu(mode):
    def quantize(x):
        return to_mx(x, FP4, 32, ScaleCalculationMode[mode.upper()])

    x = every_value(torch.bfloat16)
    assert same_bytes(compiled(quantize, emulate=None)(x.cuda()), quantize(x))
    assert len(applied("mxfp4_quant")) == 1
