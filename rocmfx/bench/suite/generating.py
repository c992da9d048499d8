"""Tokens a second by the wall clock, in the two ways that docs/generating.md gives."""

import copy
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from rocmfx.bench.suite import steps, workers
from rocmfx.reporting import decisions

GAIN = "generate(), gain"
_ROUNDS = 5

Generate = Callable[[], Tensor]
"""Gives the new tokens."""


def rates(
    shape: Mapping[str, Any], label: str, held: int = 512, new: int = 256
) -> dict[str, float]:
    """Greedy, for one sequence. The time includes the prompt's, which is not compiled."""
    model = steps.causal_lm(shape)
    prompt, _ = steps.random_text(model, 1, held)
    ways = {
        "generate(), inductor": _through_generate(copy.deepcopy(model), prompt, new, "inductor"),
        "generate(), rocmfx": _through_generate(copy.deepcopy(model), prompt, new, "rocmfx"),
        "a loop of one's own, rocmfx": _in_a_loop(model, prompt, new),
    }
    for name, generate in ways.items():
        before = len(decisions.report().decisions)
        generate()
        if name.endswith("rocmfx") and len(decisions.report().decisions) == before:
            raise RuntimeError(f"{name}: nothing was compiled, so the figure would be eager's")
        generate()  # the cache now exists before the call, as it will from here on
    with workers.alone(), torch.compiler.set_stance("fail_on_recompile"):
        rounds = [list(map(_tokens_a_second, ways.values())) for _ in range(_ROUNDS)]
    theirs, ours, _ = medians = list(map(statistics.median, zip(*rounds)))
    return {f"{name}, tokens/s": x for name, x in zip(ways, medians)} | {GAIN: ours / theirs}


def _tokens_a_second(generate: Generate) -> float:
    torch.cuda.synchronize()
    began = time.perf_counter()
    return len(generate().flatten().tolist()) / (time.perf_counter() - began)


def _cache(model: Any, prompt: Tensor, new: int) -> Any:
    from transformers import StaticCache

    return StaticCache(model.config, max(2 * prompt.shape[1], prompt.shape[1] + new))


def _through_generate(model: Any, prompt: Tensor, new: int, backend: str) -> Generate:
    from transformers import CompileConfig

    cache = _cache(model, prompt, new)
    settings = {
        "compile_config": CompileConfig(backend=backend, mode="reduce-overhead"),
        "attention_mask": torch.ones_like(prompt),
        "eos_token_id": model.config.vocab_size,  # looked for as usual, and never found
        **{"max_new_tokens": new, "do_sample": False, "pad_token_id": 0},
    }

    def generate() -> Tensor:
        cache.reset()
        return model.generate(prompt, past_key_values=cache, **settings)[:, prompt.shape[1] :]

    return generate


def _in_a_loop(model: Any, prompt: Tensor, new: int) -> Generate:
    cache, keyword = _cache(model, prompt, new), steps.cache_keyword(model)

    def next_token(tokens: Tensor) -> Tensor:
        return model(tokens, logits_to_keep=1, **{keyword: cache}).logits.argmax(-1)

    step = torch.compile(next_token, backend="rocmfx", mode="reduce-overhead")

    def generate() -> Tensor:
        cache.reset()
        tokens = [next_token(prompt)]
        for _ in range(new - 1):
            tokens.append(step(tokens[-1]).clone())
        return torch.cat(tokens, 1)

    return generate
