"""`python -m benchmarks.zoo`, with the models cut further, and most in their forward call alone."""

import os

import pytest
import torch
from torch import nn

from benchmarks.zoo import counting, depth, models, quantising, table
from benchmarks.zoo.models import DECODE, FORWARD, MODELS, TRAIN
from benchmarks.zoo.survey import Survey, survey
from rocmfx import Decision, Report
from rocmfx.backend import collecting_seldom
from rocmfx.cli.loading import Loaded
from rocmfx.cli.models import moved

SMALLER = {  # of those from which no block can be dropped
    "UNet2DConditionModel": {
        "block_out_channels": (320,),
        "down_block_types": ("DownBlock2D",),
        "up_block_types": ("UpBlock2D",),
        "layers_per_block": 0,
    },
    "AutoencoderKLWan": {"dim_mult": [1, 1], "temperal_downsample": [True], "num_res_blocks": 0},
    "albert": {"num_hidden_layers": 1},
}
MOSTLY_CONVOLUTIONS = {
    *models.ZOO[models.CONVOLUTIONAL],
    *("wav2vec2", "hubert", "pvt_v2_b0", "levit_128s"),
}


pytestmark = pytest.mark.filterwarnings("ignore:Dynamo detected", "ignore:.*in eval mode")


@pytest.fixture(autouse=True)
def _fresh_start(monkeypatch):
    """A dry run leaves nothing in Dynamo, and a reset would empty caches that save much time."""
    for variable in [name for name in os.environ if name.startswith("ROCMFX_")]:
        monkeypatch.delenv(variable)
    with torch.no_grad():
        yield


@collecting_seldom()
def built(name):
    return MODELS[name].build(is_rough=True, **SMALLER.get(name, {}))


def accounted(name, phase):
    model = built(name)
    if phase == TRAIN and MODELS[name].format:
        quantising.add_adapters(model.loaded.model)
    found = survey(model, phase)
    assert not list(found.discrepancies()) and found.total > 0
    for kind, sites in found.count.sites.items():
        assert sum(x.applied for x in found.report.decisions if x.pass_name == kind) == sites
    return found


@pytest.mark.parametrize("name", MODELS)
def test_every_site_is_taken_and_every_product_counts_once(name):
    assert accounted(name, FORWARD).share >= table.TARGET or name in MOSTLY_CONVOLUTIONS


@pytest.mark.parametrize("name", ["opt", "bart", "granitemoe", "llama (NF4)"])
def test_the_weight_bytes_of_decoding_are_taken_and_count_once(name):
    assert accounted(name, DECODE).share >= table.TARGET


@pytest.mark.parametrize(
    ("name", "least", "most"), [("mixtral", 0.8, 0.9), ("llama (NF4)", 0.95, 1)]
)
def test_training_takes_all_but_the_dense_layers_that_are_trained(name, least, most):
    found = accounted(name, TRAIN)
    (reason,) = found.left
    assert least < found.share < most and "being trained" in reason


def test_a_model_that_skips_blocks_at_random_is_trained_with_all_of_them():
    found = survey(built("wav2vec2"), TRAIN)
    assert not list(found.discrepancies()) and any("dropout is on" in x for x in found.left)


def test_the_count_gives_each_module_its_backward():
    with torch.device("meta"):
        model = nn.Sequential(nn.Conv1d(4, 4, 3, groups=2), nn.Linear(5, 6), nn.Linear(6, 2))
        model[1].requires_grad_(False)
        count = counting.count(Loaded(model, (torch.empty(1, 4, 7),)), trains=True)
    assert count.forward == {"0": 2 * 20 * 6, "1": 2 * 4 * 30, "2": 2 * 4 * 12}
    assert +count.backward == {"0": 2 * 20 * 6, "1": 2 * 4 * 30, "2": 2 * 2 * 4 * 12}
    assert count.weight_bytes == {"0": 4 * 24, "1": 4 * 30, "2": 4 * 12}


def test_the_blocks_that_are_kept_stand_for_the_whole_model():
    settings = {"num_hidden_layers": 4, "first_k_dense_replace": 1}
    with torch.device("meta"):
        loaded = models.transformers("deepseek_v3", generates=True, **settings)
    whole = counting.count(loaded := moved(loaded, None, torch.bfloat16))
    repeats = depth.drop_repeats(loaded.model)
    assert repeats == {"model.layers.0": 1, "model.layers.1": 3}
    assert Survey(FORWARD, Report(), counting.count(loaded), repeats).total == whole.forward.total()


def made_up(taken, left, counted):
    rows = [Decision("linear", "a", True, "triton.linear", "forced", flops=taken)]
    rows += [Decision("linear", "b", False, None, "K=80 is not a multiple of 32", flops=left)]
    count = counting.Count()
    count.forward["a"] = counted
    return Survey(FORWARD, Report(rows, flops=taken + left), count, depth.Repeats())


def test_a_report_that_misses_work_is_caught():
    assert "the report's flops are 97, and the count's 100" in made_up(90, 7, 100).discrepancies()


def test_the_table_names_what_falls_short_and_lists_the_largest_first():
    results = {"bert": {FORWARD: made_up(97, 3, 100)}, "vit": {FORWARD: made_up(60, 40, 100)}}
    text = "\n".join(table.lines(results))
    assert "| Encoders | bert | 97.0% |  |  |" in text and "Those that do not: vit." in text
    assert "| Forward | K is not a multiple of 32 | 2 | vit 40.0%, bert 3.0% |" in text
