"""Stored and saved graphs under Inductor itself, and in a process that has never seen them."""

import functools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters

import rocmfx
from rocmfx._torch import inductor, saving
from tests.stored import second_process as models
from tests.support import normal

ROOT = Path(__file__).parents[2]
KERNELS = ["triton.linear"]


def save(folder):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        # torch 2.10 guards on the gradient mode of the last ordinary compile, under Inductor too.
        torch.compile(torch.sin, backend="eager")(normal(1))
        ahead = models.fast(models.apply, fullgraph=True)
        run = ahead.aot_compile(
            ((model := models.Layer(), normal(3, 64, device=models.DEVICE)), {})
        )
    assert models.kernels_of(lambda x: run(model, x), model) == KERNELS
    run.save_compiled_function(str(folder / "saved"))


def test_a_second_process_needs_no_pass_and_no_other_kernel(starts, tmp_path, monkeypatch):
    expected = {"called": KERNELS}
    assert not starts.is_warm(models.called)
    misses = counters["aot_autograd"]["autograd_cache_miss"]
    assert starts.is_warm(models.called)
    assert counters["aot_autograd"]["autograd_cache_miss"] == misses
    if saving.IS_POSSIBLE:
        from torch._dynamo.package import DynamoCache

        monkeypatch.setattr(DynamoCache, "path_prefix", lambda: str(tmp_path / "dynamo"))
        save(tmp_path)
        assert models.precompiled() == KERNELS
        expected |= {"loaded": KERNELS, "precompiled": KERNELS}
    command = [sys.executable, "-m", "tests.stored.second_process", str(tmp_path)]
    threads = {"OMP_NUM_THREADS": str(torch.get_num_threads())}  # on which a saved graph guards
    output = subprocess.check_output(command, cwd=ROOT, env=os.environ | threads)
    found = json.loads(output.splitlines()[-1])
    modules = found.pop("modules")
    assert found == expected and "rocmfx.kernels.linear" in modules
    unused = ("rocmfx.passes", "rocmfx.pipeline", "rocmfx.kernels.attention")
    assert [name for name in modules if name.startswith(unused)] == []


@pytest.mark.skipif(not saving.IS_POSSIBLE, reason="this torch saves only Inductor's graphs")
def test_a_loaded_graph_follows_its_weights_and_needs_its_rocmfx(tmp_path, monkeypatch):
    save(tmp_path)
    with (tmp_path / "saved").open("rb") as file:
        run = torch.compiler.load_compiled_function(file)
    for model in (models.Layer(), models.Layer().share_memory()):
        for _ in range(2):
            models.kernels_of(functools.partial(run, model), model)
            model.layer.weight.data.neg_()
    monkeypatch.setattr(inductor, "source_digest", lambda: "another")
    with pytest.raises(RuntimeError, match="another version of rocmfx"):
        models.loaded(tmp_path)


@pytest.mark.skipif(not saving.IS_POSSIBLE, reason="this torch saves only Inductor's graphs")
@pytest.mark.parametrize("why", ["quantised", "another rocmfx"])
def test_precompiling_compiles_again_where_a_saved_graph_will_not_do(why, tmp_path, monkeypatch):
    from torch._dynamo.package import DynamoCache

    monkeypatch.setattr(DynamoCache, "path_prefix", lambda: str(tmp_path / "dynamo"))
    model = models.Layer()
    with monkeypatch.context() as patch, torch._dynamo.config.patch(caching_precompile=True):
        if why == "quantised":
            patch.setenv("ROCMFX_QUANTIZE", "mxfp4_w4a16")
        else:
            patch.setattr(inductor, "source_digest", lambda: "another")
        models.fast(model)(normal(3, 64, device=models.DEVICE))
        torch.compiler.save_cache_artifacts()
    torch.compiler.reset()
    rocmfx.reset()
    refusals = counters["dynamo_cache"]["dynamo_cache_error"]
    monkeypatch.setattr("torch._dynamo.package.logger.warning", lambda *args, **named: None)
    assert models.precompiled() == KERNELS
    assert counters["dynamo_cache"]["dynamo_cache_error"] == refusals + 1
