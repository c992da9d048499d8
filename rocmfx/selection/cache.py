"""Measurements on disk, so that a second process measures nothing.

Each problem has one small JSON file, which appears whole by a rename. So any number of
processes can share a folder with no locks, and one that is killed leaves nothing half written.
docs/choosing.md gives the format.
"""

import contextlib
import dataclasses
import hashlib
import json
import os
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from rocmfx import _triton, messages
from rocmfx._torch import inductor
from rocmfx.checks.timing import Timing
from rocmfx.kernels import aiter_library

FORMAT_VERSION = 1

Outcome = Timing | str
"""A time, or the reason why there is none."""

_in_memory: dict[Path, dict[str, Outcome]] = {}


def default_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "rocmfx")


def fingerprint(device: torch.device, problem: Sequence[object]) -> str:
    """The key for a problem on this GPU with this software."""
    card: object = device.type
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        card = properties.name, properties.multi_processor_count  # partitioned cards differ
    software = (
        inductor.source_digest(),
        torch.__version__,
        _triton.triton.__version__,
        aiter_library.version(),
    )
    switches = torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()
    return hashlib.sha256(repr((card, software, switches, problem)).encode()).hexdigest()[:40]


class MeasurementCache:
    def __init__(self, folder: Path | None) -> None:
        self.folder = (folder or default_folder()) / "measurements"

    def load(self, key: str) -> dict[str, Outcome]:
        path = self.folder / f"{key}.json"
        if path not in _in_memory:
            try:
                _in_memory[path] = _decode(json.loads(path.read_bytes()), key)
            except (FileNotFoundError, NotADirectoryError):
                return {}
            except (
                OSError,
                ValueError,
                TypeError,
                KeyError,
                AttributeError,
                RecursionError,
            ) as error:
                self._warn(f"{path.name} cannot be used ({messages.one_line(error)})")
                return {}
        return dict(_in_memory[path])

    def store(
        self, key: str, outcomes: Mapping[str, Outcome], lasts: Callable[[Outcome], bool]
    ) -> None:
        """Remember `outcomes` in this process, and on disk those for which `lasts` holds."""
        path = self.folder / f"{key}.json"
        _in_memory[path] = dict(outcomes)
        kept = {
            label: dataclasses.asdict(outcome) if isinstance(outcome, Timing) else outcome
            for label, outcome in outcomes.items()
            if lasts(outcome)
        }
        content = {
            "version": FORMAT_VERSION,
            "key": key,
            "outcomes": kept,
            "check": _checksum(kept),
        }
        try:
            if not _is_newer(path):
                write_whole(path, json.dumps(content, indent=1))
        except OSError as error:
            self._warn(f"it cannot be written ({messages.one_line(error)})")

    def _warn(self, trouble: str) -> None:
        mend = "Choices stay right but are measured again; cache_dir sets another folder."
        messages.warn_once("cache", f"in the cache {self.folder}, {trouble}. {mend}")


def write_whole(path: Path, text: str) -> None:
    """Write a file that no other process sees until it is complete. Raises OSError."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _checksum(outcomes: Any) -> str:
    return hashlib.sha256(json.dumps(outcomes, sort_keys=True).encode()).hexdigest()[:16]


def _decode(content: Any, key: str) -> dict[str, Outcome]:
    if content["version"] != FORMAT_VERSION:
        raise ValueError(f"its format is version {content['version']}, not {FORMAT_VERSION}")
    if content["key"] != key or content["check"] != _checksum(content["outcomes"]):
        raise ValueError("it has been altered")
    return {k: v if isinstance(v, str) else Timing(**v) for k, v in content["outcomes"].items()}


def _is_newer(path: Path) -> bool:
    try:
        return bool(json.loads(path.read_bytes())["version"] > FORMAT_VERSION)
    except (OSError, ValueError, TypeError, KeyError, RecursionError):
        return False
