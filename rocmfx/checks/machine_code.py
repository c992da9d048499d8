"""Reading compiled AMD kernels: registers, LDS, occupancy and instructions. Counts, not timings."""

import collections
import re
from dataclasses import dataclass
from typing import Any

from rocmfx._triton import barriers
from rocmfx.targets import Target

_KINDS = {  # the first that matches
    "matrix": r"v_(s?mfma|s?wmma)",
    "lds": r"ds_",
    "memory": r"(buffer|global|flat|tensor|scratch)_",
    "vector": r"v_",
    "scalar": r"",
}
_LOADS = {16: "x4|b128", 12: "x3|b96", 8: "x2|b64", 4: "dword|b32", 1: "byte|[bui]8", 2: ""}


@dataclass(frozen=True)
class MachineCode:
    function: str
    vgprs: int
    """Accumulation registers included."""
    spills: int
    scratch_bytes: int
    lds_bytes: int
    waves_per_simd: float
    instructions: dict[str, int]
    main_loop: dict[str, int]
    """The instructions of the loop with the most matrix work, else of that which loads most.

    Of several with as much matrix work, it is the shortest: the others handle edges and masks.
    """
    unwaited_barriers: int

    def wide_share(self) -> float | None:
        """How much of the main loop's loads, in bytes, goes 128 bits a lane. None without any."""
        loads = _loads(self.main_loop)
        if any(mnemonic.startswith("tensor_load") for mnemonic in self.main_loop):
            return 1.0  # the tensor data mover takes whole tiles, and no lanes
        return loads[16] / loads.total() if loads else None

    def faults(self, target: Target) -> list[str]:
        """The limits that every kernel has to keep, and this one does not."""
        broken = {
            f"spills {self.spills} registers": self.spills,
            f"uses {self.scratch_bytes} bytes of scratch memory": self.scratch_bytes,
            f"needs {self.lds_bytes} bytes of LDS": self.lds_bytes > target.shared_bytes,
            f"leaves room for {self.waves_per_simd:g} waves a SIMD": self.waves_per_simd < 2,
            "reaches a barrier before its writes to LDS are done": self.unwaited_barriers,
        }
        return [fault for fault, holds in broken.items() if holds]


def read(compiled: Any, target: Target) -> MachineCode:
    """`compiled` is one of the kernels that `_triton.cross_compiling` yields."""
    text, lds = compiled.asm["amdgcn"], compiled.metadata.shared

    def figure(name: str) -> int:
        found = re.search(rf"{re.escape(name)}:\s*(\d+)", text)
        if found is None:
            raise ValueError(f"the assembly of {compiled.name} does not give its {name}")
        return int(found[1])

    # LLVM counts registers only, because Triton asks for its LDS at launch. A workgroup runs on
    # one compute unit or, in RDNA's default mode, on a pair.
    units = 2 if target.paired_units and figure(".workgroup_processor_mode") else 1
    groups = units * target.shared_bytes // lds if lds else float("inf")
    waves = min(figure("; Occupancy"), groups * compiled.metadata.num_warps / units / target.simds)
    whole, loops = _instructions(text)
    main: dict[str, int] = max(loops, key=_weight, default={})
    return MachineCode(
        compiled.name,
        figure(".vgpr_count"),
        figure(".vgpr_spill_count"),
        figure(".private_segment_fixed_size"),
        lds,
        waves,
        dict(whole.most_common()),
        dict(main),
        len(barriers.unwaited(text)),
    )


def by_kind(instructions: dict[str, int]) -> collections.Counter[str]:
    kinds = collections.Counter[str]()
    for mnemonic, count in instructions.items():
        kinds[next(kind for kind, start in _KINDS.items() if re.match(start, mnemonic))] += count
    return kinds


def _loads(instructions: dict[str, int]) -> collections.Counter[int]:
    """The bytes that a lane loads from global memory, by the bytes in one load."""
    loads = collections.Counter[int]()
    for mnemonic, count in instructions.items():
        if re.match("(buffer|global|flat)_load", mnemonic):
            size = next(size for size, name in _LOADS.items() if re.search(name, mnemonic))
            loads[size] += size * count
    return loads


def _weight(loop: collections.Counter[str]) -> tuple[int, int]:
    matrix = by_kind(loop)["matrix"]
    return matrix, -loop.total() if matrix else _loads(loop).total()


def _instructions(text: str) -> tuple[collections.Counter[str], list[collections.Counter[str]]]:
    """Of the whole kernel, and of each loop. LLVM's comments say which loop a block is in."""
    whole, loops = (
        collections.Counter[str](),
        collections.defaultdict[str, Any](collections.Counter),
    )
    code = text.partition(".amdhsa_kernel")[0]
    for block in re.split(r"^(?=\.LBB\w+:|; %bb\.\d+:)", code, flags=re.MULTILINE):
        mnemonics = re.findall(r"^\s+([a-z]+_\w+)", block, re.MULTILINE)
        whole.update(mnemonics)
        starts = re.match(r"\.L(BB\w+):", block) if "Loop Header:" in block else None
        if loop := starts or re.search(r"in Loop: Header=(\w+)", block):
            loops[loop[1]].update(mnemonics)
    return whole, list(loops.values())
