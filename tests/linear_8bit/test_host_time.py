"""A call runs no Python for each torchao weight, and still sees every change to one."""

import gc
import sys
import weakref

import pytest
import torch
from torch import nn
from torch._dynamo import guards
from torch._dynamo.utils import counters

from rocmfx import accuracy
from rocmfx.backend import Backend
from tests.linear_8bit.torchao_models import ao, quantised
from tests.support import applied, compiled, normal

FP8, INT8 = "fp8_by_tensor", "int8_weights"
SIZE = 32


def model_of(config, layers=1):
    model = nn.Sequential(*(nn.Linear(SIZE, SIZE, bias=False) for _ in range(layers)))
    return quantised(model.bfloat16(), config)


def weight_of(config):
    return model_of(config)[0].weight


def forward(model, x):
    return model(x)


def python_calls(model):
    """How many a step makes around its graph, and how many inputs that graph takes."""
    x, calls, counts = normal(2, SIZE), [], []

    def idle(graph, inputs, settings):
        counts.append(len(inputs))
        return lambda *args: [x]

    options = {"emulate": "gfx942", "select": "force", "strict": True, "providers": "triton"}
    run = torch.compile(forward, backend=Backend(idle), dynamic=False, options=options)
    run(model, x)
    gc.disable()  # finalisers are calls too
    sys.setprofile(lambda frame, event, arg: event == "call" and calls.append(event))
    try:
        run(model, x)
    finally:
        sys.setprofile(None)
        gc.enable()
    return len(calls), *counts


class Watched:
    """A compiled model that is compared with eager on each call."""

    def __init__(self, model):
        self.model, self.run, self.x = model, compiled(forward), normal(2, SIZE)
        assert self.recompiles() and applied("linear_8bit")

    def recompiles(self):
        counters.clear()
        got, eager = self.run(self.model, self.x), self.model(self.x)
        assert got.dtype == eager.dtype and accuracy.error(got, eager) < 0.02
        return bool(counters["stats"]["unique_graphs"])


@pytest.mark.parametrize("config", [FP8, INT8])
def test_more_weights_cost_no_more_python_calls(config):
    (few, _), (many, inputs) = (python_calls(model_of(config, layers)) for layers in (2, 4))
    assert few == many
    assert inputs == 1 + 2 * 4  # codes and scales, and no zero points


@pytest.mark.parametrize("config", [FP8, INT8])
def test_new_values_and_a_second_model_share_the_graph(config):
    watched = Watched(model := model_of(config))
    model[0].weight.copy_(weight_of(config))
    assert not watched.recompiles()
    model[0].weight = weight_of(config)
    assert not watched.recompiles()
    model[0].weight.qdata = weight_of(config).qdata
    model[0].weight.scale = 2 * model[0].weight.scale
    assert not watched.recompiles()
    watched.model = model_of(config)
    assert not watched.recompiles()


CHANGES = {
    "a list in place": (INT8, lambda w: w.block_size.__setitem__(0, SIZE)),
    "a dataclass in place": (FP8, lambda w: setattr(w.act_quant_kwargs, "hp_value_ub", 0.25)),
    "a dataclass of another type": (
        "int8_by_row",
        lambda w: setattr(w.act_quant_kwargs, "granularity", ao.PerTensor()),
    ),
    "no more rounding": (FP8, lambda w: setattr(w, "act_quant_kwargs", None)),
    "a new inner tensor": (INT8, lambda w: setattr(w, "act_pre_scale", normal(SIZE))),
    "an inner dtype": (INT8, lambda w: setattr(w, "scale", w.scale.half())),
    "a missing attribute": (FP8, lambda w: setattr(w, "optional_tensor_data_names", [])),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_inside_a_weight_recompiles(name):
    config, change = CHANGES[name]
    watched = Watched(model_of(config))
    change(watched.model[0].weight)
    assert watched.recompiles()


def test_another_configuration_or_dtype_recompiles():
    watched = Watched(model_of(INT8))
    for config in ("int8_by_row", "fp8_weights"):
        watched.model[0].weight = weight_of(config)
        assert watched.recompiles()
    watched.model = quantised(nn.Sequential(nn.Linear(SIZE, SIZE, bias=False)).half(), INT8)
    watched.x = watched.x.half()
    assert watched.recompiles()


SETTING = {"is_on": False}


def test_a_weight_that_is_flattened_by_a_global_keeps_dynamos_guards(monkeypatch):
    model = model_of(INT8)

    def flatten(self):
        names = "block_size", "dtype", "act_quant_kwargs"
        context = {name: getattr(self, name) for name in names}
        return ["qdata", "scale", "zero_point"], context | {"reduce_range": SETTING["is_on"]}

    monkeypatch.setattr(type(model[0].weight), "__tensor_flatten__", flatten)
    watched = Watched(model)
    monkeypatch.setitem(SETTING, "is_on", True)
    assert watched.recompiles()


def test_a_torch_that_refuses_our_guard_keeps_its_own(monkeypatch):
    class Refusing:
        def __getattr__(self, name):
            return getattr(guards, name) if name != "GuardManagerType" else None

    monkeypatch.setattr("rocmfx._torch.coded_guards.dynamo_guards", Refusing())
    watched = Watched(model_of(FP8))
    assert not watched.recompiles()
    watched.model[0].weight.act_quant_kwargs.hp_value_ub = 0.25
    assert watched.recompiles()


def test_the_guards_keep_no_weight_alive():
    watched = Watched(model_of(FP8))
    codes = weakref.ref(watched.model[0].weight.qdata)
    watched.model[0].weight = weight_of(FP8)
    gc.collect()
    assert codes() is None
