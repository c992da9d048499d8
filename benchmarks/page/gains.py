"""Which rows of the suite are whole models, and the gain that the plot gives each."""

from rocmfx.bench.suite import decoding, linear_8bit
from rocmfx.bench.suite.record import Record, gain_on_gpu

_FORWARD, _STEPS, _QUANTISED = "Prompts and forward calls", "Decoding steps", "Quantised"
_TRAINING = "Training steps"
_PANELS = {
    "models: Decoder layers": _FORWARD,
    "models: Image classifiers": _FORWARD,
    "models: Bound by the host": _FORWARD,
    "experts: Prompts": _FORWARD,
    "linear_8bit: Quantising": _FORWARD,
    "decoding: Steps": _STEPS,
    "decoding: Adapters": _STEPS,
    "experts: Steps": _STEPS,
    "decoding: Steps in 8 bits": _QUANTISED,
    "training: Models": _TRAINING,
}
_QUANTISING = decoding.FOUR_BITS, linear_8bit.QUANTISED


def of_whole_models(record: Record) -> dict[str, dict[str, float]]:
    """By the wall clock. A further run with `quantize` goes by GPU time, over Inductor in bf16."""
    panels: dict[str, dict[str, float]] = {x: {} for x in (_FORWARD, _STEPS, _QUANTISED, _TRAINING)}
    for row in record.comparisons:
        if panel := _PANELS.get(record.groups[row.label]):
            panels[panel][row.label] = row.speedup
        for name in (x for x in _QUANTISING if x in row.results):
            label = f"{row.label}{name.removeprefix('rocmfx')} over bf16"
            panels[_QUANTISED][label] = gain_on_gpu(name)(row)
    return {heading: rows for heading, rows in panels.items() if rows}
