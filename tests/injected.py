"""Kernels that a test can offer in place of the real ones."""

from rocmfx.kernels.base import Kernel
from rocmfx.kernels.registry import operation_of


class Injected(Kernel):
    """The reference, with a change to its result."""

    def __init__(self, name, change=lambda y: y):
        self.name, self.change = f"triton.{name}", change

    def refusal(self, problem, target):
        return None

    def apply(self, problem, packs, target, tile):
        return tuple(map(self.change, operation_of(problem).reference(problem)))
