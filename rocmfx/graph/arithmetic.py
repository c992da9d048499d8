"""Counting a node's matrix arithmetic: that of products, convolutions and attention."""

import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from rocmfx import _torch, messages
from rocmfx._torch import functions, shards
from rocmfx.passes import experts, nodes
from rocmfx.passes.attention import in_attention
from rocmfx.passes.registry import PASSES

# PyTorch's ops that multiply matrices, and for which there is no formula here.
_UNCOUNTED = {
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell", "rnn_tanh_cell"),
    *("rnn_relu_cell", "chain_matmul", "linalg_multi_dot", "matrix_power", "linalg_matrix_power"),
    *("matrix_exp", "linalg_matrix_exp", "cdist", "conv_tbc", "_trilinear", "_sparse_mm"),
    *("_flash_attention_forward", "_efficient_attention_forward", "_cslt_sparse_mm"),
    "_sparse_semi_structured_linear",
}
_PRODUCT = re.compile("linear|matmul|mm|gemv|einsum|conv|attention|triton")
_WITHOUT_PRODUCTS = ("rocmfx", "prims", "export", "profiler")  # namespaces


def flops(node: Node) -> int:
    """Multiplications and additions, at the sizes of the call being compiled. 0 if not known."""
    return counted(node) or 0


def counted(node: Node) -> int | None:
    """`flops`, but None for an op that may multiply matrices at a cost that is not known."""
    if not node.op.startswith("call"):
        return 0
    if (count := _formula(node)) is None:
        if not _may_hide_products(node):
            return 0
        return _in_function(node) if node.target is functions.APPLY else None
    if _has_nested_operand(node) or (_torch.KEPT_WHOLE in node.meta and not _is_positional(node)):
        return None
    try:
        return 2 * count(node)
    except _torch.DataDependent:
        return None


def op_name(node: Node) -> str:
    """Such as `"matmul"`, whether the node calls an op, a function or a method."""
    return getattr(_packet(node), "__name__", str(node.target))


def _packet(node: Node) -> Any:
    return getattr(node.target, "overloadpacket", node.target)


def _formula(node: Node) -> Callable[[Node], int] | None:
    name, op = op_name(node), _packet(node)
    if _torch.KEPT_WHOLE in node.meta:
        op = getattr(torch.ops.aten, name, op)
    for each in PASSES:
        if op in each.multiplications:
            return each.multiplications[op]
    namespace = getattr(node.target, "namespace", None)
    return _OTHERS.get(name if namespace == "aten" else f"{namespace}.{name}")


def _has_nested_operand(node: Node) -> bool:
    return any(getattr(x.meta.get("val"), "is_nested", False) for x in node.all_input_nodes)


def _is_positional(call: Node) -> bool:
    """Whether a formula can read this call on a subclass, which has no schema to go by."""
    return len(call.args) > 1 and op_name(call) in ("linear", "matmul", "mm", "bmm")


def _may_hide_products(node: Node) -> bool:
    owner, operands = node.graph.owning_module, node.all_input_nodes
    held = (getattr(owner, str(x.target)) for x in operands if x.op == "get_attr")
    branches = [each for each in held if isinstance(each, GraphModule)]
    if branches and _torch.KEPT_WHOLE in node.meta:  # Dynamo's graphs, with no schemas to count by
        calls = (x for branch in branches for x in branch.graph.nodes if x.op.startswith("call"))
        return any(_PRODUCT.search(str(call.target)) for call in calls)
    if _torch.is_aten(node) or _torch.KEPT_WHOLE in node.meta:
        return op_name(node) in _UNCOUNTED
    namespace = getattr(node.target, "namespace", None)
    if namespace is None or namespace in _WITHOUT_PRODUCTS or shards.is_collective(node):
        return False
    if branches:
        return any(counted(x) != 0 for branch in branches for x in branch.graph.nodes)
    return any(isinstance(x.meta.get("val"), Tensor) and x.meta["val"].dim() > 1 for x in operands)


def _in_function(call: Node) -> int | None:
    """The forward's arithmetic, for an `autograd.Function` with one result that is used."""
    is_tensor = isinstance(call.meta.get("val"), Tensor)
    used = [call] if is_tensor else [x for x in call.users if x.users]
    if len(used) != 1:
        return None
    try:
        graph = functions.both_ways(call, used[0]).graph
    except Exception as error:  # a limit of torch's tracer must not cost the graph its kernels
        messages.log.debug("an autograd.Function cannot be traced", exc_info=error)
        return None
    result = _torch.tree_leaves(graph.output_node().args)[0]
    counts = [counted(node) for node in graph.nodes if not result < node]
    if None in (*counts, *map(counted, result.users)):  # a kernel may fill an empty result
        return None
    return sum(filter(None, counts)) or None


def _size(node: Any) -> int:
    return math.prod(nodes.shape(node))


def _along_last_axis(position: int) -> Callable[[Node], int]:
    """For ops in which each result sums over the last axis of one operand."""
    return lambda node: _size(node) * math.prod(nodes.shape(node.args[position])[-1:])


def _like_grouped_mm(node: Node) -> int:
    return experts.PASS.multiplications[torch.ops.aten._grouped_mm](node)


def _in_addbmm(node: Node) -> int:
    return _size(node.args[1]) * nodes.shape(node)[-1]


def _in_bilinear(node: Node) -> int:
    return _size(node) * math.prod(nodes.shape(node.args[2])[1:])


def _in_fused_layer(node: Node) -> int:
    """Each token meets every matrix, and attends to its own sequence."""
    given = nodes.arguments(node)
    matrices = [x for name, x in given.items() if "weight" in name and isinstance(x, Node)]
    *lead, length, width = nodes.shape(node.args[0])
    weights = sum(_size(x) for x in matrices if nodes.value(x).dim() == 2)
    return math.prod(lead) * length * (weights + 2 * length * width)


_SDPA_KERNELS = (
    *("flash_attention", "flash_attention_for_cpu", "efficient_attention"),
    *("cudnn_attention", "attention_math"),
)

# The multiplications of ops that `Pass.multiplications` leaves out. Names serve as keys, since
# not every version of torch has each op, and a library may register its own at any time.
_OTHERS: dict[str, Callable[[Node], int]] = {
    **dict.fromkeys(("mv", "dot", "vdot", "inner", "linalg_vecdot"), _along_last_axis(0)),
    **dict.fromkeys(("addmv", "addmv_", "addmm_", "baddbmm_"), _along_last_axis(1)),
    **dict.fromkeys(("addbmm", "addbmm_"), _in_addbmm),
    **dict.fromkeys(("_weight_int4pack_mm", "_weight_int4pack_mm_for_cpu"), _along_last_axis(0)),
    **dict.fromkeys(("bitsandbytes.gemm_4bit", "bitsandbytes.gemv_4bit"), _along_last_axis(0)),
    **dict.fromkeys(("_scaled_grouped_mm", "_scaled_grouped_mm_v2"), _like_grouped_mm),
    **{f"_scaled_dot_product_{kernel}": in_attention for kernel in _SDPA_KERNELS},
    "higher_order.flex_attention": in_attention,
    "_addmm_activation": _along_last_axis(1),
    **dict.fromkeys(("_weight_int8pack_mm", "ao.blockwise_fp8_gemm"), _along_last_axis(0)),
    "bilinear": _in_bilinear,
    "_native_multi_head_attention": _in_fused_layer,
    "_transformer_encoder_layer_fwd": _in_fused_layer,
}
