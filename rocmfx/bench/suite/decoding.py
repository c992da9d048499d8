"""Decoding: steps beside the memory's limit, launches, adapters, odd widths and `generate()`."""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

from rocmfx import bench
from rocmfx.bench import Comparison
from rocmfx.bench.comparison import on_gpu, on_host
from rocmfx.bench.suite import experts, generating, linear, linear_8bit, mxfp4, runner, steps
from rocmfx.bench.suite.record import LEAST_GAIN, Figure, Goal, Noted, gain_over, time_over
from rocmfx.bench.suite.steps import (
    LLAMA_8B,
    QWEN3_SMALL,
    RepeatedStep,
    launch_count,
    share_of_limit,
)

UNFUSED, FOUR_BITS, NO_ADAPTER = "rocmfx, no fusions", "rocmfx, mxfp4_w4a16", "rocmfx, no adapter"

LLAMA_1B = LLAMA_8B | {
    **{"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192},
    **{"vocab_size": 128256, "tie_word_embeddings": True},
}
HEADS = (50257, 768), (32001, 4096)
"""A vocabulary and a width: GPT-2's, and those of a Llama-7B with one token added."""

_UNFUSED = {UNFUSED: {"fusions": False}}
_row = partial(runner.costly, seconds=240)


def step(
    shape: Mapping[str, Any], batch: int, label: str, held: int = 512, quantises: bool = False
) -> Comparison:
    """If it `quantises`, a further run has 4-bit weights, and an error that is by design."""
    model = steps.causal_lm(shape)
    prompt, token = steps.random_text(model, batch, held)
    variants = _UNFUSED | ({FOUR_BITS: {"quantize": "mxfp4_w4a16"}} if quantises else {})
    repeated = RepeatedStep(model, prompt, 2 * held)
    return steps.compare(label, repeated, token, variants=variants, profiles=True)


def routed_step(shape: dict[str, Any], batch: int, label: str, held: int = 512) -> Comparison:
    more: dict[str, Any] = {"variants": _UNFUSED, "profiles": True}
    return experts.step(shape, batch, "grouped_mm", False, label, held, **more)


def adapted(shape: Mapping[str, Any], rank: int, label: str, held: int = 512) -> Comparison:
    """With an unmerged LoRA in bf16 on every Linear layer but the last."""
    from peft import LoraConfig, inject_adapter_in_model

    model = steps.causal_lm(shape)
    prompt, token = steps.random_text(model, 1, held)
    plain = RepeatedStep(copy.deepcopy(model), prompt, 2 * held)
    lora = LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False)
    repeated = RepeatedStep(inject_adapter_in_model(lora, model).eval(), prompt, 2 * held)
    found = bench.compare(
        label,
        repeated,
        (token,),
        mode="reduce-overhead",
        others={NO_ADAPTER: plain},
        gpu_time=True,
        profiles=True,
    )
    found.figures[_ADAPTERS_COST] = gain_over(on_gpu("rocmfx"), of=on_gpu(NO_ADAPTER))(found) - 1
    return found


def _gain_on_gpu_over(contender: str) -> Figure:
    return gain_over(on_gpu(contender), of=on_gpu("rocmfx"))


def _at(work: str, batch: int) -> str:
    return f"{work}, batch {batch}"


_LARGE, _WHOLE, _SMALL = "8 Llama-8B layers", "Llama-1B step", "12 Qwen3-0.6B layers"
_ROUTED, _BATCHES = "4 Qwen3-30B-A3B layers", (1, 8)
_SHARES = {_LARGE: 0.9, _WHOLE: 0.75, _SMALL: 0.42, _ROUTED: 0.5}
_ADAPTERS_COST = "the adapters' cost, as a share of the step without them"

