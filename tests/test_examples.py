"""The examples and the manual's code run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXPECTED = {
    "classify_images": "grouped_conv",
    "flags_and_dumps": "excluded by 'lm_head'",
    "generate_text": "transformer.h.*.attn",
    "mxfp4": "linear_4bit",
    "own_kernel": "triton.my_tanh",
    "swap_loras": "pixel art: relative error",
}


def run(name, *arguments, **environment):
    command = sys.executable, ROOT / "examples" / f"{name}.py", *arguments
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    if "couldn't connect to" in done.stderr:
        pytest.skip("the model hub cannot be reached")
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("name", EXPECTED)
def test_example(name, tmp_path):
    assert EXPECTED[name] in run(name, str(tmp_path), ROCMFX_STRICT="1")


def test_fine_tuning_through_the_trainer(tmp_path):
    """On a tiny model in a folder, which needs no download."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({"?": 0, "the": 1, "a": 2, "is": 3}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 8}
    config = LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=1)
    LlamaForCausalLM(config).save_pretrained(tmp_path)
    text = run("fine_tune", str(tmp_path), "--steps=4", ROCMFX_STRICT="1")
    first, *_, last = map(float, re.findall(r"'loss': '?([\d.]+)", text))
    assert "triton.attention_backward" in text and last < first


def test_quickstart_with_no_model_hub_says_that_its_weights_are_random(tmp_path):
    text = run("quickstart", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path), ROCMFX_STRICT="1")
    assert "the weights are random" in text and "N=2 is not a multiple of 16" in text
    assert re.search(r"Places emulated: .*gluon.attention in 1, .*triton.linear in", text)
    assert float(re.search(r"error against eager: (\S+)", text)[1]) < 0.1


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_lead_somewhere(page, aiter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = page.read_text()
    model, x = torch.nn.Linear(64, 32).bfloat16(), torch.randn(4, 64).bfloat16()
    scope = {"torch": torch, "rocmfx": sys.modules["rocmfx"], "model": model, "x": x}
    for code in re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        exec(compile(code, str(page), "exec"), scope)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_released_example_of_a_kernel_still_runs_and_its_operation_is_swept():
    """`released/` holds it as a717251 had it. It must never be edited."""
    code = """
import own_kernel
from rocmfx.cli import main
raise SystemExit(main(["kernels", "--target", "gfx942", "--only", "my_tanh"]))
"""
    paths = os.pathsep.join(map(str, (ROOT, ROOT / "tests" / "released")))
    environment = os.environ | {"PYTHONPATH": paths, "ROCMFX_STRICT": "1"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert "Replaced 1 of 1" in output and "tanh_kernel" in output
