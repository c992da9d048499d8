"""The parts that join a few-row product, for every kernel that computes them.

reference.py   their meaning, in plain PyTorch
rules.py       what our kernels need of them
flat.py        as an op's arguments
prologue.py    the branch and the norm, on a kernel's tiles of x
epilogue.py    the adapters and the residuals, on its tile of sums
"""

ALL = frozenset(("branch", "norm", "adapters", "residuals"))
"""For `Kernel.parts`."""
