"""The records of which source of each kernel has run on a GPU, or in the emulator."""

import json
from pathlib import Path
from typing import Any, Literal, NamedTuple

from rocmfx.kernels.base import Kernel
from rocmfx.messages import UsageError
from scripts.evidence.sources import Sources

FILE = Path(__file__).with_name("records.json")
VERSION = 1

Word = Literal["ran", "emulated"]
WORDS: tuple[Word, ...] = ("ran", "emulated")
"""The strongest first."""


class Claim(NamedTuple):
    kernel: str
    target: str
    word: Word


class Record(NamedTuple):
    digest: str | None
    """Of the source for which the claim holds. None if that is unknown, or it has since failed."""
    on: str
    """What ran it."""


Records = dict[Claim, Record]


def digest_of(kernel: Kernel[Any], sources: Sources) -> str:
    return sources.digest(f"{type(kernel).__module__}.{type(kernel).__name__}")


def load(file: Path = FILE) -> Records:
    mend = "restore it from git"
    try:
        data = json.loads(file.read_bytes())
        if data["version"] != VERSION:
            raise UsageError(f"{file} has version {data['version']}, and not {VERSION}: {mend}")
        records = {
            Claim(x["kernel"], x["target"], x["word"]): Record(x["digest"], x["on"])
            for x in data["records"]
        }
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(f"{file} cannot be read ({error!r}): {mend}") from error
    if unknown := [claim.word for claim in records if claim.word not in WORDS]:
        raise UsageError(f"{file} has the word {unknown[0]!r}: write one of {WORDS}")
    return records


def save(records: Records, file: Path = FILE) -> None:
    """One record a line, in order, so that a diff shows which were renewed."""
    rows = (json.dumps(claim._asdict() | x._asdict()) for claim, x in sorted(records.items()))
    draft = file.with_suffix(".new")
    draft.write_text(f'{{"version": {VERSION}, "records": [\n' + ",\n".join(rows) + "\n]}\n")
    draft.replace(file)
