"""Finding AMD's aiter, which is optional, and its functions."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from pathlib import Path
from typing import Any

INSTALL = "install it from source, as https://github.com/ROCm/aiter describes"


def function(path: str) -> Callable[..., Any]:
    """`aiter.<path>`. Call it by keyword: aiter inserts parameters between releases."""
    found = _look_up(path)
    if isinstance(found, str):
        raise ImportError(found)
    return found


def why_missing(*paths: str) -> str | None:
    """Why one of these functions cannot be called, with the mend; None if all can."""
    return next((found for found in map(_look_up, paths) if isinstance(found, str)), None)


def forget() -> None:
    """Look again next time, as after installing aiter."""
    _why_not_imported.cache_clear()
    _look_up.cache_clear()


@functools.cache
def _why_not_imported() -> str | None:
    try:
        spec = importlib.util.find_spec("aiter")  # a dotted name here would import the package
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return f"aiter is not installed: {INSTALL}"
    folders = spec.submodule_search_locations or []
    if not any(Path(folder, "ops", "shuffle.py").is_file() for folder in folders):
        return f"the installed package named aiter is not AMD's: uninstall it, then {INSTALL}"
    try:
        importlib.import_module("aiter")
    except Exception as error:  # without ROCm it raises RuntimeError
        return f"aiter failed to import ({type(error).__name__}: {error})"
    return None


@functools.cache
def _look_up(path: str) -> Callable[..., Any] | str:
    if reason := _why_not_imported():
        return reason
    module, _, name = f"aiter.{path}".rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except Exception:
        return f"this build of aiter has no {path}: update it, and leave AITER_TRITON_ONLY unset"
