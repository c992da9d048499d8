"""`--phase decode`: from a model that generates text, and its inputs, to one step on a cache."""

import inspect
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from rocmfx import _torch, messages
from rocmfx.bench.suite.steps import RepeatedStep, cache_keyword
from rocmfx.cli.loading import Loaded, library
from rocmfx.messages import UsageError

_DECODER_TOKENS = "decoder_input_ids"  # of a model that has an encoder too
_OWN_FILE = "describe the step in FILE.py:FUNCTION, and leave --phase out"
ONLY_LANGUAGE_MODELS = f"--phase decode takes only a decoder of text from hf:, so {_OWN_FILE}"


def one_step(loaded: Loaded) -> Loaded:
    """The last of its tokens, on a cache that has room for them all. An encoder has run before."""
    model, inputs = loaded.model, loaded.kwargs
    name = _DECODER_TOKENS if _DECODER_TOKENS in inputs else "input_ids"
    if name not in inputs or not cache_keyword(model) or _is_encoder(model):
        raise UsageError(ONLY_LANGUAGE_MODELS)
    if (tokens := inputs[name]).shape[1] < 2:
        raise UsageError("--phase decode needs a --length of 2 or more, for a prompt and a token")
    token = tokens[:, -1:].clone()
    try:
        if tokens.is_meta:
            return replace(loaded, kwargs={name: token} | _after_fake_prompt(model, inputs))
        if name == _DECODER_TOKENS:
            step: nn.Module = _RepeatedAfterEncoder(model, inputs)
        else:
            given = _mask_and_position(model, tokens, "")
            step = RepeatedStep(model, tokens[:, :-1], tokens.shape[1], **given)
        return replace(loaded, model=step, args=(token,), kwargs={})
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        trouble = f"this model does not run on a static cache ({messages.one_line(error)})"
        raise UsageError(f"{trouble}: {_OWN_FILE}") from error


class _RepeatedAfterEncoder(nn.Module):
    """One token of an encoder-decoder, always after the same prompt."""

    def __init__(self, model: Any, inputs: dict[str, Any]) -> None:
        super().__init__()
        self.model, self.inputs, self.keyword = model, inputs, cache_keyword(model)
        self.state = _after_prompt(model, inputs)

    def float(self) -> "_RepeatedAfterEncoder":
        def widened(x: Tensor) -> Tensor:
            return x.float() if x.is_floating_point() else x

        super().float()
        self.state = _after_prompt(self.model, _torch.tree_map_only(Tensor, widened, self.inputs))
        return self

    def forward(self, token: Tensor) -> Tensor:
        result = self.model(**{_DECODER_TOKENS: token}, **self.state)[0]
        for layer in self.state[self.keyword].self_attention_cache.layers:
            layer.cumulative_length.sub_(1)
        return result


def _is_encoder(model: Any) -> bool:
    config = model.config
    decodes = getattr(config, "is_decoder", True) or getattr(config, "is_encoder_decoder", False)
    return not (model.can_generate() or decodes)


@torch.no_grad()
def _after_prompt(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """A step's keywords apart from its token, with a cache that has seen all the others."""
    transformers, keyword = library("transformers"), cache_keyword(model)
    tokens = inputs[_DECODER_TOKENS if _DECODER_TOKENS in inputs else "input_ids"]
    cache = transformers.StaticCache(model.config, tokens.shape[1])
    if _DECODER_TOKENS not in inputs:
        model(tokens[:, :-1], **(state := {keyword: cache, "use_cache": True}))
        return state | _mask_and_position(model, tokens, "")
    cache = transformers.EncoderDecoderCache(cache, transformers.DynamicCache())
    state = {keyword: cache, "use_cache": True}
    state |= {name: inputs[name] for name in {"attention_mask"} & inputs.keys()}
    result = model(**inputs | state | {_DECODER_TOKENS: tokens[:, :-1]})
    encoded = transformers.modeling_outputs.BaseModelOutput(result.encoder_last_hidden_state)
    return state | {"encoder_outputs": encoded} | _mask_and_position(model, tokens, "decoder_")


def _mask_and_position(model: Any, tokens: Tensor, prefix: str) -> dict[str, Tensor]:
    """Without these, a model may size a tensor by the cache's length, which is a tensor's value."""
    given = {
        f"{prefix}attention_mask": torch.ones_like(tokens),
        f"{prefix}position_ids": torch.full_like(tokens[:, -1:], tokens.shape[1] - 1),
    }
    takes = inspect.signature(model.forward).parameters
    return {name: x for name, x in given.items() if name in takes}


def _after_fake_prompt(model: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """The same on fake tensors. Only a call gives a cache its sizes."""
    with _torch.FakeTensorMode(allow_non_fake_inputs=True), torch.device("meta"):
        return _after_prompt(model, inputs)
