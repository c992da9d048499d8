"""Seeded random programs, called as a server calls them, with kernels chosen by measuring.

Shapes change from call to call, queries and keys differ in length, pools of pages change size, and
weights are written in between. For a campaign on a GPU, with default options and each program in a
process of its own: `python -m tests.test_random_serving FIRST_SEED LAST_SEED [MODE]`.
"""

import collections
import functools
import importlib
import os
import random
import sys
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rocmfx
from rocmfx import accuracy
from rocmfx._triton import cross_compile
from rocmfx.checks import subprocesses
from rocmfx.selection import buckets
from tests.support import GLUON_TARGETS, compiled

sdpa = F.scaled_dot_product_attention
PAGE = 16
COND_MAY_WRITE = torch.__version__ >= "2.14"


class Scale(NamedTuple):
    device: str
    heads: int
    head_size: int
    lengths: tuple[int, ...]
    pages: tuple[int, ...]


SMALL = Scale("cpu", 2, 16, (1, 3, 7, 20), (5, 9))
LARGE = Scale("cuda", 16, 64, (1, 24, 200, 1536), (300, 1000))


class Call(NamedTuple):
    x: torch.Tensor  # [batch, queries, width]
    k: torch.Tensor  # [batch, heads / 2, keys, head size]
    v: torch.Tensor
    mask: torch.Tensor  # [batch, 1, queries, keys]
    key_pool: torch.Tensor  # [pages, PAGE, heads / 2, head size]
    value_pool: torch.Tensor
    table: torch.Tensor
    flag: torch.Tensor


def split(x, call):
    return x.unflatten(-1, (-1, call.k.shape[-1])).transpose(1, 2)


def joined(x):
    return x.transpose(1, 2).flatten(2)


def masked(m, x, call, flip):
    mask = None if flip else call.mask
    return joined(sdpa(split(x, call), call.k, call.v, mask, is_causal=flip, enable_gqa=True))


def hand_written(m, x, call, flip):
    k, v = (each.repeat_interleave(2, 1) for each in (call.k, call.v))
    scores = split(x, call) @ k.mT * 0.125
    scores = scores.masked_fill(~call.mask, -torch.inf) if flip else scores
    return joined(scores.softmax(-1) @ v)


def paged(m, x, call, flip):
    table = call.table.flip(1) if flip else call.table
    k, v = (pool[table].flatten(1, 2).transpose(1, 2) for pool in (call.key_pool, call.value_pool))
    return joined(sdpa(split(x, call), k, v, enable_gqa=True))


def around_cond(m, x, call, flip):
    def branch(x):
        return (x.mul_(-0.5) if flip and COND_MAY_WRITE else x * 2).mean()

    x = x + 1
    first = m.layers[0](x)
    mean = torch.cond(call.flag, branch, lambda x: x.mean(), (x,))
    return first + m.layers[1](x) + mean


def convolved(m, x, call, flip):
    return F.silu(m.conv(x.mT)[..., : x.shape[1]], inplace=flip).mT


STEPS = [
    lambda m, x, call, flip: F.gelu(m.layers[2](x)) if flip else m.layers[2](x),
    lambda m, x, call, flip: F.silu(m.layers[0](x)) * m.layers[1](x),
    *(masked, hand_written, paged, around_cond, convolved),
]

WRITES = [
    lambda layer: None,
    lambda layer: layer.weight.neg_(),
    lambda layer: layer.weight.data.copy_(layer.weight.flip(0)),
    lambda layer: torch._foreach_neg_([layer.weight.data]),
    lambda layer: layer.load_state_dict({"weight": layer.weight.flip(1)}, False, assign=True),
]


class Program(nn.Module):
    def __init__(self, rng, width):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(width, width, bias=i == 2) for i in range(3))
        self.conv = nn.Conv1d(width, width, 4, padding=3, groups=width)
        self.plan = [(step, rng.random() < 0.5) for step in rng.sample(STEPS, rng.randint(1, 2))]

    def forward(self, *tensors):
        call = Call(*tensors)
        return [step(self, call.x, call, flip) for step, flip in self.plan]


