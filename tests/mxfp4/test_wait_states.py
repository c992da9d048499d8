"""Wait states between an MFMA and inline assembly.

The hardware does not stall an instruction that touches the registers of an MFMA in flight. LLVM
keeps its own instructions far enough away, but it does not look inside inline assembly.
"""

import re
from typing import NamedTuple

import pytest
import torch

from rocmfx import _triton, targets
from rocmfx.kernels.linear_4bit.direct_kernel import DirectLinear4bit
from rocmfx.kernels.linear_4bit.examples import examples
from rocmfx.kernels.linear_4bit.triton_kernel import TritonLinear4bit
from tests.support import skip_if_triton_is_too_old


class Instruction(NamedTuple):
    text: str
    operands: list[set[tuple[str, int]]]
    inline: bool


def registers(operand):
    found = re.search(r"\b([va])\[?(\d+)(?::(\d+))?", operand)
    numbers = range(int(found[2]), int(found[3] or found[2]) + 1) if found else ()
    return {(found[1], number) for number in numbers}


def instructions(assembly):
    inline = False
    for line in assembly.partition(".amdhsa_kernel")[0].splitlines():
        inline = "#ASMSTART" in line or (inline and "#ASMEND" not in line)
        if re.match(r"[a-z]+_\w+ ", text := line.partition(";")[0].strip()):
            yield Instruction(text, [registers(x) for x in text.split(",")], inline)


def needed(first, second, target):
    """The wait states that must lie between these two, by the tables of the CDNA 3 and 4 ISAs."""
    if first.inline and second.text.startswith("v_mfma"):
        return 2 * any(first.operands[0] & source for source in second.operands[1:])
    if first.text.startswith("v_mfma") and second.inline:
        passes = 8 if "32x32" in first.text else 4
        if any(first.operands[0] & operand for operand in second.operands):
            return passes + 3 + (target == "gfx950")
        if first.operands[3] & second.operands[0]:
            return passes - 1
    return 0


def too_close(assembly, target):
    code = list(instructions(assembly))
    for at, first in enumerate(code):
        between = 0
        for second in code[at + 1 : at + 13]:
            if between < needed(first, second, target):
                yield first.text, second.text
            between += 1 + (int(second.text.split()[1]) if second.text.startswith("s_nop") else 0)


@pytest.mark.parametrize(("nop", "count"), [(1, 1), (2, 0)])
def test_an_overwritten_accumulator_is_found(nop, count):
    assembly = f"""
        v_mfma_f32_16x16x16_bf16 v[6:9], v[6:7], v[10:11], v[18:21]
        s_nop {nop}
        ;;#ASMSTART
        v_perm_b32 v20, v1, v2, v3
        ;;#ASMEND
    """
    assert len(list(too_close(assembly, "gfx942"))) == count


@pytest.mark.parametrize(
    ("name", "example", "decoder"),
    [("gfx942", 1, "v_perm_b32"), ("gfx950", 2, "v_cvt_scalef32_pk_f16_fp4")],
)
@pytest.mark.parametrize("kernel", [DirectLinear4bit(), TritonLinear4bit()], ids=lambda x: x.name)
def test_decoding_keeps_clear_of_mfmas_in_flight(kernel, name, example, decoder):
    target = targets.named(name)
    problem = list(examples(torch.device("meta")))[example]
    skip_if_triton_is_too_old(kernel.refusal(problem, target))
    with _triton.cross_compiling(target) as compiled:
        kernel.apply(
            problem, kernel.pack(problem, target), target, kernel.tiles(problem, target)[0]
        )
    assembly = compiled[0].asm["amdgcn"]
    assert decoder in assembly and "v_mfma" in assembly
    assert not list(too_close(assembly, name))
