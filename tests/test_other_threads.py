"""A server that compiles while it serves does not notice the measuring."""

import os
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn

import rocmfx
from rocmfx.checks import timing
from tests.support import normal

pytestmark = pytest.mark.gpu


def test_another_thread_samples_and_synchronises_throughout():
    done, errors, odds = threading.Event(), [], torch.rand(8, 100, device="cuda")

    def serve():
        while not done.wait(0.001):
            try:
                torch.multinomial(odds, 1).tolist()
                torch.cuda.synchronize()
            except Exception as error:
                errors.append(error)

    layer, x = nn.Linear(2048, 2048).cuda().bfloat16(), normal(4, 2048, device="cuda")
    (thread := threading.Thread(target=serve)).start()
    try:
        torch.compile(layer, backend="rocmfx")(x)
    finally:
        done.set()
        thread.join()
    assert not errors and len(rocmfx.report().decisions[0].times_us) > 1
    assert torch.randn(3, device="cuda").isfinite().all()


def test_an_allocator_that_does_not_cache():
    code = """
import torch, rocmfx
layer, x = torch.nn.Linear(512, 512).cuda().bfloat16(), torch.randn(4, 512).cuda().bfloat16()
with torch.no_grad():
    torch.compile(layer, backend="rocmfx")(x)
torch.randn(3, device="cuda")
assert rocmfx.report().decisions[0].times_us
"""
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)


def test_a_call_that_synchronises_can_be_timed():
    x = normal(1024, device="cuda")
    assert timing.time_calls([lambda: x.sum().item()]).device > 0
