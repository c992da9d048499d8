"""Fine-tuning a pretrained model with LoRA, on packed text, through transformers' Trainer."""

import argparse
import os
import random
import tempfile
from pydoc_data.topics import topics

import torch
from machine import DEVICE, OPTIONS
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments, set_seed

import rocmfx

MODEL = "HuggingFaceTB/SmolLM2-135M"
# On a CPU our kernels are emulated, slowly.
STEPS, LENGTH, LAYERS = (200, 4096, None) if DEVICE == "cuda" else (2, 64, 1)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default=MODEL, help="a name on the hub, or a folder")
parser.add_argument("--steps", type=int, default=STEPS)
parser.add_argument("--layers", type=int, default=LAYERS, help="keep only the model's first layers")
parser.add_argument("--backend", default="rocmfx", help="or inductor, to compare")
parser.add_argument("--seed", type=int, default=0)
given = parser.parse_args()
set_seed(given.seed)

# The text is Python's own reference manual. Each row holds many paragraphs, and positions that
# start again from 0 tell transformers to keep them from attending to each other.
tokenizer = AutoTokenizer.from_pretrained(given.model)
paragraphs = [text for topic in topics.values() for text in topic.split("\n\n") if len(text) > 200]
documents = [ids[: LENGTH // 2] for ids in tokenizer(paragraphs)["input_ids"]]
random.shuffle(documents)
tokens = torch.tensor([token for ids in documents for token in ids])
positions = torch.cat([torch.arange(len(ids)) for ids in documents])
rows = [
    {"input_ids": ids, "position_ids": places, "labels": ids.masked_fill(places == 0, -100)}
    for ids, places in zip(tokens.split(LENGTH), positions.split(LENGTH))
    if len(ids) == LENGTH
]

changes = {"use_cache": False} | ({"num_hidden_layers": given.layers} if given.layers else {})
model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.bfloat16, **changes)
model = get_peft_model(model, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))

rocmfx.register_with_accelerate()
os.environ |= {f"ROCMFX_{name.upper()}": value for name, value in OPTIONS.items()}
with tempfile.TemporaryDirectory() as folder:
    settings = TrainingArguments(
        folder,
        torch_compile_backend=given.backend,
        bf16=True,
        use_cpu=DEVICE == "cpu",
        max_steps=given.steps,
        per_device_train_batch_size=1,
        learning_rate=1e-3,
        logging_steps=max(given.steps // 10, 1),
        remove_unused_columns=False,
        save_strategy="no",
        disable_tqdm=True,
        seed=given.seed,
    )
    Trainer(model, settings, train_dataset=rows).train()
print(rocmfx.report())
