"""The table of operations. A new kernel is a line in its operation's `__init__.py`."""

from typing import Any

from rocmfx.kernels import (
    attention,
    decoding,
    experts,
    grouped_conv,
    latent_attention,
    linear,
    linear_4bit,
    linear_8bit,
    mxfp4_quant,
    quant_8bit,
    router,
)
from rocmfx.kernels.base import Operation
from rocmfx.problems import Problem

_FORWARD: list[Operation[Any]] = [
    attention.OPERATION,
    decoding.OPERATION,
    experts.OPERATION,
    experts.ROUTED_LINEAR,
    grouped_conv.OPERATION,
    latent_attention.OPERATION,
    linear.OPERATION,
    linear_4bit.OPERATION,
    linear_8bit.OPERATION,
    mxfp4_quant.OPERATION,
    quant_8bit.OPERATION,
    router.OPERATION,
]
OPERATIONS = [*_FORWARD, *(each.backward for each in _FORWARD if each.backward)]
_OUR_OWN = tuple(OPERATIONS)


def is_extended() -> bool:
    """Whether the table has been changed at run time, as by a user's own operation."""
    return tuple(OPERATIONS) != _OUR_OWN or any(each.is_extended for each in OPERATIONS)


def operation_of(problem: Problem) -> Operation[Any]:
    return next(operation for operation in OPERATIONS if operation.problem is type(problem))
