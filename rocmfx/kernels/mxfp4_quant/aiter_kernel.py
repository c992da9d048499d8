"""aiter's Triton quantisers, where they give what the graph asked for.

They know only mode `even`, and the fused one rounds nothing on the way, so it serves only a graph
that stays in fp32. Both give a block with a NaN a finite scale, which is mended afterwards. In a
block that is not finite their other bytes differ from ours, and decode to the same NaN or infinity.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from rocmfx import _torch
from rocmfx.kernels import aiter_base, aiter_library, producing
from rocmfx.kernels.base import Tensors, Tile, dtype_name
from rocmfx.kernels.mxfp4_quant import launching, reference
from rocmfx.kernels.ops import opaque
from rocmfx.problems.mxfp4_quant import BLOCK, Mxfp4Quant
from rocmfx.targets import Target

_ARCHITECTURES = ("gfx950", "gfx1250")
_PLAIN = "ops.triton.quant.dynamic_mxfp4_quant"
_FUSED = "ops.triton.quant.fused_rms_mxfp4_quant"


def _bytes(x: Tensor, per: int) -> Tensor:
    return x.new_empty((x.shape[0], x.shape[1] // per), dtype=torch.uint8)


def _fake_plain(x: Tensor) -> tuple[Tensor, Tensor]:
    return _bytes(x, 2), x.new_empty((x.shape[1] // BLOCK, x.shape[0]), dtype=torch.uint8)


@opaque("aiter_mxfp4_quant", _fake_plain)
def _plain(x: Tensor) -> tuple[Tensor, Tensor]:
    """The scales come transposed, as aiter stores them."""
    if not x.numel():
        return _fake_plain(x)
    codes, scales = aiter_library.function(_PLAIN)(x=x)
    return codes, scales.t().contiguous()


def _fake_fused(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, keep_value: bool
) -> list[Tensor]:
    kept = [x.new_empty(x.shape) for wanted in (residual is not None, keep_value) if wanted]
    return [_bytes(x, 2), _bytes(x, BLOCK), *kept]


@opaque("aiter_rms_mxfp4_quant", _fake_fused)
def _fused(
    x: Tensor, weight: Tensor, eps: float, residual: Tensor | None, keep_value: bool
) -> list[Tensor]:
    if not x.numel():
        return _fake_fused(x, weight, eps, residual, keep_value)
    aiter_base.check_size(x, residual)
    pair, value, _, total = aiter_library.function(_FUSED)(
        x1=x, x1_weight=weight, x1_epsilon=eps, res1=residual, output_unquantized_inp1=keep_value
    )
    return [output for output in (*pair, total, value) if output is not None]


@dataclass(frozen=True)
class _Variant(aiter_base.Variant[Mxfp4Quant]):
    """What Triton compiles a quantiser for, besides the number of rows."""

    dtype: torch.dtype
    depth: int
    weight_dtype: torch.dtype | None
    """Of the norm's weight. None where there is no norm."""
    residual_dtype: torch.dtype | None
    keeps_value: bool

    def __str__(self) -> str:
        extras = ["a residual"] * (self.residual_dtype is not None)
        extras += ["the norm's result kept"] * self.keeps_value
        return ", ".join([dtype_name(self.dtype), f"K={self.depth}", *extras])

    def cases(self, device: torch.device) -> Iterator[tuple[Mxfp4Quant, Tile]]:
        def normal(dtype: torch.dtype | None, *shape: int) -> Tensor | None:
            return None if dtype is None else torch.randn(shape, dtype=dtype, device=device)

        for rows in (n for n in aiter_base.ROW_COUNTS if n == 1 or n * self.depth <= 2**23):
            problem = Mxfp4Quant(
                x=torch.randn(rows, self.depth, dtype=self.dtype, device=device),
                width=self.depth,
                dtype=torch.float32,
                residual=normal(self.residual_dtype, rows, self.depth),
                eps=None if self.weight_dtype is None else 1e-6,
                factor=normal(self.weight_dtype, self.depth),
                keep_total=None if self.residual_dtype is None else self.dtype,
                keep_value=self.dtype if self.keeps_value else None,
            )
            yield problem, ()


