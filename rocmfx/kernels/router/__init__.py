"""The router of a mixture of experts: its softmax, its top-k and the shares, in one launch."""

from rocmfx.kernels.base import Operation
from rocmfx.kernels.gate_rules import GateRules
from rocmfx.kernels.router import examples, reference
from rocmfx.kernels.router.triton_kernel import TritonRouter
from rocmfx.problems.router import Router

OPERATION = Operation(
    Router,
    reference.router,
    [TritonRouter()],
    examples.routers,
    GateRules(sweep=examples.largest, random_problem=examples.of_any_size),
    comparisons=(reference.same_ids, reference.same_shares),
)
