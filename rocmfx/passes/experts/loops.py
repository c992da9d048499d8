"""Noticing a Python loop over experts, of which a graph holds only what comes before the break."""

from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes.base import NearMiss
from rocmfx.passes.experts import rows
from rocmfx.passes.nodes import aten, is_call, operand, value
from rocmfx.passes.reading import readers

ANCHORS = aten.one_hot.default, aten.eq.Scalar

_COUNTS = aten.sum.dim_IntList, aten.gt.Scalar, aten.greater.Scalar
_SEARCHES = aten.nonzero.default, aten.where.default, aten.nonzero_numpy.default


def check(node: Node) -> None:
    """Raise `NearMiss` if this marks each expert's tokens for Python to go through."""
    ids = rows.integers(operand(node))
    is_chosen = rows.item(ids, 1, aten.topk.default) is not None
    is_given = ids.op == "placeholder" and node.target == aten.one_hot.default
    if value(ids).dim() == 2 and (is_chosen or is_given) and _escapes(node, is_chosen):
        raise NearMiss(
            "its experts seem to run in a Python loop, which breaks the graph: use grouped "
            'products, as transformers does with experts_implementation="grouped_mm"'
        )


def _escapes(node: Node, is_telling: bool) -> bool:
    """Whether the marks are searched, or leave the graph. Plain labels are never counted first."""
    return any(
        (is_telling and (user.op == "output" or is_call(user, *_SEARCHES)))
        or (_torch.is_view(user) and _escapes(user, is_telling))
        or (is_call(user, *_COUNTS) and _escapes(user, is_telling or user.target != _COUNTS[0]))
        for user in readers(node)
    )
