"""Mixtures of experts from transformers: decoding steps beside the memory's limit, and prompts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rocmfx import bench
from rocmfx.bench import Comparison
from rocmfx.bench.suite import runner, steps
from rocmfx.bench.suite.record import Goal, gain_on_gpu, peak_memory
from rocmfx.bench.suite.steps import RepeatedStep, share_of_limit

QWEN3_30B = {
    **{"model_type": "qwen3_moe", "num_hidden_layers": 4, "hidden_size": 2048, "head_dim": 128},
    **{"num_attention_heads": 32, "num_key_value_heads": 4, "norm_topk_prob": True},
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}
GPT_OSS_20B = {"model_type": "gpt_oss", "num_hidden_layers": 2, "num_local_experts": 32}


class Step(RepeatedStep):
    def prefill(self) -> None:
        spelling = self.model.config._experts_implementation
        self.model.set_experts_implementation("eager")  # a weight for each slot would not fit
        super().prefill()
        self.model.set_experts_implementation(spelling)

    @torch.no_grad()
    def bytes_read(self, token: Tensor) -> int:
        """Experts that get no token are not read."""
        unread: list[int] = []

        def note(experts: nn.Module, args: tuple[Tensor, ...]) -> None:
            hit = len(args[1].unique())
            unread.extend(x[hit:].nbytes for x in experts.parameters())

        banks = [x for x in self.modules() if any(w.dim() == 3 for w in x.parameters(False))]
        hooks = [experts.register_forward_pre_hook(note) for experts in banks]
        self(token)
        for hook in hooks:
            hook.remove()
        return super().bytes_read(token) - sum(unread)


def step(
    shape: dict[str, Any],
    batch: int,
    spelling: str,
    is_skewed: bool,
    label: str,
    held: int = 512,
    **more: Any,
) -> Comparison:
    """Skewed, every sequence is the same, and so goes to the same experts."""
    model = steps.causal_lm(shape, experts_implementation=spelling)
    prompt, token = (
        x.expand(batch, -1) for x in steps.random_text(model, 1 if is_skewed else batch, held)
    )
    return steps.compare(label, Step(model, prompt, 2 * held), token.contiguous(), **more)


def prompt(shape: dict[str, Any], length: int, label: str) -> Comparison:
    model = steps.causal_lm(shape, experts_implementation="grouped_mm")
    tokens = steps.random_text(model, 1, length)[0].contiguous()
    return bench.compare(label, model, (tokens,), kwargs={"use_cache": False}, gpu_time=True)


_costly = partial(runner.costly, gib=22, seconds=150)
_QWEN, _OSS = "4 Qwen3-30B-A3B layers", "2 gpt-oss-20b layers"
_SPELLINGS = {1: ["batched_mm"], 32: ["grouped_mm", "batched_mm"]}  # decoding.py has the fourth
_QWEN_STEPS = {
    batch: {
        f"{_QWEN}, batch {batch:02}, {spelling}": _costly(step, QWEN3_30B, batch, spelling, False)
        for spelling in spellings
    }
    for batch, spellings in _SPELLINGS.items()
}
_SKEWED = {
    f"{_QWEN}, batch 32, skewed": _costly(step, QWEN3_30B, 32, "grouped_mm", True, seconds=60)
}
_OSS_STEP = {f"{_OSS}, batch 01": _costly(step, GPT_OSS_20B, 1, "grouped_mm", False, gib=16)}
_QWEN_PROMPT = {f"{_QWEN}, a prompt of 4096": _costly(prompt, QWEN3_30B, 4096, seconds=100)}
_OSS_PROMPT = {f"{_OSS}, a prompt of 4096": _costly(prompt, GPT_OSS_20B, 4096, gib=30, seconds=100)}

GROUPS: runner.Groups = {
    "Steps": _QWEN_STEPS[1] | _QWEN_STEPS[32] | _SKEWED | _OSS_STEP,
    "Prompts": _QWEN_PROMPT | _OSS_PROMPT,
}
GOALS = [
    Goal("Qwen3-MoE step, batch 1: share of the limit", 0.4, [*_QWEN_STEPS[1]], share_of_limit),
    Goal("Qwen3-MoE step, batch 32: share of the limit", 0.75, [*_QWEN_STEPS[32]], share_of_limit),
    Goal("Qwen3-MoE prompt: gain", 1.6, [*_QWEN_PROMPT], gain_on_gpu()),
    Goal("gpt-oss step: share of the limit", 0.45, [*_OSS_STEP], share_of_limit),
    Goal("gpt-oss prompt: gain", 4, [*_OSS_PROMPT], gain_on_gpu()),
    Goal("gpt-oss prompt: peak memory over Inductor's", 0.25, [*_OSS_PROMPT], peak_memory, True),
]

if __name__ == "__main__":
    runner.main(__doc__, GROUPS, GOALS)
