"""What the pass recognises, what it fuses, and what it leaves alone."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rocmfx
from rocmfx.backend import Backend
from tests.support import applied, assert_as_accurate, compiled, in_float64, poisoned, refused

MERGED, DEPTHWISE = "triton.grouped_conv", "triton.depthwise_conv"


def normal(*shape, channels_last=False):
    tensor = torch.randn(shape).bfloat16()
    return tensor.contiguous(memory_format=torch.channels_last) if channels_last else tensor


def randomised(model):
    for name, tensor in model.state_dict().items():
        if "running_var" in name:
            tensor.uniform_(0.5, 2)
        elif tensor.is_floating_point() and tensor.dim() == 1:
            tensor.normal_()
    return model.eval().bfloat16()


def check(function, *args, **options):
    """Compare the rewritten function with eager and float64. Returns the ops that are left."""
    left = []

    def keep(graph, inputs, settings):
        left.extend(str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        return graph.forward

    options = {"emulate": "gfx942", "select": "force", "strict": True} | options
    with poisoned():
        got = torch.compile(function, backend=Backend(keep), options=options)(*args)
    wide = copy.deepcopy(function).double() if isinstance(function, nn.Module) else function
    assert_as_accurate(got, function(*args), wide(*map(in_float64, args)))
    return " ".join(left)


SPELLINGS = {
    "conv2d": lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 2), groups=3),
    "one number for both axes": lambda x, w, b: F.conv2d(x, w, b, [2], [1], [2], 3),
    "same": lambda x, w, b: F.conv2d(x, w, b, padding="same", dilation=(2, 3), groups=3),
    "valid": lambda x, w, b: F.conv2d(x, w, None, padding="valid", groups=3),
    "convolution": lambda x, w, b: torch.convolution(
        x, w, b, [1, 2], [1, 0], [1, 1], False, [0, 0], 3
    ),
    "pad": lambda x, w, b: F.conv2d(F.pad(x, (0, 1, 2, 3)), w, b, 2, (0, 1), groups=3),
    "pad of one axis": lambda x, w, b: F.conv2d(torch.constant_pad_nd(x, (2, 0)), w, groups=3),
    "no batch": lambda x, w, b: F.conv2d(x[1], w, b, groups=3),
    "conv1d": lambda x, w, b: F.conv1d(x[:, :, 0], w[..., 0], b, 2, 3, 2, 3),
    "conv1d same": lambda x, w, b: F.conv1d(x[:, :, 0], w[:, :, 0], b, padding="same", groups=3),
    "conv1d without a batch": lambda x, w, b: F.conv1d(x[0, :, 0], w[..., 0], b, groups=3),
    "causal pad": lambda x, w, b: F.conv1d(F.pad(x.flatten(2), (2, 0)), w[..., 0], groups=3),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_every_spelling_is_rewritten(spelling, channels_last):
    x = normal(2, 12, 7, 9, channels_last=channels_last)
    left = check(SPELLINGS[spelling], x, normal(15, 4, 3, 2), normal(15))
    assert applied("grouped_conv") == [MERGED]
    assert "aten.conv" not in left and "pad" not in left


def test_stride_padding_and_dilation_that_all_differ_on_a_weight_that_is_no_parameter():
    x, weight = normal(2, 16, 11, 14), normal(32, 4, 3, 2)
    check(lambda x, w: F.conv2d(x, w, None, (2, 1), (1, 3), (2, 3), 4), x, weight)
    assert applied("grouped_conv") == [MERGED]


def test_the_result_is_channels_last_when_only_the_weight_is():
    weight = normal(8, 4, 3, 3, channels_last=True)
    check(lambda x, w: F.conv2d(x, w, groups=2), normal(2, 8, 6, 5), weight)
    assert applied("grouped_conv") == [MERGED]


@pytest.mark.parametrize("channels_last", [False, True])
def test_a_slice_of_the_channels_is_read_where_it_lies(channels_last):
    x = normal(2, 24, 6, 5, channels_last=channels_last)
    left = check(lambda x, w: F.conv2d(x[:, 8:16], w, groups=8), x, normal(8, 1, 3, 3))
    assert applied("grouped_conv") == [DEPTHWISE] and "relayout" not in left


@pytest.mark.parametrize(
    "pad",
    [
        lambda x: F.pad(x, (1, 1, 1, 1), value=2.0),
        lambda x: F.pad(x, (1, 1, 1, 1), mode="reflect"),
        lambda x: F.pad(x, (-1, 1, 1, 1)),
        lambda x: F.pad(x[:, 1:], (1, 1, 1, 1, 1, 0)),
    ],
    ids=["not zero", "reflected", "negative", "of the channels"],
)
def test_other_pads_stay_in_the_graph(pad):
    x, weight = normal(2, 8, 6, 5), normal(8, 4, 3, 3)
    left = check(lambda x, w: F.conv2d(pad(x), w, padding=1, groups=2), x, weight)
    assert applied("grouped_conv") == [MERGED] and "aten.pad" in left


@pytest.mark.parametrize(
    "activation",
    [nn.ReLU(True), nn.ReLU6(), nn.SiLU(True), nn.GELU(), nn.GELU("tanh"), nn.Hardswish(True)],
    ids=str,
)
@pytest.mark.parametrize(("groups", "kernel"), [(3, MERGED), (12, DEPTHWISE)])
def test_bias_batch_norm_and_activation_are_fused(groups, kernel, activation):
    model = nn.Sequential(nn.Conv2d(12, 12, 3, groups=groups), nn.BatchNorm2d(12), activation)
    left = check(randomised(model), 3 * normal(2, 12, 7, 6, channels_last=True))
    assert applied("grouped_conv") == [kernel]
    assert left == "rocmfx.grouped_conv.default"


def test_batch_norm_without_affine_terms_and_in_fp32():
    conv, norm = nn.Conv1d(8, 8, 5, groups=2).bfloat16(), nn.BatchNorm1d(8, 0.1, affine=False)
    norm.running_mean.normal_()
    left = check(nn.Sequential(conv, norm).eval(), normal(2, 8, 20))
    assert applied("grouped_conv") == [MERGED] and "batch_norm" not in left


def test_weights_and_statistics_stay_live():
    def make():
        return randomised(nn.Sequential(nn.Conv2d(8, 8, 3, groups=2), nn.BatchNorm2d(8)))

    model, x = make(), normal(2, 8, 6, 5)
    run = compiled(model)
    for change in (
        lambda: None,
        lambda: model[1].running_mean.add_(1),
        lambda: model[1].running_var.data.mul_(3),
        lambda: model[0].weight.data.neg_(),
        lambda: model.load_state_dict(make().state_dict()),
        lambda: model.load_state_dict(make().state_dict(), assign=True),
    ):
        change()
        assert_as_accurate(run(x), model(x), copy.deepcopy(model).double()(x.double()))
    assert applied("grouped_conv") == [MERGED]


@pytest.mark.parametrize(
    ("after", "kept"),
    [
        (lambda y, v: F.batch_norm(y, None, None, v, v, training=True), "batch_norm"),
        (lambda y, v: F.batch_norm(y[0], v, v.abs() + 1), "batch_norm"),
        (lambda y, v: y.relu() + y, "relu"),
        (lambda y, v: F.hardtanh(y, -1, 6), "hardtanh"),
        (lambda y, v: F.batch_norm(y.relu(), v, v.abs() + 1), "batch_norm"),
        (lambda y, v: y[..., 1:].relu(), "slice"),
        (lambda y, v: y[:, :4].relu(), "slice"),
    ],
    ids=[
        "training",
        "other axis",
        "second user",
        "other bounds",
        "other order",
        "start",
        "channels",
    ],
)
def test_what_only_resembles_an_epilogue_stays_in_the_graph(after, kept):
    def function(x, w, v):
        return after(F.conv2d(x, w, padding=1, groups=2), v)

    left = check(function, normal(2, 8, 8, 5), normal(8, 4, 3, 3), normal(8))
    assert applied("grouped_conv") == [MERGED] and kept in left


def test_a_write_between_the_convolution_and_batch_norm_keeps_them_apart():
    def function(x, w, v):
        mean = v.clone()
        y = F.conv2d(x, w, groups=2)
        mean.add_(1)
        x.mul_(1)
        return F.batch_norm(y, mean, v.abs() + 1)

    left = check(function, normal(2, 8, 6, 5), normal(8, 4, 3, 3), normal(8))
    assert applied("grouped_conv") == [MERGED] and "batch_norm" in left


def test_an_excluded_batch_norm_is_not_fused():
    model = randomised(nn.Sequential(nn.Conv2d(8, 8, 3, groups=2), nn.BatchNorm2d(8)))
    left = check(model, normal(2, 8, 6, 5), exclude=["1"])
    assert applied("grouped_conv") == [MERGED] and "batch_norm" in left


@pytest.mark.parametrize("activation", [F.silu, lambda y: y], ids=["silu", "none"])
def test_a_state_space_models_causal_filter(activation):
    def function(hidden, w, b):
        x = hidden.transpose(1, 2).chunk(2, dim=1)[0]
        return activation(F.conv1d(x, w, b, padding=3, groups=16)[..., : hidden.shape[1]])

    left = check(function, normal(2, 21, 32), normal(16, 1, 4), normal(16))
    assert applied("grouped_conv") == [DEPTHWISE]
    assert ("slice" in left) == (activation is not F.silu)


def test_autocast():
    model = nn.Sequential(nn.Conv2d(8, 8, 3, groups=2), nn.BatchNorm2d(8), nn.ReLU()).eval()
    x = torch.randn(2, 8, 6, 5)
    with torch.autocast("cpu", torch.bfloat16):
        got, eager = compiled(model)(x), model(x)
    assert_as_accurate(got, eager, model.double()(x.double()))
    assert applied("grouped_conv") == [MERGED]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("groups", [2, 8])
def test_one_graph_serves_every_batch_and_image_size(groups, channels_last):
    conv = nn.Conv2d(8, 8, 3, 2, 1, groups=groups)
    model = randomised(nn.Sequential(conv, nn.BatchNorm2d(8), nn.ReLU()))
    run, wide = compiled(model, dynamic=True), copy.deepcopy(model).double()
    for batch, height, width in ((2, 9, 7), (3, 12, 21), (5, 6, 4)):
        x = normal(batch, 8, height, width, channels_last=channels_last)
        assert_as_accurate(run(x), model(x), wide(x.double()))
    assert len(applied("grouped_conv")) == 1


def test_one_graph_serves_every_length_of_a_causal_filter():
    conv = randomised(nn.Conv1d(8, 8, 4, padding=3, groups=8))

    def function(x, conv=conv):
        return F.silu(conv(x.mT)[..., : x.shape[1]])

    run, wide = compiled(function, dynamic=True), copy.deepcopy(conv).double()
    for length in (13, 40, 3):
        x = normal(2, length, 8)
        assert_as_accurate(run(x), function(x), function(x.double(), wide))
    assert len(applied("grouped_conv")) == 1


def test_an_empty_batch():
    check(lambda x, w: F.conv2d(x, w, groups=2), normal(0, 8, 6, 5), normal(8, 4, 3, 3))
    assert applied("grouped_conv") == [MERGED]


@pytest.mark.parametrize(
    ("conv", "shape", "reason"),
    [
        (nn.ConvTranspose2d(8, 8, 3, groups=2).bfloat16(), (1, 8, 5, 5), "transposed"),
        (nn.ConvTranspose1d(8, 8, 3, groups=8).bfloat16(), (1, 8, 5), "transposed"),
        (nn.Conv3d(8, 8, 3, groups=2).bfloat16(), (1, 8, 4, 4, 4), "3-D"),
        (nn.Conv2d(8, 8, 3, groups=2), (1, 8, 5, 5), "fp32, not bf16 or fp16"),
    ],
)
def test_near_misses_get_a_reason(conv, shape, reason):
    x = torch.randn(shape, dtype=conv.weight.dtype)
    assert torch.equal(compiled(conv)(x), conv(x))
    (given,) = refused("grouped_conv")
    assert reason in given and not applied("grouped_conv")


def test_a_dense_convolution_is_no_place_for_this_pass():
    compiled(nn.Conv2d(8, 8, 3).bfloat16())(normal(1, 8, 5, 5))
    assert not refused("grouped_conv") and not applied("grouped_conv")


def test_a_tensor_past_32_bit_offsets_is_declined():
    with torch.device("meta"):
        conv, x = nn.Conv2d(64, 64, 3, groups=16).bfloat16(), normal(64, 64, 1024, 1024)
    (reason,) = refused("grouped_conv", rocmfx.explain(conv, x, target="gfx942"))
    assert "[64, 64, 1024, 1024]" in reason and "32-bit" in reason
