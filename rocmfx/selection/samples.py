"""Real tensors to measure on, without running the model."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx import _torch, strided
from rocmfx.graph import regions
from rocmfx.graph.capture import Captured
from rocmfx.strided import on_meta

_MOST_STEPS = 200
_HIDING = -1e3
_COSTLY = ("linear", "matmul", "mm", "conv", "einsum", "attention")


def sample(node: Node, captured: Captured) -> Any:
    """The node's value in the call being compiled if that is cheap to get, else a random one.

    So weights and masks, on which a kernel's speed may depend, are real, and activations are not.
    """
    value = node.meta["val"]
    if not isinstance(value, Tensor):
        return _torch.hint(value)
    real = _real(node, captured)
    return real if real is not None and _is_informative(real) else random_like(value)


def hidden_share(mask: Node, captured: Captured) -> float | None:
    """Roughly how much of a mask is set or very negative, which tells sparse ones from dense."""
    if (real := _real(mask, captured)) is None or not real.numel():
        return None
    marked = real < _HIDING if real.is_floating_point() else real
    return round(4 * int(marked.count_nonzero()) / real.numel()) / 4


def _real(node: Node, captured: Captured) -> Tensor | None:
    value = node.meta["val"]
    shape = on_meta(value).shape
    with _torch.assuming({}):
        return _evaluate(node, captured) if on_meta(value).shape == shape else None


def _evaluate(node: Node, captured: Captured) -> Tensor | None:
    def needs(step: Node) -> list[Node]:
        tensors = [x for x in step.all_input_nodes if not _torch.is_symbolic(x.meta.get("val"))]
        return tensors + [x for x in captured.writers_of(step) if not node < x]

    def cheap(step: Node) -> bool:
        steps.append(step)
        return len(steps) <= _MOST_STEPS and (step in captured.inputs or _is_cheap(step))

    steps: list[Node] = []
    found = regions.ancestors([node], cheap, needs)
    if not set(steps) <= set(found):
        return None
    sources = [step for step in found if step in captured.inputs]
    calls = [step for step in found if step not in captured.inputs]
    module, _ = regions.extract(captured.module, sources, calls, [node])
    given = [(captured.inputs[source].detach(), captured.writers_of(source)) for source in sources]
    return module(*(strided.copy_of(x) if is_written else x for x, is_written in given))[0]


def _is_cheap(node: Node) -> bool:
    if (op := _torch.op_of(node)) is None:
        return _torch.is_pure(node)
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return op.namespace == "aten" and not is_random and not any(x in op.name() for x in _COSTLY)


def _is_informative(tensor: Tensor) -> bool:
    """Zeros and NaN, as in a warm-up batch or an empty cache, would make any kernel look right."""
    if not (_torch.is_plain(tensor) and tensor.is_floating_point()) or tensor.element_size() == 1:
        return True
    return bool(tensor.any() & ~tensor.isnan().any())


def random_like(value: Tensor) -> Tensor:
    """As a mask it saves no work: no tile of it is all hidden, or all clear."""
    like = on_meta(value)
    length = like.untyped_storage().nbytes() // like.element_size()
    generator = torch.Generator(value.device).manual_seed(length)
    flat = torch.empty(length, dtype=like.dtype, device=value.device)
    if like.dtype == torch.bool:
        flat.bernoulli_(0.5, generator=generator)
    elif like.element_size() == 1:  # codes and scales: finite whatever the format
        flat.view(torch.uint8).random_(100, 127, generator=generator)
    elif like.is_floating_point():
        flat.normal_(generator=generator)
    else:
        flat.zero_()  # the one index that is always in range
    return flat.as_strided(like.shape, like.stride(), like.storage_offset())
