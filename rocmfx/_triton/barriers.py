"""Mending a barrier that an AMD wave can pass while one of its writes to LDS is still under way.

Another wave may then read the old bytes. Triton asks for a wait before each barrier, but LLVM can
drop the one at the start of a loop whose last turn ended with a write.
"""

import re
from typing import Any

from triton._C.libtriton import llvm
from triton.compiler import make_backend

_LINE = re.compile(r"^(\.LBB\w+):|^\s+([a-z]+_\w+[^;\n]*)", re.MULTILINE)
_WRITE = re.compile(r"ds_(write|store)")
_BARRIER = re.compile(r"s_barrier(_signal)?\b")
_WAIT = re.compile(r"lgkmcnt\((\d+)\)|^s_wait_\w*dscnt (0x\w+)")
_BRANCH = re.compile(r"s_(c?)branch\w* (\.LBB\w+)")
_COUNT_BITS = 0x3F  # a wait for two counters has the other's number above these


def mend(compiled: Any) -> None:
    """Assemble a kernel again with the waits that it lacks. It must not have been loaded yet."""
    assembly = compiled.asm.get("amdgcn", "")
    if (text := with_waits(assembly)) != assembly:
        llvm.init_targets()  # which Triton has not done, if the kernel came from its cache
        backend = make_backend(compiled.metadata.target)
        compiled.kernel = backend.make_hsaco(text, {}, compiled.metadata)
        compiled.asm.update(amdgcn=text, hsaco=compiled.kernel)


def with_waits(assembly: str) -> str:
    for start in sorted(unwaited(assembly), reverse=True):
        is_split = assembly.startswith("s_barrier_signal", start)  # as are the counters, from gfx12
        wait = "s_wait_dscnt 0x0" if is_split else "s_waitcnt lgkmcnt(0)"
        assembly = f"{assembly[:start]}{wait}\n\t{assembly[start:]}"
    return assembly


def unwaited(assembly: str) -> set[int]:
    """Where each such barrier starts in the text."""
    matches = list(_LINE.finditer(assembly))
    lines = [x[1] or x[2] for x in matches]
    # LDS works in order, so a wait for "at most n left" covers a write with n operations after it.
    pending = [(place + 1, 0) for place, line in enumerate(lines) if _WRITE.match(line)]
    fewest_after: dict[int, int] = {}
    found = set()
    while pending:
        place, after = pending.pop()
        if place == len(lines) or fewest_after.get(place, after + 1) <= after:
            continue
        fewest_after[place], line = after, lines[place]
        wait, branch = _WAIT.search(line), _BRANCH.match(line)
        if _BARRIER.match(line):
            found.add(matches[place].start(2))
            continue
        if line.startswith("s_endpgm") or (wait and _left_by(wait) <= after):
            continue
        if branch:
            pending.append((lines.index(branch[2]), after))
        if not branch or branch[1]:
            pending.append((place + 1, after + line.startswith("ds_")))
    return found


def _left_by(wait: re.Match[str]) -> int:
    return int(wait[1] or wait[2], 0) & _COUNT_BITS
