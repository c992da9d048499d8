"""See what rocmfx would do to a model for an MI355X, change that with options, and dump the graph.

Nothing is compiled or run, and the model has no weights. Give a folder to keep the dump there.
"""

import sys
import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import rocmfx

with torch.device("meta"):
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=4, num_key_value_heads=8)).bfloat16()
    tokens = torch.zeros(1, 1024, dtype=torch.long)

folder = sys.argv[1] if len(sys.argv) > 1 else tempfile.mkdtemp(prefix="rocmfx-")
for options in ({}, {"merge_linears": False, "exclude": ["lm_head"], "dump_dir": folder}):
    print(f"\nWith options={options}:")
    print(rocmfx.explain(model, tokens, use_cache=False, target="mi355x", options=options))
print(f"\nOpen graph.html under {folder} in a browser.")
