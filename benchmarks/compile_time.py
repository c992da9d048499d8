"""Compile time beside Inductor's, and how rocmfx's own share grows with a model's depth.

Each compile runs in a process of its own, in folders of caches that start empty.
"""

import functools
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import torch

from rocmfx.bench.suite import llama, runner

SHAPE = {"hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16}
LENGTHS = (1024, 700, 400, 1024)


def first_call(backend: str, select: str) -> float:
    with torch.device("cuda"), torch.no_grad():
        model, batch = llama.Layers(8, SHAPE).bfloat16(), llama.padded_batch(2048, LENGTHS)
    with torch.no_grad():
        model(*batch)  # loads the libraries
        began = time.perf_counter()
        options = {"select": select} if backend == "rocmfx" else None
        torch.compile(model, backend=backend, options=options)(*batch)
        torch.cuda.synchronize()
    return time.perf_counter() - began


def starts(backend: str, select: str) -> list[float]:
    """With nothing cached, with only Triton's kernels, and the median with everything cached."""
    with tempfile.TemporaryDirectory() as folder:
        names = "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "ROCMFX_CACHE_DIR"
        caches = {name: f"{folder}/{name}" for name in names}
        code = (
            f"from {__package__}.compile_time import *; print(first_call({backend!r}, {select!r}))"
        )

        def run() -> float:
            output = subprocess.check_output([sys.executable, "-c", code], env=os.environ | caches)
            return float(output.split()[-1])

        cold = run()
        shutil.rmtree(caches["TORCHINDUCTOR_CACHE_DIR"])
        return [cold, run(), statistics.median(run() for _ in range(3))]


def start_up(label: str) -> None:
    runs = [("inductor", ""), ("rocmfx", "heuristic"), ("rocmfx", "measure")]
    with ThreadPoolExecutor() as pool:
        times = list(pool.map(lambda run: starts(*run), runs))
    print(f"{label}: seconds with nothing, Triton's kernels, and everything cached")
    for run, seconds in zip(runs, times):
        cells = (f"{ours:6.1f} ({ours / theirs:.2f}x)" for ours, theirs in zip(seconds, times[0]))
        print(f"  {' '.join(run):<18}", *cells, flush=True)


def pass_cost(layers: int, traced: bool) -> float:
    """From Dynamo's graph to the rewritten one: seconds, or if `traced` the peak in bytes."""
    from rocmfx.backend import Backend

    backend, costs = Backend(lambda graph, *unused: graph.forward), []

    def timed(graph: torch.fx.GraphModule, inputs: list) -> object:
        if traced:
            tracemalloc.start()
        began = time.process_time()
        options = {"select": "force", "emulate": "gfx942", "strict": True, "store_graphs": False}
        backend(graph, inputs, options=options)
        costs.append(tracemalloc.get_traced_memory()[1] if traced else time.process_time() - began)
        tracemalloc.stop()
        return graph.forward

    torch.compiler.reset()
    shape = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
    model, batch = llama.Layers(layers, shape).bfloat16(), llama.padded_batch(256, (32, 20))
    with torch.no_grad():
        torch.compile(model, backend=timed)(*batch)
    return sum(costs)


def depth(traced: bool, label: str) -> None:
    pass_cost(2, traced)  # imports
    few, many = (pass_cost(layers, traced) / (2**20 if traced else 1) for layers in (8, 80))
    unit = "MiB" if traced else "s"
    print(
        f"{label}: {few:.2f} {unit} for 8 layers, {many:.2f} for 80: {many / few:.1f}x", flush=True
    )


ROWS = {
    "start-up, 8 Llama layers": start_up,
    "time of rocmfx's passes": functools.partial(depth, False),
    "memory of rocmfx's passes": functools.partial(depth, True),
}

if __name__ == "__main__":
    runner.main(__doc__, {"Compiling": ROWS})
