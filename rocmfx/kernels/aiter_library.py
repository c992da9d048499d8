"""Finding AMD's aiter, which is optional, and its functions.

Importing aiter opens the GPU and may compile C++. Only `function`, `why_missing` and
`why_not_importable` do that, so in the user's process they wait until a probe has passed.
"""

import functools
import hashlib
import importlib
import importlib.metadata
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from rocmfx._torch import settings

INSTALL = (
    "install it from source, in a recursive clone of https://github.com/ROCm/aiter, "
    "with `AITER_USE_SYSTEM_TRITON=1 python3 setup.py develop`"
)

# The environment variables that decide which of its code aiter builds and runs.
_SWITCHES = (
    "AITER_DISABLE_FMHA_OPUS",
    "AITER_ENABLE_FMHA_OPUS",
    "AITER_JIT_DIR",
    "AITER_TRITON_ONLY",
    "ENABLE_CK",
    "GPU_ARCHS",
)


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


def why_not_on(device: torch.device) -> str | None:
    """Why aiter may not be given tensors on this device.

    Its kernels would take a CPU address for a GPU's. Without ROCm there are no such kernels:
    whatever imports there is a stand-in written in PyTorch.
    """
    if device.type != "cuda" and torch.version.hip:
        return "aiter's kernels need tensors on the GPU, and cannot be emulated"
    return None


def switches() -> dict[str, str]:
    """Those of aiter's environment variables that are set, and that can change a verdict."""
    return {name: os.environ[name] for name in _SWITCHES if name in os.environ}


def hipblaslt() -> list[tuple[str, int]]:
    """The name and size of each copy that is loaded. Its solutions' numbers differ by build."""
    if not torch.version.hip:
        return []
    try:
        lines = Path("/proc/self/maps").read_text(errors="replace").splitlines()
        files = {Path(line.split(maxsplit=5)[-1]) for line in lines if "libhipblaslt" in line}
        return sorted((file.name, file.stat().st_size) for file in files)
    except OSError:
        return []


def has_ck() -> bool:
    """False if the user has turned off Composable Kernel, AMD's library of C++ kernels."""
    try:
        return int(os.environ.get("ENABLE_CK", "1")) != 0
    except ValueError:  # aiter then fails to import, and its probe says so
        return True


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
        _import("aiter")
    except Exception as error:  # without ROCm it raises RuntimeError
        return f"aiter failed to import ({type(error).__name__}: {error})"
    return None


def _import(module: str) -> ModuleType:
    with settings.keeping_ignored_loggers():  # aiter would overwrite the user's
        return importlib.import_module(module)


@functools.cache
def _folder() -> Path | str:
    try:
        spec = importlib.util.find_spec("aiter")  # a dotted name here would import the package
    except (ImportError, ValueError):
        spec = None
    if spec is None:
        return f"aiter is not installed: {INSTALL}"
    folders = list(map(Path, spec.submodule_search_locations or []))
    if folders and spec.origin is None:  # a plain folder of that name, such as the clone itself
        return f"Python finds only the folder {folders[0]}: run from elsewhere, or {INSTALL}"
    namesake = f"the installed package named aiter is not AMD's: uninstall it, then {INSTALL}"
    return next((x for x in folders if (x / "ops" / "shuffle.py").is_file()), namesake)


@functools.cache
def _look_up(path: str) -> Callable[..., Any] | str:
    if reason := why_not_importable():
        return reason
    module, _, name = f"aiter.{path}".rpartition(".")
    try:
        return getattr(_import(module), name)
    except Exception:
        return f"this build of aiter has no {path}: update it, and leave AITER_TRITON_ONLY unset"
