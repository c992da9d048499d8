"""Targets: the facts about a GPU that kernels decide by, as plain data."""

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
    compute_units: int  # of the card; steers how work is split, never what is legal
    chiplets: int = 1  # dies with an L2 cache of their own, to which workgroups are dealt in turn

    simds: int = 4
    """In one compute unit."""
    registers: int = 256
    """The most vector registers that one lane may use."""
    paired_units: bool = False
    """Two compute units pool their SIMDs and LDS, as RDNA's workgroup processor (WGP) does."""
    family: str = "portable"
    """The key of its entries in the tables of tile sizes."""
    matrix_unit: Literal["mfma", "wmma", "mma"] | None = None
    """The kind of matrix instruction. None where there is none that our Gluon kernels can name."""
    matrix_version: int = 0
    """Its version, as Gluon's layouts number them."""
    matrix_depth: int = 16
    """The K that one 16x16 matrix instruction sums, in fp16 or bf16."""
    oldest_triton: tuple[int, int] = (0, 0)
    """The first Triton that compiles for it."""
    matrix_triton: tuple[int, int] = (0, 0)
    """The first Triton that gives `tl.dot` its matrix instruction."""
    copies: Literal["registers", "direct", "tdm", "cp.async"] = "registers"
    """How tiles reach shared memory: through registers, by AMD's loads straight into LDS, by its
    tensor data mover, or by NVIDIA's asynchronous copies."""
    transposing_loads: bool = False
    """Loads from shared memory can transpose a 16-bit tile."""
    warpgroups: bool = False
    """It has Hopper's `wgmma`, and the copy engine (TMA) that feeds it."""
    native_bf16: bool = False
    """One instruction rounds fp32 to bf16."""
    native_tanh: bool = False
    fp8: Literal["e4m3fn", "e4m3fnuz"] | None = None
    """The FP8 format that it converts and multiplies as it is."""
    fp4_matrix: bool = False
    """Its matrix instructions multiply MXFP4 as it is."""
    fp4_conversion: bool = False
    """It has `v_cvt_scalef32_pk_*`, which convert to and from FP4."""
    overlaps_launches: bool = False
    """A kernel may start while the one before it drains."""
    flash_sdpa: bool = False
    """PyTorch's SDPA can be relied on to have a flash kernel for it."""

    @property
    def capability(self) -> int:
        """NVIDIA's number for the architecture, such as 90. It is 0 for other vendors."""
        return int(self.name.removeprefix("sm_")) if self.vendor == "nvidia" else 0

    @property
    def is_rdna(self) -> bool:
        """Whether it takes the tiles of RDNA 3 or 4, which are in Radeon cards and Ryzen chips."""
        return self.family.startswith("rdna")

    @property
    def key(self) -> str:
        """The target as an op's argument, which `of_key` reads. It holds the card's own counts."""
        usual = of_architecture(self.name)
        if (self.compute_units, self.chiplets) == (usual.compute_units, usual.chiplets):
            return self.name
        return f"{self.name}/{self.compute_units}/{self.chiplets}"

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
        native_bf16=True,
        native_tanh=True,
        fp8="e4m3fn" if plain.capability >= 89 else None,
        overlaps_launches=plain.capability >= 90,
        flash_sdpa=True,
    )


_GFX90A = Target(
    "gfx90a",
    "amd",
    lanes=64,
    shared_bytes=64 * KIB,
    compute_units=110,
    registers=512,
    family="gfx90a",
    matrix_unit="mfma",
    matrix_version=2,
    flash_sdpa=True,
)
_GFX942 = replace(
    _GFX90A,
    name="gfx942",
    family="gfx942",
    compute_units=304,
    chiplets=8,
    matrix_version=3,
    fp8="e4m3fnuz",
)
_GFX950 = Target(
    "gfx950",
    "amd",
    lanes=64,
    shared_bytes=160 * KIB,
    compute_units=256,
    chiplets=8,
    registers=512,
    family="gfx950",
    matrix_unit="mfma",
    matrix_version=4,
    matrix_depth=32,
    copies="direct",
    transposing_loads=True,
    native_bf16=True,
    fp8="e4m3fn",
    fp4_matrix=True,
    fp4_conversion=True,
    flash_sdpa=True,
)
_GFX1250 = Target(
    "gfx1250",
    "amd",
    lanes=32,
    shared_bytes=320 * KIB,
    compute_units=256,
    chiplets=8,
    registers=1024,
    family="gfx1250",
    matrix_unit="wmma",
    matrix_version=3,
    matrix_depth=32,
    oldest_triton=(3, 6),
    matrix_triton=(3, 8),
    copies="tdm",
    transposing_loads=True,
    native_bf16=True,
    fp8="e4m3fn",
    fp4_matrix=True,
    flash_sdpa=True,
)
_GFX1100 = Target(
    "gfx1100",
    "amd",
    lanes=32,
    shared_bytes=64 * KIB,
    compute_units=96,
    simds=2,
    paired_units=True,
    family="rdna3",
    matrix_unit="wmma",
    matrix_version=1,
)
_GFX1151 = replace(_GFX1100, name="gfx1151", compute_units=40)
_GFX1201 = replace(
    _GFX1100, name="gfx1201", compute_units=64, family="rdna4", matrix_version=2, fp8="e4m3fn"
)
_SM_90 = replace(_nvidia("sm_90", 227 * KIB, 132), family="sm_90", warpgroups=True)
_CPU = Target("cpu", "cpu", lanes=1, shared_bytes=0, compute_units=1)

