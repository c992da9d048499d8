"""Modules that are built on first use, and a record of what each process did.

If `AITER_STAND_IN_LOG` names a file, each import and build adds a line: the process id, the event.
"""

import os

import torch

calls = []  # the name of each function called, in order
built = set()

_OPENED_IN = os.getpid()


def log(event):
    if path := os.environ.get("AITER_STAND_IN_LOG"):
        with open(path, "a") as file:
            print(os.getpid(), event, file=file)


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def architecture():
    return os.environ.get("GPU_ARCHS", "gfx942")


def is_capturing():
    return torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()


def build(module):
    """Where the real library compiles for minutes. Tests replace this to make a build go wrong."""


def enter(function, module):
    """What each function does before it computes."""
    require(os.getpid() == _OPENED_IN, "Cannot re-initialize CUDA in forked subprocess")
    if module not in built:
        log(f"build {module}")
        build(module)
        built.add(module)
    calls.append(function)
