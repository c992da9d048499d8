"""From MODEL on the command line to a model and inputs for it."""

import argparse
import importlib
import importlib.util
import inspect
import os
import sys
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from rocmfx import _torch, messages
from rocmfx._torch.autograd import any_needs_gradient
from rocmfx.cli import decoding, hub_models
from rocmfx.cli.loading import Loaded, Request
from rocmfx.messages import UsageError, unknown

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_DTYPES |= {str(dtype).removeprefix("torch."): dtype for dtype in _DTYPES.values()}


def load(arguments: argparse.Namespace, device: str) -> Loaded:
    """Library models are built from their configuration alone, with random weights."""
    loaded = _for_inference(arguments, device)
    if arguments.phase != "train":
        return loaded
    weights = list(loaded.model.train().parameters()) if isinstance(loaded.model, nn.Module) else []
    if not any_needs_gradient((weights, loaded.args, loaded.kwargs)):
        raise UsageError("--phase train needs a weight or an input that requires gradients")
    uncached = {"use_cache": False} if arguments.model.startswith("hf:") and _caches(loaded) else {}
    return replace(loaded, kwargs=loaded.kwargs | uncached)


def _caches(loaded: Loaded) -> bool:
    return "use_cache" in inspect.signature(loaded.model.forward).parameters


def _for_inference(arguments: argparse.Namespace, device: str) -> Loaded:
    if arguments.dtype and arguments.dtype.lower() not in _DTYPES:
        raise unknown("dtype", arguments.dtype, _DTYPES)
    dtype = _DTYPES[arguments.dtype.lower()] if arguments.dtype else None
    request = Request(
        arguments.batch, arguments.length, dtype or torch.bfloat16, arguments.trust_remote_code
    )
    source, _, name = arguments.model.partition(":")
    if arguments.phase == "decode" and source != "hf":
        raise UsageError(decoding.ONLY_LANGUAGE_MODELS)
    if source in ("hf", "timm") and name:
        with torch.device(device):
            loaded = (hub_models.from_hub if source == "hf" else hub_models.from_timm)(
                name, request
            )
        loaded = moved(loaded, None, request.dtype)
        return decoding.one_step(loaded) if arguments.phase == "decode" else loaded
    path, _, function = arguments.model.rpartition(":")
    if not path.endswith(".py"):
        forms = "hf:NAME_OR_FOLDER, timm:NAME or FILE.py:FUNCTION"
        raise UsageError(f"cannot read the model {arguments.model!r}: give {forms}")
    return moved(
        _from_file(Path(path).expanduser(), function), None if device == "meta" else device, dtype
    )


def options_of(arguments: argparse.Namespace) -> dict[str, str]:
    if bare := [text for text in arguments.option if "=" not in text]:
        raise UsageError(f"--option takes NAME=VALUE, such as attention=off, not {bare[0]!r}")
    return {name.strip(): value for name, _, value in (x.partition("=") for x in arguments.option)}


def _from_file(path: Path, name: str) -> Loaded:
    spec = importlib.util.spec_from_file_location("rocmfx_users_model", path)
    if not (path.is_file() and spec and spec.loader):
        raise UsageError(f"there is no file {path}, counting from {os.getcwd()}")
    sys.path.insert(0, str(path.absolute().parent))  # as when Python runs a script
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        raise UsageError(f"{path} fails to import, with {messages.one_line(error)}") from error
    if not callable(function := getattr(module, name, None)):
        known = [key for key, value in vars(module).items() if callable(value)]
        raise (
            unknown(f"function in {path}:", name, known)
            if known
            else UsageError(f"{path} defines no function: add {name}(), returning (model, args)")
        )
    match function():
        case (model, torch.Tensor() as x) if callable(model):
            return Loaded(model, (x,))
        case (model, dict() as kwargs) if callable(model):
            return Loaded(model, (), kwargs)
        case (model, [*args]) if callable(model):
            return Loaded(model, tuple(args))
    raise UsageError(f"{name}() in {path} must return (model, args), with args a tuple")


def moved(loaded: Loaded, device: str | None, dtype: torch.dtype | None) -> Loaded:
    def move(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device=device, dtype=dtype if tensor.is_floating_point() else None)

    if isinstance(loaded.model, nn.Module):
        nn.Module.to(loaded.model, device=device, dtype=dtype).eval()
    args, kwargs = _torch.tree_map_only(torch.Tensor, move, (loaded.args, loaded.kwargs))
    return replace(loaded, args=args, kwargs=kwargs)
