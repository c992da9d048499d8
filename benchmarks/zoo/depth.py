"""One block of each kind stands for all those like it, so a deep model is traced in seconds."""

from collections.abc import Hashable
from typing import Any

from torch import nn

_LAYER_NUMBERS = "layer_idx", "layer_id", "layer_number", "index"
_BY_LAYER = "layer_types", "mlp_layer_types", "no_rope_layers"  # lists in a configuration


class Repeats(dict[str, int]):
    """For each block that was kept, by its name, how many it stands for."""

    def of(self, module: str) -> int:
        """How often this module is in the whole model."""
        times = 1
        for name, count in self.items():
            if f"{module}.".startswith(f"{name}."):
                times *= count
        return times


def drop_repeats(model: nn.Module, keeps_last: bool = False, by_weights: bool = False) -> Repeats:
    """Keep the first block of each kind in every stack of blocks.

    `by_weights` is quicker and rougher: blocks that differ only in a setting are of one kind.
    """
    repeats = Repeats()
    for name, stack in model.named_modules():  # which reaches a stack's blocks after it is cut
        if isinstance(stack, nn.ModuleList | nn.Sequential) and all(map(_is_block, stack)):
            kinds = [
                (_weights(block), by_weights or _settings(block), keeps_last and block is stack[-1])
                for block in stack
            ]
            kept = [kinds.index(kind) for kind in dict.fromkeys(kinds)]
            if len(kept) < len(kinds):
                _keep(stack, kept, model.get_submodule(name.rpartition(".")[0]))
                names = (f"{name}.{child}" for child, _ in stack.named_children())
                repeats |= zip(names, (kinds.count(kinds[index]) for index in kept))
    return repeats


def _is_block(module: nn.Module) -> bool:
    """Equal layers with one weight each may shrink their input, and so differ in their work."""
    return sum(weight.dim() > 1 for weight in module.parameters()) > 1


def _weights(block: nn.Module) -> Hashable:
    return type(block), *((name, weight.shape) for name, weight in block.named_parameters())


def _settings(block: nn.Module) -> Hashable:
    """Those that may choose its code or its sizes, such as a window or a stride."""
    return tuple(
        (name, value)
        for module in block.modules()
        for name, value in vars(module).items()
        if isinstance(value, int | str | tuple) and name not in (*_LAYER_NUMBERS, "training")
    )


def _keep(stack: Any, kept: list[int], owner: nn.Module) -> None:
    """transformers finds a layer's mask and cache by its number, so those are renumbered too."""
    depth = len(stack)
    for index in reversed(range(depth)):
        if index not in kept:
            del stack[index]
    for number, block in enumerate(stack):
        for module in block.modules():
            if getattr(module, "layer_idx", None) is not None:
                module.layer_idx = number
    config = getattr(owner, "config", None)
    if config is not None and getattr(config, "num_hidden_layers", None) == depth:
        for name in _BY_LAYER:
            if values := getattr(config, name, None):
                setattr(config, name, [values[index] for index in kept])
        config.num_hidden_layers = len(kept)
