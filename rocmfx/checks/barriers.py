"""Finding a barrier that a wave can pass while one of its writes to LDS is still under way.

Another wave may then read the old bytes. Triton asks for a wait before each barrier, but LLVM can
drop the one at the start of a loop whose last turn ended with a write.
"""

import re

_LINE = re.compile(r"^(\.LBB\w+):|^\s+([a-z]+_\w+[^;\n]*)", re.MULTILINE)
_WRITE = re.compile(r"ds_(write|store)")
_BARRIER = re.compile(r"s_barrier(_signal)?\b")
_WAIT = re.compile(r"lgkmcnt\((\d+)\)|^s_wait_\w*dscnt (0x\w+)")
_BRANCH = re.compile(r"s_(c?)branch\w* (\.LBB\w+)")
_COUNT_BITS = 0x3F  # a wait for two counters has the other's number above these


def unwaited(assembly: str) -> int:
    """How many such barriers there are."""
    lines = [label or instruction for label, instruction in _LINE.findall(assembly)]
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
            found.add(place)
            continue
        if line.startswith("s_endpgm") or (wait and _left_by(wait) <= after):
            continue
        if branch:
            pending.append((lines.index(branch[2]), after))
        if not branch or branch[1]:
            pending.append((place + 1, after + line.startswith("ds_")))
    return len(found)


def _left_by(wait: re.Match[str]) -> int:
    return int(wait[1] or wait[2], 0) & _COUNT_BITS
