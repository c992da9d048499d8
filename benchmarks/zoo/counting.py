"""A model's work, counted as it runs on fake tensors. Nothing here uses rocmfx's passes or ledger.

The formulas for arithmetic are those of PyTorch's flop counter, wherever it has a right one.
"""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from rocmfx import _torch
from rocmfx.cli.loading import Loaded

aten = torch.ops.aten
_ADDING = aten.addmm, aten.baddbmm


@dataclass
class Count:
    """The first three are by the name of the innermost module."""

    forward: Counter[str] = field(default_factory=Counter)
    backward: Counter[str] = field(default_factory=Counter)
    weight_bytes: Counter[str] = field(default_factory=Counter)
    sites: Counter[str] = field(default_factory=Counter)
    """Convolutions with groups, and softmaxes of a product between two activations."""


def count(loaded: Loaded, trains: bool = False) -> Count:
    """Of one call, and of the backward from all its results if it `trains`."""
    watcher = _Watcher(loaded.model)
    faking = _torch.FakeTensorMode(allow_non_fake_inputs=True)
    args, kwargs = _torch.tree_map_only(Tensor, faking.from_tensor, (loaded.args, loaded.kwargs))
    with torch.set_grad_enabled(trains), faking, torch.device("meta"), watcher.naming(), watcher:
        results = _tensors(loaded.model(*args, **kwargs))
        if trains:
            sums = [x.sum() for x in results if x.requires_grad]
            weights = [x for x in loaded.model.parameters() if x.requires_grad]
            torch.autograd.grad(sums, weights, allow_unused=True)
    return watcher.count


def _tensors(tree: Any) -> list[Tensor]:
    return [x for x in _torch.tree_leaves(tree) if isinstance(x, Tensor)]


def _by_rows(x: Tensor, *unused: Any, out_val: Tensor, **more: Any) -> int:
    return 2 * out_val.numel() * x.shape[-1]


def _in_grouped_mm(a: Tensor, b: Tensor, *unused: Any, **more: Any) -> int:
    """Each row meets one expert's weight. For a weight's gradient, the groups are summed over."""
    return 2 * math.prod(a.shape[-2:]) * b.shape[-1]


def _in_convolution_backward(
    gradient: Tensor, x: Tensor, weight: Tensor, *rest: Any, **_: Any
) -> int:
    """PyTorch's formula counts a weight's gradient as if the convolution had no groups."""
    *_unused, is_transposed, _padding, _groups, wanted = rest
    positions = x if is_transposed else gradient
    return 2 * positions.numel() * math.prod(weight.shape[1:]) * sum(wanted[:2])


_FORMULAS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(("aten._int_mm", "aten._scaled_mm_v2", "bitsandbytes.gemm_4bit"), _by_rows),
    "aten._grouped_mm": _in_grouped_mm,
    "aten.convolution_backward": _in_convolution_backward,
}


class _Watcher(TorchDispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.count, self._model, self._modules = Count(), model, [""]
        self._makers: dict[int, str] = {}  # the module behind each node of autograd, by its number
        self._weights, self._scores = _Weights(model), dict[int, Tensor]()

    @contextlib.contextmanager
    def naming(self) -> Iterator[None]:
        """Keep track of which module is running."""

        def enter(name: str, *unused: Any) -> None:
            self._modules.append(name)

        def leave(*unused: Any) -> None:
            self._modules.pop()

        with contextlib.ExitStack() as hooks:
            for name, module in self._model.named_modules():
                hooks.enter_context(
                    module.register_forward_pre_hook(functools.partial(enter, name))
                )
                hooks.enter_context(module.register_forward_hook(leave))
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, kind = kwargs or {}, op.overloadpacket
        result = op(*args, **kwargs)
        if not (results := _tensors(result)):
            return result
        formula = _FORMULAS.get(str(kind)) or flop_registry.get(kind)
        flops = formula(*args, **kwargs, out_val=result) if formula else 0
        if (node := torch._C._current_autograd_node()) is not None:
            self.count.backward[self._makers.get(node._sequence_nr(), "")] += flops
            return result
        module, operands = self._modules[-1], _tensors((args, kwargs))
        self._makers.setdefault(torch._C._autograd._get_sequence_nr() - 1, module)
        if formula:
            self.count.forward[module] += flops
            self.count.weight_bytes[module] += self._weights.read_by(kind, args, kwargs)
        else:
            self._weights.follow(op, operands, results)
        self._count_sites(op, args, operands, results)
        return result

    def _count_sites(
        self, op: Any, args: Any, operands: list[Tensor], results: list[Tensor]
    ) -> None:
        kind, from_scores = op.overloadpacket, any(id(x) in self._scores for x in operands)
        if kind is aten.convolution:
            self.count.sites["grouped_conv"] += args[8] > 1
        elif "scaled_dot_product" in op.name() or (
            kind in (aten._softmax, aten._safe_softmax) and from_scores
        ):
            self.count.sites["attention"] += 1
        elif kind in (aten.bmm, aten.baddbmm) or (
            from_scores and kind not in (aten.mm, aten.addmm)
        ):
            self._scores |= {id(x): x for x in results}


class _Weights:
    """Follows each stored weight through the views, casts and decoding that lead to a product."""

    def __init__(self, model: nn.Module) -> None:
        self._alive = [*model.parameters(), *model.buffers()]  # so that no id is used again
        self._reads: dict[int, dict[int, int]] = {}  # for a tensor, its bytes of each stored one
        for weight in self._alive:
            parts = [*_torch.inner_tensors(weight), *_scales_of(weight)]
            self._reads |= {id(x): {id(x): x.nbytes} for x in parts}
            self._reads[id(weight)] = self._joined(parts)

    def follow(self, op: Any, operands: list[Tensor], results: list[Tensor]) -> None:
        if operands and all(id(x) in self._reads for x in operands):
            reads = self._joined(operands)
            for result in results:
                share = min(result.nbytes / max(operands[0].nbytes, 1), 1) if op.is_view else 1
                self._reads[id(result)] = {x: round(n * share) for x, n in reads.items()}
            self._alive += results

    def read_by(self, kind: Any, args: Any, kwargs: dict[str, Any]) -> int:
        named = [x for name, x in kwargs.items() if name != "bias"]
        factors = args[:2] if kind is aten.convolution else (args[kind in _ADDING :], named)
        nbytes = sum(self._joined(_tensors(factors)).values())
        if kind is aten._grouped_mm:  # no more experts are read than there are rows
            return nbytes * min(len(args[0]), len(args[1])) // len(args[1])
        return nbytes

    def _joined(self, tensors: list[Tensor]) -> dict[int, int]:
        return {source: n for x in tensors for source, n in self._reads.get(id(x), {}).items()}


def _scales_of(weight: Tensor) -> list[Tensor]:
    """bitsandbytes keeps them beside the weight, and not in the module."""
    state = getattr(weight, "quant_state", None)
    states = filter(None, (state, getattr(state, "state2", None)))
    return _tensors([vars(each) for each in states])
