"""Our part of a graph that torch saves whole, for `aot_compile` or `caching_precompile`."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rocmfx import targets
from rocmfx._torch import inductor, saving
from rocmfx.graph.rewritten import Compiled
from rocmfx.kernels import aiter_library
from rocmfx.options import read_options
from rocmfx.reporting import decisions
from rocmfx.reporting.decisions import Report
from rocmfx.selection.readings import AiterVerdict, Process, Reading
from rocmfx.selection.room import Room
from rocmfx.stored import files, plain, wiring


def describe(
    wires: dict[str, Any],
    inputs: Sequence[Any],
    report: Report,
    readings: Sequence[Reading],
    quantizes: bool,
) -> str:
    """The text that `restore` takes. `wires` is from `wiring.encode`, and `inputs` are Dynamo's."""
    gpus = sorted({str(x.device) for x in inputs if isinstance(x, Tensor) and x.is_cuda})
    taken = [decision for decision in report.decisions if decision.applied]
    used = {name for each in taken for name in (each.kernel, each.backward_kernel)}
    by_size = "rocmfx.kernels.by_size" in wires["imports"]  # whose kernels reports do not all name
    probes = [x for x in readings if isinstance(x, AiterVerdict) and x.trouble is None]
    content = {
        "version": files.FORMAT_VERSION,
        "source": inductor.source_digest(),
        "targets": {gpu: targets.of_device(torch.device(gpu)).key for gpu in gpus},
        "probes": [plain.encode(x) for x in probes if x.kernel.name in used or by_size],
        "hipblaslt": str(aiter_library.hipblaslt()),
        "needs_asking": quantizes and saving.is_precompiling(),
        "wiring": wires,
        "report": plain.encode(report),
    }
    return json.dumps(content)


def checked(text: str) -> dict[str, Any]:
    """What `describe` wrote. Raises RuntimeError if this process cannot use that graph."""
    content = json.loads(text)
    if reason := _why_unfit(content):
        raise RuntimeError(f"rocmfx: this saved graph cannot be loaded, since {reason}.")
    return content


def restore(text: str, load: Callable[[], Compiled]) -> Compiled:
    """The function that was saved."""
    content = checked(text)
    wires, compiled = wiring.decode(content["wiring"]), load()
    decisions.record(plain.decode(content["report"]))
    wired: Compiled | None = None

    def run(*args: Any) -> Any:
        nonlocal wired
        wired = wired or wires.around(compiled, args, math.inf)  # only a call brings the weights
        return wired(*args)

    return run


def _why_unfit(content: dict[str, Any]) -> str | None:
    if (content["version"], content["source"]) != (files.FORMAT_VERSION, inductor.source_digest()):
        return "another version of rocmfx made it: compile it again"
    if content["needs_asking"]:  # torch would load it whatever the backend and its options
        return "it was made with the quantize option, which this process may not want"
    for gpu, name in content["targets"].items():
        if (found := targets.of_device(torch.device(gpu)).key) != name:
            return f"its kernels are for {name}, and this GPU is {found}: compile it again"
    process = Process((), read_options(), Room(None))
    for probe in map(plain.decode, content["probes"]):
        if content["hipblaslt"] != str(aiter_library.hipblaslt()):
            return "hipBLASLt has changed: compile it again"
        if not probe.holds(process):
            return f"{probe.kernel.name} cannot be used here: see `rocmfx doctor`"
    return None
