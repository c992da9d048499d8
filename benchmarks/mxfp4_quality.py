"""What the `quantize` option costs a pretrained language model in perplexity. A CPU will do.

    python -m benchmarks.mxfp4_quality [MODEL [SCHEME ...]]

The text is the start of the Python language reference, which ships with Python as `pydoc_data`.
"""

import math
import sys
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, AutoTokenizer

import rocmfx

WINDOWS, LENGTH = 16, 512
SCHEMES = "fp8_w8a16", "fp8_w8a8", "mxfp4_w4a16", "mxfp4_w4a4"
_PASSES = "linear_4bit", "linear_8bit"


@torch.no_grad()
def main(name: str = "HuggingFaceTB/SmolLM2-135M-Instruct", *schemes: str) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    text = "\n".join(topics[topic] for topic in sorted(topics))
    tokens = AutoTokenizer.from_pretrained(name)(text[:100_000], return_tensors="pt").input_ids
    windows = tokens[0, : WINDOWS * LENGTH].view(WINDOWS, 1, LENGTH).to(device)
    print(f"{name}, {WINDOWS} windows of {LENGTH} tokens, Python {sys.version.split()[0]}")
    for scheme in (None, *(schemes or SCHEMES)):
        torch.compiler.reset()
        rocmfx.reset()
        options = {"quantize": scheme, "exclude": ["lm_head"]}
        run = torch.compile(model, backend="rocmfx", options=options) if scheme else model
        losses = [
            F.cross_entropy(run(x, use_cache=False).logits[0, :-1].float(), x[0, 1:]).item()
            for x in windows
        ]
        count = sum(x.applied and x.pass_name in _PASSES for x in rocmfx.report().decisions)
        perplexity = math.exp(sum(losses) / WINDOWS)
        print(f"{scheme or 'bf16':<12} {perplexity:6.2f}  {count} layers quantised", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
