"""The models, each in its library's default configuration, on `meta`."""

import functools
import importlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks.zoo import quantising
from benchmarks.zoo.depth import Repeats, drop_repeats
from rocmfx.cli import hub_models
from rocmfx.cli.loading import Loaded, Request
from rocmfx.cli.models import moved

REQUEST = Request(batch=2, length=64)
FORWARD, TRAIN, DECODE = PHASES = "forward", "train", "decode"
CONVOLUTIONAL = "Convolutional"
"""The one family that does not count as transformers."""


def transformers(kind: str, generates: bool = False, **settings: Any) -> Loaded:
    """One that `generates` has its output layer too."""
    from transformers import AutoConfig
    from transformers.models.auto import modeling_auto as auto

    config = AutoConfig.for_model(kind, **settings)
    if generates:
        classes = {
            **auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
            **auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
            **auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING_NAMES,
        }
        config.architectures = [classes[kind]]
    return hub_models.from_transformers(config, REQUEST)


def diffusers(name: str, **settings: Any) -> Loaded:
    """Its inputs are made up once it has been cut, as that takes a few calls."""
    import diffusers

    return Loaded(getattr(diffusers, name).from_config(settings))


def timm(name: str) -> Loaded:
    return hub_models.from_timm(name, REQUEST)


class Built(NamedTuple):
    loaded: Loaded
    repeats: Repeats


@dataclass(frozen=True)
class Model:
    source: Callable[..., Loaded]
    phases: tuple[str, ...] = (FORWARD, TRAIN)
    has_skips: bool = False
    """Its blocks feed others than the next, so none can be dropped."""
    last_differs: bool = False
    """Some results of its last block go unused, so that one stands only for itself."""
    format: str | None = None
    """That of its quantised layers."""

    def build(self, is_rough: bool = False, **settings: Any) -> Built:
        """A rough one keeps a block for each kind of weights, and no more."""
        with torch.device("meta"):
            loaded = self.source(**settings)
            model: nn.Module = loaded.model
            repeats = (
                Repeats() if self.has_skips else drop_repeats(model, self.last_differs, is_rough)
            )
            if not (loaded.args or loaded.kwargs):
                loaded = replace(loaded, kwargs=hub_models.diffusers_inputs(model, REQUEST))
            loaded = moved(loaded, None, REQUEST.dtype)
            if self.format:
                quantising.FORMATS[self.format](model)
        return Built(loaded, repeats)


def _each(source: Callable[..., Loaded], names: str, **settings: Any) -> dict[str, Model]:
    return {name: Model(functools.partial(source, name, **settings)) for name in names.split()}


def _generating(names: str, suffix: str = "", **settings: Any) -> dict[str, Model]:
    models = _each(transformers, names, generates=True, **settings)
    return {name + suffix: replace(x, phases=PHASES) for name, x in models.items()}


def _marked(models: dict[str, Model], **marks: Any) -> dict[str, Model]:
    return {name: replace(model, **marks) for name, model in models.items()}


def _quantised(name: str, format: str, trains: bool) -> dict[str, Model]:
    phases = PHASES if trains else (FORWARD, DECODE)
    return {f"{name} ({format})": replace(_generating(name)[name], phases=phases, format=format)}


ZOO = {
    "Decoders": _generating(
        "llama mistral qwen3 gemma2 gemma3_text phi3 gpt2 gpt_neox gptj opt falcon bloom olmo2"
    )
    | _generating("llama gpt2 gemma2", " (eager)", attn_implementation="eager"),
    "Mixtures of experts": _generating(
        "mixtral qwen3_moe granitemoe gpt_oss deepseek_v3 llama4_text qwen3_next"
    ),
    "Quantised": _quantised("llama", "FP8", trains=False)
    | _quantised("llama", "INT8", trains=True)
    | _quantised("llama", "NF4", trains=True)
    | _quantised("llama", "MXFP4", trains=False),
    "Encoders": _each(transformers, "bert roberta distilbert albert modernbert mpnet deberta-v2"),
    "Encoder-decoders": _generating("t5 bart pegasus"),
    "Speech": _generating("whisper")
    | _each(transformers, "wav2vec2 hubert audio-spectrogram-transformer"),
    "Vision transformers": _each(transformers, "vit dinov2 clip siglip swin beit")
    | _each(timm, "vit_tiny_patch16_224 swin_tiny_patch4_window7_224 pvt_v2_b0 levit_128s"),
    "Diffusion transformers": _each(
        diffusers,
        "DiTTransformer2DModel SD3Transformer2DModel WanTransformer3DModel FluxTransformer2DModel",
    )
    | _marked(_each(diffusers, "QwenImageTransformer2DModel"), last_differs=True)
    | _each(diffusers, "PixArtTransformer2DModel", caption_channels=4096),
    CONVOLUTIONAL: _marked(
        _each(diffusers, "UNet2DConditionModel", layers_per_block=1, sample_size=32)
        | _each(diffusers, "AutoencoderKLWan"),
        has_skips=True,
    )
    | _each(
        timm,
        "resnext26ts regnetx_002 mobilenetv3_small_100 convnext_atto efficientnet_b0 mobilevit_xxs",
    ),
}
MODELS = {name: model for family in ZOO.values() for name, model in family.items()}


def import_libraries() -> None:
    """Once, and not in each forked process. Their warnings say nothing about rocmfx."""
    warnings.simplefilter("ignore")
    for module in ("transformers.modeling_utils", "diffusers.models", "timm", "rocmfx.pipeline"):
        importlib.import_module(module)
