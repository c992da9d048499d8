"""Greedy generation with a static KV cache: one compiled graph serves every token."""

import torch
from machine import DEVICE, OPTIONS
from transformers import AutoModelForCausalLM, AutoTokenizer, CompileConfig, StaticCache

import rocmfx

NAME = "distilbert/distilgpt2"

model = AutoModelForCausalLM.from_pretrained(NAME).to(DEVICE, torch.bfloat16)
tokenizer = AutoTokenizer.from_pretrained(NAME)
prompt = tokenizer("The capital of the United States is Washington", return_tensors="pt").to(DEVICE)
settings = {"max_new_tokens": 32 if DEVICE == "cuda" else 2, "do_sample": False}
settings |= {"pad_token_id": tokenizer.eos_token_id}
print("eager: ", tokenizer.decode(model.generate(**prompt, **settings)[0]))

# transformers compiles the decoding step itself, with the backend that it is given.
options = OPTIONS | {"mode": "reduce-overhead"}
if DEVICE == "cpu":
    options["exclude"] = ["lm_head"]  # its 50257 outputs would take minutes to emulate
config = CompileConfig(backend="rocmfx", mode=None, options=options)
config._compile_all_devices = True  # by default it compiles only for a GPU

# One cache serves every prompt, so nothing is compiled or recorded again. See docs/generating.md.
cache = StaticCache(model.config, max_cache_len=64)
cache.reset()  # before each prompt
tokens = model.generate(**prompt, **settings, past_key_values=cache, compile_config=config)
print("rocmfx:", tokenizer.decode(tokens[0]))
print(rocmfx.report())