TARGETS = {
    target.name: target
    for target in (_GFX90A, _GFX942, _GFX950, _GFX1250, _GFX1100, _GFX1151, _GFX1201, _SM_90, _CPU)
}
"""The architectures that have tiles of their own, each with the counts of its largest card."""

# Smaller chips with the same instructions, which share their family's tiles.
_SIBLINGS = {
    name: replace(like, name=name, compute_units=compute_units)
    for name, like, compute_units in (
        ("gfx1101", _GFX1100, 60),
        ("gfx1102", _GFX1100, 32),
        ("gfx1103", _GFX1100, 12),
        ("gfx1150", _GFX1151, 16),
        ("gfx1152", _GFX1151, 8),
        ("gfx1200", _GFX1201, 32),
    )
}

# These get the portable kernels, as does any other architecture that is really present.
_OTHERS = (
    "gfx908", "gfx1030",
    "sm_75", "sm_80", "sm_86", "sm_87", "sm_89", "sm_100", "sm_103", "sm_120", "sm_121",
)  # fmt: skip

CARDS = {
    # Each of an MI250's two dies is a GPU of its own.
    **dict.fromkeys(("mi210", "mi250"), replace(_GFX90A, compute_units=104)),
    "mi250x": _GFX90A,
    **dict.fromkeys(("mi300", "mi300x", "mi325x"), _GFX942),
    "mi300a": replace(_GFX942, compute_units=228, chiplets=6),
    "mi308x": replace(_GFX942, compute_units=80, chiplets=4),
    **dict.fromkeys(("mi350", "mi350x", "mi355", "mi355x"), _GFX950),
    **dict.fromkeys(("rx7900xtx", "w7900"), _GFX1100),
    "rx7900xt": replace(_GFX1100, compute_units=84),
    "rx7900gre": replace(_GFX1100, compute_units=80),
    "w7800": replace(_GFX1100, compute_units=70),
    "rx7800xt": _SIBLINGS["gfx1101"],
    "rx7700xt": replace(_SIBLINGS["gfx1101"], compute_units=54),
    "rx7600": _SIBLINGS["gfx1102"],
    "strix-halo": _GFX1151,
    "strix-point": _SIBLINGS["gfx1150"],
    **dict.fromkeys(("rx9070xt", "r9700"), _GFX1201),
    "rx9070": replace(_GFX1201, compute_units=56),
    "rx9060xt": _SIBLINGS["gfx1200"],
    **dict.fromkeys(("h100", "h200", "sm90"), _SM_90),
}


@functools.cache
def named(name: str) -> Target:
    """The target for an architecture or a card, as people type it."""
    typed = name.strip().lower().partition(":")[0]
    if typed in TARGETS or typed in _SIBLINGS or typed in _OTHERS:
        return of_architecture(typed)
    for card, target in CARDS.items():
        if card.replace("-", "") == re.sub(r"[\s_-]", "", typed):
            return target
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
    return _of_card(name, card.multi_processor_count)


@functools.cache
def _of_card(name: str, multiprocessors: int) -> Target:
    """The target of a card, or of a partition of one, from what the driver says of it."""
    usual = of_architecture(name)
    units = multiprocessors * (2 if usual.paired_units else 1)  # HIP counts each pair once
    return replace(usual, compute_units=units, chiplets=_chiplets(usual, units))


def _chiplets(usual: Target, compute_units: int) -> int:
    """The driver does not count chiplets, but a card or a partition is a whole number of them."""
    if usual.chiplets == 1:
        return 1
    cards = usual, *(card for card in CARDS.values() if card.name == usual.name)
    sizes = [card.compute_units // card.chiplets for card in cards]
    size = next((size for size in sizes if compute_units % size == 0), sizes[0])
    return min(max(round(compute_units / size), 1), usual.chiplets)


@functools.cache
def of_key(key: str) -> Target:
    """The target that `Target.key` came from."""
    name, *counts = key.split("/")
    if not counts:
        return of_architecture(name)
    return replace(of_architecture(name), compute_units=int(counts[0]), chiplets=int(counts[1]))


def of_architecture(name: str) -> Target:
    """The usual card of an architecture, which may be newer than this file."""
    return TARGETS.get(name) or _SIBLINGS.get(name) or _portable(name)


@functools.cache
def _portable(name: str) -> Target:
    """An architecture without a row above, with limits that every card of its vendor meets."""
    if name.startswith("gfx9"):
        return Target(name, "amd", 64, 64 * KIB, 64, registers=512)
    if name.startswith("gfx"):
        return Target(name, "amd", 32, 64 * KIB, 64, simds=2, paired_units=True)
    return _nvidia(name, 64 * KIB, 64)
