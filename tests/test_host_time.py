"""What rocmfx adds to a call on the host does not grow in Python with the weights."""

import contextlib
import sys

import pytest
import torch
from torch import nn

from rocmfx.runtime import packs


class Overriding(nn.Parameter):
    """As bitsandbytes' weights are."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **(kwargs or {}))


def python_calls(function):
    events = []
    sys.setprofile(lambda frame, event, argument: events.append(event))
    try:
        function()
    finally:
        sys.setprofile(None)
    return events.count("call"), events.count("c_exception")


def look_up_for(weights):
    recipe = packs.Recipe("doubled", lambda weight: (2 * weight,))
    return packs.Lookup([(recipe, [index]) for index in range(len(weights))], weights)


@pytest.mark.parametrize(
    ("kind", "around"),
    [
        (nn.Parameter, contextlib.nullcontext),
        (nn.Parameter, lambda: torch.device("cpu")),
        (Overriding, contextlib.nullcontext),
        (torch.clone, torch.inference_mode),
    ],
    ids=["plain", "a default device", "a subclass", "inference tensors"],
)
def test_finding_packs_runs_no_python_for_each_weight(kind, around):
    def cost(count):
        weights = [kind(torch.randn(4, 4)) for _ in range(count)]
        look_up = look_up_for(weights)
        look_up(weights)
        spent = python_calls(lambda: look_up(weights))
        weights[-1].data.add_(1)
        assert torch.equal(look_up(weights)[-1], 2 * weights[-1])
        return spent

    with around():
        assert cost(2) == cost(9)


def test_a_weight_that_moves_within_its_storage_gets_its_own_pack():
    memory = torch.randn(17)
    weights = [nn.Parameter(memory[:16])]
    look_up = look_up_for(weights)
    look_up(weights)
    weights[0].data = memory[1:]
    assert torch.equal(look_up(weights)[0], 2 * memory[1:])
