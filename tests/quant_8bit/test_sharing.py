"""Equal quantisers of one tensor become one, whether or not a kernel then takes it."""

import pytest
import torch
from torch import nn

from rocmfx._torch import dynamo
from rocmfx.graph.capture import capture
from rocmfx.problems.linear_8bit import FORMATS, QUANTIZE_ROWS
from tests.quant_8bit.spellings import FN, by_hand, in_place
from tests.support import normal


def decoded(codes, scales):
    return codes.float() * scales


def quantisers_left(function, *inputs):
    """How many nodes make codes once the graph is captured. Results must equal eager's."""
    graphs = []

    def backend(graph, examples):
        captured = capture(graph, examples, dynamo.ModuleNames())
        graphs.append(captured.module)
        captured.module.recompile()
        return captured.boundary.around(captured.module.forward)

    with torch.no_grad():
        got = torch.compile(function, backend=backend)(*map(torch.clone, inputs))
        wanted = function(*map(torch.clone, inputs))
    assert all(torch.equal(a.float(), b.float()) for a, b in zip(got, wanted, strict=True))
    casts = graphs[0].graph.find_nodes(op="call_function", target=torch.ops.aten.to.dtype)
    ours = graphs[0].graph.find_nodes(op="call_function", target=QUANTIZE_ROWS)
    return len(ours) + sum(node.meta["val"].dtype in FORMATS for node in casts)


@pytest.mark.parametrize("quantise", [by_hand, in_place, lambda x: QUANTIZE_ROWS(x, FN, 448.0)])
def test_three_equal_quantisers_become_one(quantise):
    def model(x):
        x = (x * 2).add_(1)  # a write that comes before them all
        return [decoded(*quantise(x.view(-1, 64))) + n for n in range(3)]

    assert quantisers_left(model, normal(2, 3, 64)) == 1


@pytest.mark.parametrize(("config", "count"), [("fp8_by_row", 1), ("int8_by_row", 2)])
def test_torchaos_projections_share_theirs(config, count):
    from tests.linear_8bit.torchao_models import quantised

    layers = nn.ModuleList(nn.Linear(64, 32, dtype=torch.bfloat16) for _ in range(3))
    quantised(layers, config)
    # INT8's second is the cast of its zero points.
    assert quantisers_left(lambda x: [f(x) for f in layers], normal(2, 3, 64)) == count


def other_limit(x):
    return decoded(*by_hand(x)), decoded(*by_hand(x, 224))


def input_written_between(x):
    first = decoded(*by_hand(x))
    x[0] += 1
    return first, decoded(*by_hand(x))


def scale_written_after(x):
    first, second = by_hand(x), by_hand(x)
    first[1].mul_(2)
    return decoded(*first), decoded(*second)


def both_returned(x):
    return by_hand(x)[0], by_hand(x)[0]


def temporary_seen_elsewhere(x):
    scaled = x * 100
    alias = scaled[0]
    return scaled.clamp_(-9, 9).to(FN).float(), (x * 100).to(FN).float(), alias + 1


@pytest.mark.parametrize(
    "model",
    [
        other_limit,
        input_written_between,
        scale_written_after,
        both_returned,
        temporary_seen_elsewhere,
    ],
)
def test_quantisers_that_could_be_told_apart_stay_apart(model):
    assert quantisers_left(model, normal(4, 64)) == 2