class _AiterQuantizer(aiter_base.AiterKernel[Mxfp4Quant]):
    def refusal(self, problem: Mxfp4Quant, target: Target) -> str | None:
        if target.name not in _ARCHITECTURES:
            return f"aiter supports MXFP4 on {' and '.join(_ARCHITECTURES)}, not {target.name}"
        if problem.scale_mode != "even":
            return f"aiter's quantisers use scale mode even, not {problem.scale_mode}"
        if problem.like_torchao:
            return "aiter's bytes differ from torchao's in blocks of tiny values"
        return launching.why_not_matrices(problem.x, problem.residual)

    def why_not_by_default(self, problem: Mxfp4Quant, target: Target) -> str | None:
        return "it overlooks NaN, and finding those takes a second pass over the input"

    def variants(
        self, problem: Mxfp4Quant, target: Target, is_tuned: bool
    ) -> Sequence[aiter_base.Variant[Mxfp4Quant]]:
        variant = _Variant(
            dtype=problem.x.dtype,
            depth=_torch.guarded(problem.x.shape[-1]),
            weight_dtype=None if problem.factor is None else problem.factor.dtype,
            residual_dtype=None if problem.residual is None else problem.residual.dtype,
            keeps_value=problem.keep_value is not None,
        )
        return [variant]

    @staticmethod
    def _mended(problem: Mxfp4Quant, codes: Tensor, scales: Tensor) -> Tensors:
        has_nan = reference.produce(problem)[1].view(*scales.shape, BLOCK).isnan().any(-1)
        rows = problem.x.numel() // max(problem.width, 1)
        scales = scales.masked_fill(has_nan, reference.NAN_SCALE).contiguous()
        scales = scales.view(rows, problem.width // BLOCK)
        codes = codes.view(rows, problem.width // 2)
        return codes, reference.shuffle_scales(scales) if problem.shuffle else scales


def _rows(x: Tensor) -> Tensor:
    return x.unsqueeze(0).flatten(0, -2)


class AiterPlainQuantizer(_AiterQuantizer):
    name = "aiter.dynamic_mxfp4_quant"
    aiter_functions = (_PLAIN,)

    def refusal(self, problem: Mxfp4Quant, target: Target) -> str | None:
        is_plain = not problem.is_fused and problem.dtype in (problem.x.dtype, torch.float32)
        return super().refusal(problem, target) or (None if is_plain else "it fuses nothing")

    def apply(self, problem: Mxfp4Quant, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        codes, scales = _plain(_rows(problem.x))
        return self._mended(problem, codes, scales.t())


class AiterFusedQuantizer(_AiterQuantizer):
    name = "aiter.fused_rms_mxfp4_quant"
    aiter_functions = (_FUSED,)

    def refusal(self, problem: Mxfp4Quant, target: Target) -> str | None:
        if reason := super().refusal(problem, target):
            return reason
        if problem.eps is None or problem.factor is None or problem.factor_offset:
            return "it fuses only an RMSNorm with a plain weight"
        roundings = {problem.total_dtype, problem.inner_dtype, problem.dtype} - {torch.float32}
        if roundings:
            return f"the graph rounds to {dtype_name(roundings.pop())} on the way, and it does not"
        if {problem.keep_total, problem.keep_value} - {None, problem.x.dtype}:
            return f"it writes intermediates only in {dtype_name(problem.x.dtype)}"
        return (
            launching.why_not_matrices(problem.factor)
            or producing.why_too_long(problem)
            or aiter_base.why_too_large(problem.x, problem.residual)
        )

    def apply(self, problem: Mxfp4Quant, packs: Tensors, target: Target, tile: Tile) -> Tensors:
        assert problem.eps is not None and problem.factor is not None
        residual = None if problem.residual is None else _rows(problem.residual)
        codes, scales, *kept = _fused(
            _rows(problem.x),
            weight=problem.factor,
            eps=problem.eps,
            residual=residual,
            keep_value=bool(problem.keep_value),
        )
        kept = kept[1:] if residual is not None and not problem.keep_total else kept
        return *self._mended(problem, codes, scales), *(x.view(problem.x.shape) for x in kept)
