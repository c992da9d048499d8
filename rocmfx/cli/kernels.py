"""`rocmfx kernels`: compile every configuration that a target can be given, and read the result."""

import argparse
import json
import sys

from rocmfx import messages, targets
from rocmfx.checks import gate, machine_code
from rocmfx.checks.gate import Record
from rocmfx.kernels.base import why_not_gpu
from rocmfx.messages import UsageError

_KINDS = {"matrix": "Matrix", "vector": "Vector", "lds": "LDS", "memory": "Memory"}


def run(arguments: argparse.Namespace) -> int:
    target = targets.named(arguments.target)
    if target.vendor != "amd":
        raise UsageError(f"{target.name} is not an AMD target: try --target gfx942")
    if reason := why_not_gpu(target):
        raise UsageError(reason)
    chosen = [
        case for case in gate.cases(target, arguments.defaults) if arguments.only in case[0].name
    ]
    if not chosen:
        raise UsageError(f"no kernel for {target.name} has {arguments.only!r} in its name")
    records, failures = gate.compile_all(chosen, target)
    print(json.dumps(records, indent=1) if arguments.json else _table(records))
    failures += [f"{_title(x)} {fault}" for x in records for fault in x["faults"]]
    for failure in failures:
        print(f"rocmfx: {failure}", file=sys.stderr)
    return 1 if failures else 0


def _title(record: Record) -> str:
    return f"{record['kernel']} {record['tile']} ({record['function']}) on {record['problem']}"


def _table(records: list[Record]) -> str:
    rows = [
        ("Kernel", "Function", "Tile", "VGPRs", "Spills", "LDS bytes", "Waves", *_KINDS.values())
    ]
    for x in records:
        loop = machine_code.by_kind(x["main_loop"] or x["instructions"])
        figures = x["vgprs"], x["spills"], x["lds_bytes"], f"{x['waves_per_simd']:g}"
        names = x["kernel"], x["function"], ",".join(map(str, x["tile"])) or "-"
        rows.append(tuple(map(str, (*names, *figures, *(loop[kind] for kind in _KINDS)))))
    legend = (
        "Waves are per SIMD. The last four columns count instructions, in the main loop if any."
    )
    return "\n".join([*messages.aligned(list(dict.fromkeys(rows))), "", legend])
