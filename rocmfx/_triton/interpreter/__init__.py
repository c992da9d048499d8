"""Running the source of a Triton or Gluon kernel on CPU tensors. `program.py` is the way in.

A kernel that uses a particular instruction adds a NumPy model of it to a table here. The model
tests the code around the instruction, not the instruction.
"""

from collections.abc import Callable
from typing import Any

ASSEMBLY: dict[str, Callable[..., Any]] = {}
"""The text of inline assembly -> a function of its operands, giving its result or results."""

INTRINSICS: dict[str, Callable[..., Any]] = {}
"""The name of one of LLVM's intrinsics -> a function of its operands."""
