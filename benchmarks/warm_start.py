"""The first call of Llama layers in a new process whose caches are full, beside Inductor's.

On a GPU this is wall time, and each warm start must repeat the cold one's report and results.
Without one it is CPU time up to the point where the graph would run, for an emulated H100.
"""

import argparse
import functools
import hashlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import torch
from torch._dynamo.utils import counters

import rocmfx
from benchmarks.compile_time import LENGTHS, SHAPE
from rocmfx.bench.suite import llama

SMALL = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
BACKENDS = "inductor", "rocmfx"
CACHES = "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "ROCMFX_CACHE_DIR"


class Compiled(BaseException):
    """Raised in place of running the graph."""


def on_a_gpu(backend: str, layers: int) -> dict:
    with torch.device("cuda"):
        model, batch = llama.Layers(layers, SHAPE).bfloat16(), llama.padded_batch(2048, LENGTHS)
    eager = model(*batch)[batch[1].bool()].float()  # which also loads the libraries
    began = time.perf_counter()
    result = torch.compile(model, backend=backend)(*batch)
    torch.cuda.synchronize()
    seconds, result = time.perf_counter() - began, result[batch[1].bool()].float()
    assert (result - eager).norm() < 0.1 * eager.norm()
    return {"seconds": seconds, "result": hashlib.sha256(result.cpu().numpy()).hexdigest()}


def on_a_cpu(backend: str, layers: int) -> dict:
    def stop(*args: object) -> None:
        raise Compiled

    def compile_only(graph: torch.fx.GraphModule, inputs: list) -> object:
        given = {"options": {"select": "force", "emulate": "h100"}} if backend == "rocmfx" else {}
        torch._dynamo.lookup_backend(backend)(graph, inputs, **given)
        return stop

    model, batch = llama.Layers(layers, SMALL).bfloat16(), llama.padded_batch(256, (32, 20))
    model(*batch)
    began = time.process_time()
    try:
        torch.compile(model, backend=compile_only)(*batch)
    except Compiled:
        return {"seconds": time.process_time() - began, "result": None}
    raise AssertionError("nothing was compiled")


def start(backend: str, layers: int) -> None:
    """What each process does."""
    torch.manual_seed(0)
    with torch.no_grad():
        found = (on_a_gpu if torch.cuda.is_available() else on_a_cpu)(backend, layers)
    found["report"] = rocmfx.report().to_json()
    found["retraced"] = "rocmfx.pipeline" in sys.modules
    found["compiled"] = counters["aot_autograd"]["autograd_cache_miss"]
    print(json.dumps(found))


def in_a_process(backend: str, layers: int, folder: str) -> dict:
    code = f"from benchmarks.warm_start import start; start({backend!r}, {layers})"
    variables = os.environ | {name: f"{folder}/{backend}/{name}" for name in CACHES}
    output = subprocess.check_output([sys.executable, "-c", code], env=variables)
    return json.loads(output.splitlines()[-1])


def starts(layers: int, repeats: int) -> list[list[float]]:
    """Inductor's seconds and ours: cold, then warm. They take turns, as speeds drift."""
    workers = 2 if torch.cuda.is_available() else 1
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(workers) as pool:
        run = functools.partial(in_a_process, layers=layers, folder=folder)
        theirs, ours = zip(*(list(pool.map(run, BACKENDS)) for _ in range(1 + repeats)))
    repeating = ["report", "result"]
    if len({each["result"] for each in theirs}) > 1:
        print(f"Inductor's own {repeating.pop()}s differ between its starts, so ours may too.")
    for warm in ours[1:]:
        faults = [name for name in ("retraced", "compiled") if warm[name]]
        faults += [f"another {x}" for x in repeating if warm[x] != ours[0][x]]
        if faults:
            print(f"FAILED: a warm start of {layers} layers: {', '.join(faults)}", flush=True)
    return [[each["seconds"] for each in runs] for runs in (theirs, ours)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="*", type=int, default=[8, 80])
    parser.add_argument("--repeats", type=int, default=3, help="how many warm starts")
    given = parser.parse_args()
    for layers in given.layers:
        theirs, ours = starts(layers, given.repeats)
        for label, part in (("cold", slice(1)), ("warm", slice(1, None))):
            a, b = (statistics.median(times[part]) for times in (theirs, ours))
            print(f"{layers} layers, {label}: Inductor {a:.1f} s, rocmfx {b:.1f} s ({b / a:.2f}x)")
        print("  each warm start:", *(f"{b / a:.2f}x" for a, b in zip(theirs[1:], ours[1:])))


if __name__ == "__main__":
    main()
