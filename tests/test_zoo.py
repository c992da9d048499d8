"""`python -m benchmarks.zoo`, with most models cut to one of each kind of layer."""

import pytest
from torch import nn

from benchmarks import zoo
from rocmfx.backend import collecting_seldom

AT_FULL_DEPTH = {
    "bloom": {"attention": 2, "grouped_conv": 0},
    "mixtral": {"attention": 2, "grouped_conv": 0},
    "whisper": {"attention": 6, "grouped_conv": 0},
    "wav2vec2": {"attention": 2, "grouped_conv": 1},
    "pvt_v2_b0": {"attention": 8, "grouped_conv": 8},
    "UNet2DConditionModel": {"attention": 20, "grouped_conv": 0},  # its skips need every block
}


def drop_repeats(model):
    """Remove each block that has the weights of the one before it, to save tracing it."""

    def kind(block):
        return type(block), [x.shape for x in block.parameters()]

    for blocks in [x for x in model.modules() if isinstance(x, nn.ModuleList | nn.Sequential)]:
        while len(blocks) > 1 and kind(blocks[-1]) == kind(blocks[-2]):
            del blocks[-1]


@pytest.mark.parametrize("name", zoo.MODELS)
def test_every_site_is_taken_and_every_product_counts_once(name):
    with collecting_seldom():
        loaded = zoo.built(name)
        if name not in AT_FULL_DEPTH:
            drop_repeats(loaded.model)
        coverage = zoo.coverage_of(loaded)
    report = coverage.report
    assert coverage.sites == coverage.taken == AT_FULL_DEPTH.get(name, coverage.sites)
    assert sum(x.flops for x in report.decisions) == report.flops
    assert sum(x.weight_bytes for x in report.decisions) == report.weight_bytes > 0
    assert report.flops == pytest.approx(coverage.flops, rel=0.02)
    assert all(x.is_counted for x in report.decisions) and not report.graph_breaks
