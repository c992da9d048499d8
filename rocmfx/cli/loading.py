"""What every source of models shares: the request, the result, and optional libraries."""

import importlib
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch

from rocmfx.messages import UsageError


@dataclass
class Loaded:
    model: Any
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """How it differs from the model that was named."""


@dataclass(frozen=True)
class Request:
    batch: int = 1
    length: int | None = None
    dtype: torch.dtype = torch.bfloat16
    trust_remote_code: bool = False


def library(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        missing = (error.name or name).partition(".")[0]
        package = "transformers" if missing == "huggingface_hub" else missing  # which brings it
        mend = f"pip install {package}"
        if package == "timm":  # pip's own choice of torchvision would replace torch
            mend = f"install torchvision from where your torch came, then {mend}"
        raise UsageError(f"this needs {missing}, which is not installed: {mend}") from error
