"""The files of stored graphs. Each appears whole, by a rename, so processes can share a folder."""

import hashlib
import json
from pathlib import Path
from typing import Any

from rocmfx import messages
from rocmfx.selection import cache

FORMAT_VERSION = 1


def path_of(key: str, cache_dir: Path | None) -> Path:
    return (cache_dir or cache.default_folder()) / "graphs" / f"{key}.jsonl"


def read(path: Path) -> Any:
    """None if there is no such file. Raises if it is damaged, or in another format."""
    try:
        first, _, body = path.read_bytes().partition(b"\n")
    except (FileNotFoundError, NotADirectoryError):
        return None
    if (version := json.loads(first)["version"]) != FORMAT_VERSION:
        raise ValueError(f"its format is version {version}, not {FORMAT_VERSION}")
    if json.loads(first) != _heading(path, body):
        raise ValueError("it has been altered")
    return json.loads(body)


def write(path: Path, content: Any) -> None:
    body = json.dumps(content, separators=(",", ":")) + "\n"
    try:
        cache.write_whole(path, f"{json.dumps(_heading(path, body.encode()))}\n{body}")
    except OSError as error:
        warn(path, f"it cannot be written ({messages.one_line(error)})")


def warn(path: Path, trouble: str) -> None:
    mend = "Results stay right but the graph is rewritten again; cache_dir sets another folder."
    messages.warn_once("cache", f"in the cache {path.parent}, {trouble}. {mend}")


def _heading(path: Path, body: bytes) -> dict[str, Any]:
    check = hashlib.sha256(body).hexdigest()[:16]
    return {"version": FORMAT_VERSION, "key": path.stem, "check": check}
