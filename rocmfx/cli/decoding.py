"""`--phase decode`: from a language model and its tokens to one step on a static cache."""

import inspect
from dataclasses import replace
from typing import Any

import torch

from rocmfx import _torch, messages
from rocmfx.bench.suite.steps import RepeatedStep
from rocmfx.cli.loading import Loaded, library
from rocmfx.messages import UsageError

_CACHE_KEYWORDS = "past_key_values", "cache"  # by the version of transformers
_OWN_FILE = "describe the step in FILE.py:FUNCTION, and leave --phase out"
ONLY_LANGUAGE_MODELS = f"--phase decode takes only a decoder of text from hf:, so {_OWN_FILE}"


def one_step(loaded: Loaded) -> Loaded:
    """The last of its tokens, on a cache that has room for them all."""
    model, tokens = loaded.model, loaded.kwargs.get("input_ids")
    takes = inspect.signature(model.forward).parameters
    keyword = next((name for name in _CACHE_KEYWORDS if name in takes), None)
    if tokens is None or keyword is None or "decoder_input_ids" in takes or _is_encoder(model):
        raise UsageError(ONLY_LANGUAGE_MODELS)
    if tokens.shape[1] < 2:
        raise UsageError("--phase decode needs a --length of 2 or more, for a prompt and a token")
    token = tokens[:, -1:].clone()
    try:
        if tokens.is_meta:
            inputs = {"input_ids": token, keyword: _fake_cache(model, tokens, keyword)}
            return replace(loaded, kwargs=inputs | {"use_cache": True})
        step = RepeatedStep(model, tokens[:, :-1], capacity=tokens.shape[1])
        return replace(loaded, model=step, args=(token,), kwargs={})
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        trouble = f"this model does not run on a static cache ({messages.one_line(error)})"
        raise UsageError(f"{trouble}: {_OWN_FILE}") from error


def _is_encoder(model: Any) -> bool:
    return not (model.can_generate() or getattr(model.config, "is_decoder", True))


@torch.no_grad()
def _fake_cache(model: Any, tokens: torch.Tensor, keyword: str) -> Any:
    """A cache that has seen all but the last token, on fake tensors. Only a call gives it sizes."""
    cache = library("transformers").StaticCache(model.config, tokens.shape[1])
    with _torch.FakeTensorMode(allow_non_fake_inputs=True), torch.device("meta"):
        model(tokens[:, :-1], use_cache=True, **{keyword: cache})
    for layer in cache.layers:
        layer.device = torch.device("cpu")  # where a dry run puts every tensor
    return cache
