"""The table in docs/amd.md: the strongest evidence for each kernel on each target."""

import re
from typing import Any

import torch

from rocmfx import _triton, targets
from rocmfx.kernels.base import Kernel
from rocmfx.kernels.registry import OPERATIONS
from rocmfx.messages import UsageError
from rocmfx.targets import Target
from scripts.evidence.records import WORDS, Claim, Records, digest_of
from scripts.evidence.sources import ROOT, Sources

PAGE = ROOT / "docs" / "amd.md"
TRITON = (3, 8)
"""Under an older one, some kernels refuse some targets."""

_TARGETS = [target for target in targets.TARGETS.values() if target.vendor != "cpu"]
_TABLE = re.compile(r"^\| Kernel \| gfx.*\n(?:\|.*\n)+", re.MULTILINE)


def cell(kernel: Kernel[Any], target: Target, digest: str, records: Records) -> str:
    claims = (Claim(kernel.name, target.name, word) for word in WORDS)
    recorded = {claim.word: records[claim].digest for claim in claims if claim in records}
    if holding := [word for word in recorded if recorded[word] == digest]:
        return holding[0]
    if recorded:
        return "lapsed"
    unrecorded = "compiled" if target.vendor == "amd" else "not run"
    return {"aiter": "contract", "aten": "PyTorch"}.get(kernel.provider, unrecorded)


def table(records: Records) -> str:
    if reason := _triton.why_older_than(TRITON, "the table of evidence"):
        raise UsageError(reason)
    sources = Sources()
    lines = [_row(["Kernel", *(x.name for x in _TARGETS)]), "|---" * (1 + len(_TARGETS)) + "|\n"]
    for operation in OPERATIONS:
        examples = list(operation.examples(torch.device("meta")))
        for kernel in operation.kernels:
            digest, cells = digest_of(kernel, sources), [f"`{kernel.name}`"]
            for target in _TARGETS:
                takes = any(kernel.why_illegal(x, target) is None for x in examples)
                cells.append(cell(kernel, target, digest, records) if takes else "-")
            lines.append(_row(cells))
    return "".join(lines)


def with_table(page: str, text: str) -> str:
    """The page, with `text` in place of its table."""
    if len(parts := _TABLE.split(page)) != 2:
        raise UsageError(f"{PAGE} needs one table that starts with '| Kernel | gfx': restore it")
    return text.join(parts)


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |\n"
