"""Targets: the facts about a GPU architecture that kernels decide by, as plain data."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

from rocmfx.messages import unknown

if TYPE_CHECKING:
    import torch

KIB = 1024


@dataclass(frozen=True)
class Target:
    """Kernels ask these fields what a GPU can do, and never infer that from its name."""

    name: str
    vendor: Literal["amd", "nvidia", "cpu"]
    lanes: int  # threads in a wave or warp
    shared_bytes: int  # the LDS or shared memory that one workgroup may use
    compute_units: int  # of the largest card; steers how work is split, never what is legal
    chiplets: int = 1  # dies with an L2 cache of their own, to which workgroups are dealt in turn

    family: str = "portable"
    """The key of its entries in the tables of tile sizes."""
    matrix_unit: Literal["mfma", "wmma", "mma"] | None = None
    """The kind of matrix instruction. None where there is none that our Gluon kernels can name."""
    matrix_version: int = 0
    """Its version, as Gluon's layouts number them."""
    matrix_depth: int = 16
    """The K that one 16x16 matrix instruction sums, in fp16 or bf16."""
    matrix_triton: tuple[int, int] = (0, 0)
    """The first Triton that gives `tl.dot` that instruction."""
    copies: Literal["registers", "direct", "tdm", "cp.async"] = "registers"
    """How tiles reach shared memory: through registers, by AMD's loads straight into LDS, by its
    tensor data mover, or by NVIDIA's asynchronous copies."""
    transposing_loads: bool = False
    """Loads from shared memory can transpose a 16-bit tile."""
    warpgroups: bool = False
    """It has Hopper's `wgmma`, and the copy engine (TMA) that feeds it."""
    native_bf16: bool = True
    """One instruction rounds fp32 to bf16."""
    native_tanh: bool = False
    fp4_matrix: bool = False
    """Its matrix instructions multiply MXFP4 as it is."""
    fp4_conversion: bool = False
    """It has `v_cvt_scalef32_pk_*`, which convert to and from FP4."""
    overlaps_launches: bool = False
    """A kernel may start while the one before it drains."""

    @property
    def capability(self) -> int:
        """NVIDIA's number for the architecture, such as 90. It is 0 for other vendors."""
        return int(self.name.removeprefix("sm_")) if self.vendor == "nvidia" else 0

    def __hash__(self) -> int:  # launchers look tiles up by target, so this has to be quick
        return hash(self.name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from an older rocmfx lacks the newer fields, which its architecture gives."""
        vars(self).update(vars(of_architecture(state["name"])) | state)


def _nvidia(name: str, shared_bytes: int, compute_units: int) -> Target:
    """With what every NVIDIA GPU of this generation has."""
    plain = Target(name, "nvidia", 32, shared_bytes, compute_units)
    return replace(
        plain,
        matrix_unit="mma",
        matrix_version=2,
        copies="cp.async",
        transposing_loads=True,
        native_tanh=True,
        overlaps_launches=plain.capability >= 90,
    )


_GFX90A = Target(
    "gfx90a",
    "amd",
    lanes=64,
    shared_bytes=64 * KIB,
    compute_units=110,
    family="gfx90a",
    matrix_unit="mfma",
    matrix_version=2,
    native_bf16=False,
)
_GFX942 = replace(
    _GFX90A, name="gfx942", family="gfx942", compute_units=304, chiplets=8, matrix_version=3
)
_GFX950 = Target(
    "gfx950",
    "amd",
    lanes=64,
    shared_bytes=160 * KIB,
    compute_units=256,
    chiplets=8,
    family="gfx950",
    matrix_unit="mfma",
    matrix_version=4,
    matrix_depth=32,
    copies="direct",
    transposing_loads=True,
    fp4_matrix=True,
    fp4_conversion=True,
)
_GFX1250 = Target(
    "gfx1250",
    "amd",
    lanes=32,
    shared_bytes=320 * KIB,
    compute_units=256,
    chiplets=8,
    family="gfx1250",
    matrix_unit="wmma",
    matrix_version=3,
    matrix_depth=32,
    matrix_triton=(3, 8),
    copies="tdm",
    transposing_loads=True,
    fp4_matrix=True,
)
_SM_90 = replace(_nvidia("sm_90", 227 * KIB, 132), family="sm_90", warpgroups=True)
_CPU = Target("cpu", "cpu", lanes=1, shared_bytes=0, compute_units=1)

TARGETS = {target.name: target for target in (_GFX90A, _GFX942, _GFX950, _GFX1250, _SM_90, _CPU)}

CARDS = {
    **dict.fromkeys(("mi210", "mi250", "mi250x"), "gfx90a"),
    **dict.fromkeys(("mi300", "mi300a", "mi300x", "mi308x", "mi325x"), "gfx942"),
    **dict.fromkeys(("mi350", "mi350x", "mi355", "mi355x"), "gfx950"),
    **dict.fromkeys(("h100", "h200", "sm90"), "sm_90"),
}

# These get the portable kernels, as does any other architecture that is really present.
_OTHERS = (
    "gfx908", "gfx1030",
    "gfx1100", "gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200", "gfx1201",
    "sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_100", "sm_103", "sm_120", "sm_121",
)  # fmt: skip


@functools.cache
def named(name: str) -> Target:
    """The target for an architecture or a card, as people type it."""
    key = name.strip().lower().partition(":")[0]
    key = CARDS.get(re.sub(r"[\s_-]", "", key), key)
    if key in TARGETS or key in _OTHERS:
        return of_architecture(key)
    raise unknown("target", name, [*TARGETS, *CARDS])


def of_device(device: torch.device) -> Target:
    """The target of a device that is present. Devices that no kernel serves count as `cpu`."""
    import torch

    if device.type != "cuda":
        return TARGETS["cpu"]
    card = torch.cuda.get_device_properties(device)
    name = (
        card.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{card.major}{card.minor}"
    )
    return of_architecture(name)


def of_architecture(name: str) -> Target:
    """The target that `Target.name` came from, which may be newer than this file."""
    return TARGETS.get(name) or _portable(name)


@functools.cache
def _portable(name: str) -> Target:
    """An architecture without a row above, with limits that every card of its vendor meets."""
    if name.startswith("gfx"):
        return Target(name, "amd", 64 if name.startswith("gfx9") else 32, 64 * KIB, 64)
    return _nvidia(name, 64 * KIB, 64)
