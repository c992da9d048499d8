"""The models that `test_processes.py` compiles, and what its second process does with them."""

import json
import sys
from pathlib import Path

import torch
from torch import nn
from torch._dynamo.package import DynamoCache

import rocmfx

OPTIONS = {"providers": "triton", "emulate": "gfx942", "select": "force", "strict": True}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 32, dtype=torch.bfloat16, device=DEVICE)

    def forward(self, x):
        return self.layer(x)


def apply(layer, x):
    return layer(x)


def fast(model, **settings):
    return torch.compile(model, backend="rocmfx", options=OPTIONS, **settings)


def kernels_of(run, model):
    """Those that were reported, after checking the result."""
    x = torch.randn(3, 64, device=DEVICE).bfloat16()
    torch.testing.assert_close(run(x), model(x), atol=0.02, rtol=0.02)
    kernels = [each.kernel for each in rocmfx.report().decisions]
    rocmfx.reset()
    return kernels


def loaded(folder):
    with (folder / "saved").open("rb") as file:
        run, model = torch.compiler.load_compiled_function(file), Layer()
    return kernels_of(lambda x: run(model, x), model)


def precompiled():
    with torch._dynamo.config.patch(caching_precompile=True):
        kernels = kernels_of(fast(model := Layer()), model)
        torch.compiler.save_cache_artifacts()
    return kernels


def called():
    return kernels_of(fast(model := nn.Sequential(Layer())), model)


if __name__ == "__main__":
    from tests.stored import second_process as same  # whose classes the saved guards name

    with torch.no_grad():
        found = {}
        if (folder := Path(sys.argv[1])).joinpath("saved").exists():
            DynamoCache.path_prefix = lambda: str(folder / "dynamo")
            found["loaded"] = same.loaded(folder)
            with torch.compiler.set_stance("fail_on_recompile"):
                found["precompiled"] = same.precompiled()
        found["called"] = same.called()
    print(json.dumps(found | {"modules": [x for x in sys.modules if x.startswith("rocmfx.")]}))
