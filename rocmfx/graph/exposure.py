"""Tensors that our backward reads and the original's does not, though others may write to them.

Between a graph's forward and its backward, the caller may refill an input, such as a mask, or
change a result in place. Autograd objects only if the original's backward reads that tensor.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx import _torch, strided
from rocmfx._torch import autograd, retrace
from rocmfx.graph import regions
from rocmfx.graph.choice import Choice
from rocmfx.graph.gradient_flow import as_leaves
from rocmfx.graph.sites import Site


def exposed(site: Site, choice: Choice) -> set[Node]:
    """The site's inputs and outputs of which the kernel needs a copy of its own."""
    captured, ends, kernel = site.captured, [*site.inputs, *site.match.outputs], choice.kernel
    given = [node for node in captured.inputs if not retrace.is_static(node)]
    returned = captured.module.graph.output_node().all_input_nodes
    shared = _torch.storages([node.meta.get("val") for node in (*given, *returned)])
    outer = {node for node in ends if _torch.storages(node.meta["val"]) & shared}
    if not (outer and kernel):
        return set()
    steps, outputs = site.region.nodes, site.match.outputs
    original, arguments = regions.extract(captured.module, site.inputs, steps, outputs)

    def read_by(forward: Callable[..., Sequence[Tensor]]) -> set[Node]:
        with _torch.faking(_torch.FakeTensorMode(allow_non_fake_inputs=True)):
            values = [_concrete(node.meta["val"]) for node in arguments]
            inputs = as_leaves(values[: len(site.inputs)], site.needed)
            results, read = autograd.read_going_back(forward, inputs, values[len(inputs) :])
        return {x for x, value in zip(ends, (*inputs, *results)) if _torch.storages(value) & read}

    ours = read_by(lambda *xs: site.replacement(kernel, choice.target, choice.tile, xs, None))
    return outer & ours - read_by(original) if outer & ours else set()


def _concrete(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return _torch.hint(value)
    like = strided.on_meta(value)
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=value.device)
