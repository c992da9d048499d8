"""Finding AMD's aiter, which is optional, and its functions."""

import functools
import hashlib
import importlib
import importlib.metadata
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
    for cached in (_folder, version, why_not_importable, _look_up):
        cached.cache_clear()


def why_absent() -> str | None:
    """Why there is no aiter to import. This runs none of its code."""
    return found if isinstance(found := _folder(), str) else None


@functools.cache
def version() -> str | None:
    """aiter has no `__version__`, and most people run a checkout, so its files count too."""
    if isinstance(folder := _folder(), str):
        return None
    try:
        release = importlib.metadata.version("amd-aiter")
    except importlib.metadata.PackageNotFoundError:
        release = "unreleased"
    files = sorted([*folder.glob("*.py"), *folder.glob("ops/**/*.py")])
    stamps = [
        (str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()
    ]
    return f"{release} ({hashlib.sha256(repr(stamps).encode()).hexdigest()[:8]})"


@functools.cache
def why_not_importable() -> str | None:
    if reason := why_absent():
        return reason
    try:
        importlib.import_module("aiter")
    except Exception as error:  # without ROCm it raises RuntimeError
        return f"aiter failed to import ({type(error).__name__}: {error})"
    return None


@functools.cache
def _folder() -> Path | str:
    try:
        spec = importlib.util.find_spec("aiter")  # a dotted name here would import the package
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return f"aiter is not installed: {INSTALL}"
    folders = map(Path, spec.submodule_search_locations or [])
    namesake = f"the installed package named aiter is not AMD's: uninstall it, then {INSTALL}"
    return next((x for x in folders if (x / "ops" / "shuffle.py").is_file()), namesake)


@functools.cache
def _look_up(path: str) -> Callable[..., Any] | str:
    if reason := why_not_importable():
        return reason
    module, _, name = f"aiter.{path}".rpartition(".")
    try:
        return getattr(importlib.import_module(module), name)
    except Exception:
        return f"this build of aiter has no {path}: update it, and leave AITER_TRITON_ONLY unset"
