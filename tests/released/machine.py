"""Lets the examples run anywhere: on the GPU if there is one, else emulating an MI300X."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
OPTIONS = {} if DEVICE == "cuda" else {"emulate": "mi300x", "select": "force"}
