"""Greedy generation with a static KV cache: one compiled graph serves every token."""

import torch
from machine import DEVICE, OPTIONS
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig

import rocmfx

NAME = "distilbert/distilgpt2"

model = AutoModelForCausalLM.from_pretrained(NAME).to(DEVICE, torch.bfloat16)
tokenizer = AutoTokenizer.from_pretrained(NAME)
prompt = tokenizer("The capital of the United States is Washington", return_tensors="pt").to(DEVICE)
settings = {"max_new_tokens": 32 if DEVICE == "cuda" else 2, "do_sample": False}
settings |= {"cache_implementation": "static", "pad_token_id": tokenizer.eos_token_id}
print("eager: ", tokenizer.decode(model.generate(**prompt, **settings, disable_compile=True)[0]))

# transformers compiles the decoding step itself, with the backend that it is given.
options = OPTIONS | {"mode": "reduce-overhead"}
config = CompileConfig(backend="rocmfx", mode=None, options=options)
config._compile_all_devices = True  # by default it compiles only for a GPU
print("rocmfx:", tokenizer.decode(model.generate(**prompt, **settings, compile_config=config)[0]))
print(rocmfx.report())