STEPS = {
    _at(_LARGE, 1): _row(partial(step, quantises=True), LLAMA_8B, 1, gib=16, seconds=300),
    _at(_LARGE, 8): _row(step, LLAMA_8B, 8, gib=16),
    **{_at(_WHOLE, n): _row(step, LLAMA_1B, n, gib=10, seconds=320) for n in _BATCHES},
    **{_at(_SMALL, n): _row(step, QWEN3_SMALL, n, gib=4, seconds=280) for n in _BATCHES},
    **{_at(_ROUTED, n): _row(routed_step, experts.QWEN3_30B, n, gib=20) for n in _BATCHES},
}
_FP8, _INT8 = _at(f"{_LARGE}, dynamic FP8 by row", 1), _at(f"{_LARGE}, INT8 weights", 8)
IN_8_BITS = {
    _FP8: _row(linear_8bit.step, LLAMA_8B, "FP8", 1, gib=18, seconds=200),
    _INT8: _row(linear_8bit.step, LLAMA_8B, "INT8", 8, gib=18, seconds=200),
}
ADAPTERS = {f"{_LARGE}, LoRA of rank {r}": _row(adapted, LLAMA_8B, r, gib=18) for r in (8, 16)}
VOCABULARIES = {
    f"vocabulary M={m} N={n} K={k}": partial(linear.projections, m, [n], k)
    for m in _BATCHES
    for n, k in HEADS
}
W4A16 = {m: mxfp4.layers("W4A16", mxfp4.w4a16, m) for m in (1, 16)}
GENERATING = {f"{_SMALL}, 256 new tokens": _row(generating.rates, QWEN3_SMALL, gib=4)}

GROUPS: runner.Groups = {
    "Steps": STEPS,
    "Steps in 8 bits": IN_8_BITS,
    "Adapters": ADAPTERS,
    "Vocabularies": VOCABULARIES,
    "W4A16": W4A16[1] | W4A16[16],
    "Generating": GENERATING,
}
GOALS = [
    *(
        Goal(f"{_at(work, 1)}: share of the limit", share, [_at(work, 1)], share_of_limit)
        for work, share in _SHARES.items()
    ),
    *(Goal(f"{_at(_WHOLE, n)}: gain", 1.25, [_at(_WHOLE, n)]) for n in _BATCHES),
    Goal("Steps: least gain over tuned Inductor", 1, [*STEPS], _gain_on_gpu_over(steps.TUNED)),
    Goal("Steps: least gain from fusions", 1, [*STEPS], _gain_on_gpu_over(UNFUSED)),
    *(
        Goal(f"{x}: launches a layer", 6, [x], launch_count("rocmfx"), True)
        for x in STEPS | IN_8_BITS
    ),
    Goal(
        f"{_LARGE} in 4 bits: launches a layer", 6, [_at(_LARGE, 1)], launch_count(FOUR_BITS), True
    ),
    Goal(
        f"{_at(_SMALL, 1)}: host time over Inductor's",
        1,
        [_at(_SMALL, 1)],
        gain_over(on_host("rocmfx"), of=on_host("inductor")),
        at_most=True,
    ),
    Goal("FP8 step: share of the limit", 0.65, [_FP8], share_of_limit),
    Goal("FP8 step: wall time over GPU time", 1.2, [_FP8], time_over(on_gpu("rocmfx")), True),
    Goal("INT8 step: share of the limit", 0.6, [_INT8], share_of_limit),
    *(Goal(f"{x}: cost", 0.1, [x], Noted(_ADAPTERS_COST), at_most=True) for x in ADAPTERS),
    Goal("Odd vocabularies: least gain", 1, [*VOCABULARIES]),
    Goal("Odd vocabularies: layers taken", 1, [*VOCABULARIES], lambda x: sum(x.kernels.values())),
    *(
        Goal(f"{label}: gain over bf16", gain, [label], mxfp4.gain_over_bf16)
        for m, gain in ((1, 3), (16, 2.6))
        for label in W4A16[m]
    ),
    Goal("generate(): gain", LEAST_GAIN, [*GENERATING], lambda x: x[generating.GAIN]),
]

if __name__ == "__main__":
    runner.main(__doc__, GROUPS, GOALS)
