"""torchao's 8-bit configurations, on any machine."""

import contextlib
from unittest import mock

import pytest
import torch

from tests.support import skip_without_row_scales

ao = pytest.importorskip("torchao.quantization")

_BLOCKS = [ao.PerBlock([1, 128]), ao.PerBlock([128, 128])]
CONFIGS = {
    "fp8_weights": ao.Float8WeightOnlyConfig,
    "fp8_by_tensor": ao.Float8DynamicActivationFloat8WeightConfig,
    "fp8_by_row": lambda: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
    "fp8_by_block": lambda: ao.Float8DynamicActivationFloat8WeightConfig(granularity=_BLOCKS),
    "int8_weights": ao.Int8WeightOnlyConfig,
    "int8_by_row": ao.Int8DynamicActivationInt8WeightConfig,
}


def quantised(model, config):
    """`config` is a key of `CONFIGS`, or torchao's own object. The model is changed in place."""
    if config == "fp8_by_row" and not any(x.is_cuda or x.is_meta for x in model.parameters()):
        skip_without_row_scales()
    config = CONFIGS[config]() if isinstance(config, str) else config
    config.set_inductor_config = False
    anywhere = mock.patch("torchao.quantization.quant_api._check_hardware_support")
    with contextlib.nullcontext() if torch.cuda.is_available() else anywhere:
        ao.quantize_(model, config)
    return model