def calls(rng, scale):
    """The first is compiled for its own sizes, and the second makes those that differ dynamic."""
    batch = rng.choice([1, 3])
    for queries, pages in zip(rng.sample(scale.lengths, 3), scale.pages * 2):
        keys = rng.choice([n for n in scale.lengths[1:] if n != queries or rng.random() < 0.3])
        head = scale.heads // 2, scale.head_size
        x = torch.randn(batch, queries, scale.heads * scale.head_size)
        k, v = (torch.randn(batch, head[0], keys, head[1]) for _ in "kv")
        visible = torch.arange(keys) < torch.randint(1, keys + 1, (batch, 1, queries, 1)) // 2 + 1
        pools = (torch.randn(pages, PAGE, *head) for _ in "kv")
        table = torch.randint(pages, (batch, min(scale.pages) // 3 + 1))
        yield Call(x, k, v, visible, *pools, table, torch.tensor(rng.random() < 0.7))


def serve(seed, scale, compile):
    """The kernels that were chosen, once each call has been compared with eager's in fp32."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    with torch.device(scale.device):
        program = Program(rng, scale.heads * scale.head_size).bfloat16()
        given = list(calls(rng, scale))
    run = compile(program)
    for call in [*given, given[-1]]:
        args = [x.bfloat16() if x.is_floating_point() else x for x in call]
        weights = {name: x.float() for name, x in program.named_parameters()}
        with torch.compiler.set_stance("force_eager"):
            wide = tuple(map(accuracy.widened, args))
            truths = torch.func.functional_call(program, weights, wide)
        for (step, _), got, truth in zip(program.plan, run(*args), truths, strict=True):
            assert (error := accuracy.error(got, truth)) < 0.015, f"{step.__name__}: {error}"
        rng.choice(WRITES)(rng.choice(program.layers))
    decisions = rocmfx.report().decisions
    faults = [x.reason for x in decisions if "failed" in x.reason or x.pass_name == "graph"]
    assert not faults, faults
    return [x.kernel for x in decisions if x.applied]


@pytest.mark.parametrize("first", range(0, 12, 4))
def test_random_programs_stay_right_as_their_calls_change(first, stopwatch, monkeypatch):
    monkeypatch.setattr(buckets, "_LENGTHS", (4, 12, 40))  # the interpreter is slow
    stopwatch.times, kernels = lambda: random.Random(stopwatch.count).uniform(40, 100), []
    for seed in range(first, first + 4):
        torch.compiler.reset()
        rocmfx.reset()
        options = {"select": "measure", "emulate": GLUON_TARGETS[seed % 3], "dynamic": None}
        kernels += serve(seed, SMALL, functools.partial(compiled, **options))
    assert len(kernels) >= 3


def campaign(seeds, mode):
    for module in ("torch._inductor.compile_fx", "rocmfx.pipeline", "rocmfx.backend"):
        importlib.import_module(module)  # once, and not in each forked process
    cross_compile.warm_up()
    compile = functools.partial(torch.compile, backend="rocmfx", mode=mode)
    jobs = [functools.partial(torch.no_grad()(serve), seed, LARGE, compile) for seed in seeds]
    kernels, failures = collections.Counter(), 0
    for index, result in subprocesses.run_each(jobs, 600, len(os.sched_getaffinity(0))):
        if isinstance(result, subprocesses.Crash):
            failures += 1
            print(f"seed {seeds[index]} FAILED: {result.reason}", flush=True)
        else:
            kernels.update(result)
            print(f"seed {seeds[index]}: {len(result)} rewrites", flush=True)
    print(f"{len(seeds)} programs, {failures} failed. Rewrites: {dict(kernels)}")
    return failures


if __name__ == "__main__":
    # Asking CUDA whether there is a GPU would keep the forked processes from using it.
    os.environ |= {"PYTORCH_NVML_BASED_CUDA_CHECK": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    torch.set_num_threads(1)
    first, last, *mode = sys.argv[1:]
    sys.exit(campaign(range(int(first), int(last) + 1), mode[0] if mode else None) > 0)
