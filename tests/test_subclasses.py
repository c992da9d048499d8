"""A tensor subclass that rocmfx does not know costs only its own nodes."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

from rocmfx import accuracy
from tests.support import applied, compiled, normal, refused


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(64, 64, dtype=torch.bfloat16) for _ in "qkv")

    def forward(self, x):
        q = self.q(x)
        return F.scaled_dot_product_attention(q, self.k(x), self.v(x)), q, q[0]


@pytest.mark.parametrize(
    ("config", "dynamic"),
    [
        ("Int8WeightOnlyConfig", False),
        ("Int8WeightOnlyConfig", True),
        ("Int8DynamicActivationInt8WeightConfig", False),
        ("Float8WeightOnlyConfig", False),
    ],
)
def test_one_quantised_layer_leaves_its_neighbours_their_kernels(config, dynamic):
    quantization = pytest.importorskip("torchao.quantization")
    model, other = Block(), Block()
    for each in (model, other):
        quantization.quantize_(each.k, getattr(quantization, config)())
    run = compiled(model, with_inductor=True, dynamic=dynamic)
    for length in (8, 12 if dynamic else 8):
        x = normal(3, 2, length, 64)
        assert max(map(accuracy.error, run(x), model(x))) < 0.02
        model.k.weight = other.k.weight  # nothing of the first weight may be frozen in the graph
    assert len(applied("merge_linears")) == 2 and len(applied("attention")) == 1
    assert "triton.linear_8bit" in applied("linear_8bit")


def test_a_jagged_tensor_beside_a_dense_one():
    model = Block()

    def both(jagged, dense):
        return F.silu(model.q(jagged)) * model.k(jagged), model.v(dense)

    run = compiled(both, with_inductor=True, dynamic=None)
    for lengths in ((3, 9, 1), (5, 2, 7)):
        x = torch.nested.nested_tensor([normal(n, 64) for n in lengths], layout=torch.jagged)
        (got, dense), (want, eager) = (f(x, x.values()[:4].clone()) for f in (run, both))
        assert torch.equal(got.offsets(), x.offsets())
        assert max(accuracy.error(got.values(), want.values()), accuracy.error(dense, eager)) < 0.02
    assert applied("linear") and all("NestedTensor" in x for x in refused("linear"))


def test_a_jagged_tensor_made_in_the_graph():
    model = Block()

    def function(values, offsets):
        jagged = torch.nested.nested_tensor_from_jagged(model.v(values), offsets)
        return model.q(jagged).values()

    args = normal(13, 64), torch.tensor([0, 3, 12, 13])
    assert accuracy.error(compiled(function, with_inductor=True)(*args), function(*args)) < 0.02


def test_an_input_whose_fake_hides_its_subclass_is_refused():
    class Image(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))

    model = nn.Sequential(*(nn.Conv2d(8, 8, 3, groups=8) for _ in range(2))).bfloat16()
    x = normal(1, 8, 9, 9).as_subclass(Image)
    assert accuracy.error(compiled(model, with_inductor=True)(x), model(x)) < 0.02
    assert applied("grouped_conv") and "Image" in refused("grouped_conv")[0]


def test_a_write_through_a_subclass_keeps_products_apart():
    model = Block()

    def around_a_write(x):
        x = x + 1
        first = model.q(x)
        TwoTensor(x, x + 1).mul_(-3)
        return first, model.k(x)

    x = normal(4, 64)
    assert max(map(accuracy.error, compiled(around_a_write)(x), around_a_write(x))) < 0.02
    assert len(applied("linear")) == 2 and "writes in place" in refused("merge_linears")[0]


@pytest.mark.parametrize("attribute", ["a", "T", "mT", "data"])
def test_a_subclass_that_is_made_only_to_read_an_attribute(attribute):
    model = Block()

    def function(x):
        part = getattr(TwoTensor(model.q(x), x + 1), attribute)
        return getattr(part, "b", part)

    x = normal(4, 64)
    assert accuracy.error(compiled(function, with_inductor=True)(x), function(x)) < 0.02
    assert applied("linear")
