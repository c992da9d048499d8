"""Language models quantised by the libraries that users load them with, and their adapters."""

from collections.abc import Callable
from typing import Any
from unittest import mock

import torch
from torch import nn


def _layers(model: Any) -> dict[str, nn.Linear]:
    """All but the output layer, which transformers leaves in 16 bits too."""
    output = model.get_output_embeddings()
    return {n: x for n, x in model.named_modules() if isinstance(x, nn.Linear) and x is not output}


def _by_torchao(model: Any, config: Any) -> None:
    from torchao.quantization import quantize_

    names = _layers(model)
    quantize_(model, config, filter_fn=lambda layer, name: name in names)


def _fp8(model: Any) -> None:
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig as Config
    from torchao.quantization import PerRow

    with mock.patch("torchao.quantization.quant_api._check_hardware_support"):  # it wants a GPU
        _by_torchao(model, Config(granularity=PerRow(), set_inductor_config=False))


def _int8(model: Any) -> None:
    from torchao.quantization import Int8WeightOnlyConfig

    _by_torchao(model, Int8WeightOnlyConfig(set_inductor_config=False))


def _mxfp4(model: Any) -> None:
    from torchao.prototype.mx_formats import MXDynamicActivationMXWeightConfig as Config
    from torchao.quantization.quantize_.common import KernelPreference

    fp4, emulated = torch.float4_e2m1fn_x2, KernelPreference.EMULATED
    _by_torchao(model, Config(activation_dtype=fp4, weight_dtype=fp4, kernel_preference=emulated))


def _nf4(model: Any) -> None:
    import bitsandbytes as bnb

    for name, old in _layers(model).items():
        layer = bnb.nn.Linear4bit(
            *old.weight.shape[::-1], False, old.weight.dtype, quant_type="nf4"
        )
        codes, state = bnb.functional.quantize_4bit(old.weight.data, quant_type="nf4")
        layer.weight = bnb.nn.Params4bit(codes, False, state, quant_type="nf4", bnb_quantized=True)
        layer.bias, layer.support_avx512bf16_for_cpu = old.bias, False  # as on a GPU
        model.set_submodule(name, layer)


FORMATS: dict[str, Callable[[Any], None]] = {
    "FP8": _fp8,
    "INT8": _int8,
    "NF4": _nf4,
    "MXFP4": _mxfp4,
}


def add_adapters(model: Any) -> None:
    """A LoRA on each quantised layer, which is how such a model is trained.

    The embeddings are trained too, so that the first block has the same backward as the rest.
    """
    import peft

    with torch.device("meta"):
        peft.inject_adapter_in_model(peft.LoraConfig(r=16, target_modules=[*_layers(model)]), model)
    model.get_input_embeddings().requires_grad_()
