import logging

import pytest
import torch

import rocmfx
from rocmfx.selection import aiter_probe, cache


@pytest.fixture
def starts(monkeypatch, caplog, tmp_path):
    """Turns storing on. `starts.is_warm(call)` makes the call as a new process would."""
    monkeypatch.delenv("ROCMFX_STORE_GRAPHS")
    caplog.set_level(logging.INFO, "rocmfx")

    class Starts:
        def is_warm(self, call, *args, **options):
            torch.compiler.reset()
            rocmfx.reset()
            cache._in_memory.clear()
            aiter_probe._passed.clear()
            caplog.clear()
            call(*args, **options)
            return "using the stored graph" in caplog.text

        def repeats(self, call, *args, **options):
            """Whether the call is cold, then warm with the same report."""
            if self.is_warm(call, *args, **options):
                return False
            report = rocmfx.report()
            return self.is_warm(call, *args, **options) and rocmfx.report() == report

        @property
        def log(self):
            return caplog.text

        @property
        def files(self):
            return sorted(tmp_path.glob("choices/graphs/*"))

    return Starts()


@pytest.fixture
def layer():
    return torch.nn.Linear(64, 32, dtype=torch.bfloat16)
