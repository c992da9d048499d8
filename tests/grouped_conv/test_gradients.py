"""The backward kernels' own source against float64: interpreted on the CPU, and on a GPU."""

import dataclasses
import random
from unittest import mock

import pytest
import torch

from rocmfx import _triton, accuracy, strided
from rocmfx.kernels.grouped_conv.backward import BACKWARD
from rocmfx.kernels.grouped_conv.backward.examples import gradients_of
from rocmfx.kernels.grouped_conv.examples import random_problem
from tests.grouped_conv import test_kernels as forward
from tests.grouped_conv.test_kernels import TARGETS, every_device
from tests.support import in_float64, solve

DEPTHWISE, MERGED, LIBRARY = BACKWARD.kernels

our_kernels = pytest.mark.parametrize("kernel", [DEPTHWISE, MERGED], ids=lambda kernel: kernel.name)


def target_for(device, emulated="gfx942"):
    """An emulated GPU is a small one, so that each slot takes several turns."""
    target = forward.target_for(device, emulated)
    return dataclasses.replace(target, compute_units=2) if device == "cpu" else target


def assert_right(kernel, problem, target, tile=None, roundings=1):
    """Rounding the result is the only error, and exactly the same results are not finite."""
    results = solve(kernel, problem, target, tile)
    truths = BACKWARD.reference(problem.map(lambda tensor: in_float64(tensor).cpu()))
    for got, truth, tensor in zip(results, truths, problem.wanted_tensors(), strict=True):
        assert (got.shape, got.dtype) == (tensor.shape, tensor.dtype)
        assert accuracy.error(got.cpu(), truth) <= roundings * torch.finfo(got.dtype).eps / 2
    return results


def drawn(kernel, rng, device, target):
    like = forward.DEPTHWISE if kernel is DEPTHWISE else forward.STREAMED
    p = forward.drawn(like, rng, device, target)
    bare = dict.fromkeys(("mean", "variance", "gamma", "beta")) | {"activation": "none"}
    if rng.random() < 0.3:
        bare["stride"] = 1, 1
    if p.group_in == 1 and rng.random() < 0.6:
        bare |= {"weight": p.weight[: p.groups], "bias": p.x.new_ones(p.groups)}
    return gradients_of(dataclasses.replace(p, **bare))


def of_the_weight(*arguments, **fields):
    p = random_problem(*arguments, **fields)
    return gradients_of(p, (False, True, True)[: len(p.tensors())])


@every_device
@our_kernels
@pytest.mark.parametrize("seed", range(12))
def test_random_problems(seed, kernel, device):
    rng = random.Random(seed)
    target = target_for(device, TARGETS[seed % len(TARGETS)])
    problem = drawn(kernel, rng, device, target)
    assert_right(kernel, problem, target, rng.choice([(), kernel.tiles(problem, target)[0]]))


@every_device
@our_kernels
@pytest.mark.parametrize("channels_last", [False, True])
def test_long_sums_of_one_sign_and_an_unread_column(kernel, channels_last, device):
    """Libraries have added partial sums in bf16, and left parts of a strided gradient zero."""
    fields = {"stride": (2, 3), "padding": ((1, 1), (1, 1)), "channels_last": channels_last}
    groups = 4 if kernel is DEPTHWISE else 2
    p = random_problem(device, (4, 4, 16, 30), groups, (3, 2), bias=True, **fields)
    p.x.add_(1)
    ones = p.x.new_ones(()).expand(p.output_shape)
    problem = dataclasses.replace(gradients_of(p), upstream=(ones,))
    assert_right(kernel, problem, target_for(device))


@every_device
@our_kernels
@pytest.mark.parametrize("taps", [2, 6])
def test_a_filter_in_parts(kernel, taps, device):
    fields = {"bias": True, "stride": (2, 1), "dilation": (1, 2)}
    problem = of_the_weight(device, (1, 2, 9, 5), 2, (5, 3), **fields)
    tile = kernel.tiles(problem, target_for(device))[0]._replace(taps=taps)
    assert_right(kernel, problem, target_for(device), tile)


@every_device
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_long_causal_filter(channels_last, device):
    fields = {"padding": ((0, 0), (34, 0)), "channels_last": channels_last, "bias": True}
    problem = gradients_of(random_problem(device, (1, 2, 1, 24), 2, (1, 35), **fields))
    assert_right(DEPTHWISE, problem, target_for(device))


@our_kernels
def test_a_single_row_that_padding_makes_three(kernel):
    p = random_problem("cpu", (1, 2, 1, 7), 2, (1, 2), stride=(1, 2), padding=((1, 1), (1, 0)))
    assert_right(kernel, gradients_of(p), target_for("cpu"))


@every_device
def test_groups_wider_than_a_tile(device):
    p = random_problem(device, (1, 80, 3, 2), 2, (2, 1), group_out=72, stride=(2, 1))
    assert_right(MERGED, gradients_of(p), target_for(device))


@our_kernels
@pytest.mark.parametrize(
    "wanted", [(True, False, False), (False, True, False), (False, False, True)]
)
def test_only_what_is_wanted_is_computed(kernel, wanted):
    problem = gradients_of(random_problem("cpu", (1, 4, 4, 3), 4, bias=True), wanted)
    with mock.patch.object(_triton, "launch", wraps=_triton.launch) as launch:
        assert_right(kernel, problem, target_for("cpu"))
    assert launch.call_count == wanted[0] + 2 * wanted[1]


@every_device
@pytest.mark.parametrize("taps", [(1, 4), (2, 3)])
def test_the_library_can_take_either_gradient_or_both(taps, device):
    problem = gradients_of(random_problem(device, (2, 8, taps[0], 5), 2, taps, bias=True))
    target = target_for(device)
    _, *mixes = MERGED.tiles(problem, target)
    assert len(mixes) == 2
    for kernel, tile in (*((MERGED, tile) for tile in mixes), (LIBRARY, ())):
        assert_right(kernel, problem, target, tile, roundings=2)


@every_device
@pytest.mark.parametrize(("poison", "stride"), [(torch.inf, 2), (torch.nan, 1)])
def test_an_infinity_or_nan_stays_in_its_group(poison, stride, device):
    problem = gradients_of(random_problem(device, (1, 8, 5, 4), 2, (3, 2), stride=(stride, stride)))
    problem.upstream[0][0, 5, 1, 0] = poison
    of_x, of_weight = assert_right(MERGED, problem, target_for(device))
    for gradient in (of_x[0], of_weight):
        assert gradient[:4].isfinite().all() and not gradient[4:].isfinite().all()


@our_kernels
def test_a_nan_that_no_output_reads_is_harmless(kernel):
    fields = {"stride": (3, 2), "padding": ((0, 0), (0, 0))}
    problem = of_the_weight("cpu", (1, 2, 6, 6), 2, (2, 3), **fields)
    problem.forward.x[:, :, 2::3] = problem.forward.x[..., 5] = torch.nan
    (got,) = solve(kernel, problem, "gfx942")
    assert got.isfinite().all()


@our_kernels
@pytest.mark.parametrize("channels_last", [False, True])
def test_a_slice_of_channels_and_a_weight_in_any_order(kernel, channels_last):
    p = random_problem("cpu", (2, 8, 4, 5), 8, (2, 3), channels_last=channels_last)
    weight = p.weight[:4].mT.contiguous().mT
    problem = gradients_of(dataclasses.replace(p, x=p.x[:, 2:6], weight=weight))
    _, of_weight = assert_right(kernel, problem, target_for("cpu"))
    assert strided.has_strides(of_weight, weight.stride())


@every_device
@our_kernels
def test_an_empty_batch_gives_zeros(kernel, device):
    problem = gradients_of(random_problem(device, (0, 4, 5, 5), 4, bias=True, stride=(2, 2)))
    of_x, of_weight, of_bias = solve(kernel, problem, target_for(device))
    assert of_x.shape == (0, 4, 5, 5) and not of_weight.any() and not of_bias.any()


@pytest.mark.gpu
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(("group", "stride"), [(1, 1), (1, 2), (8, 1), (24, 2), (40, 1)])
def test_real_layers_repeat_bit_for_bit(group, stride, channels_last):
    fields = {"stride": (stride, stride), "channels_last": channels_last, "bias": True}
    problem = gradients_of(random_problem("cuda", (16, 120, 29, 28), 120 // group, **fields))
    kernel, target = DEPTHWISE if group == 1 else MERGED, target_for("cuda")
    first = assert_right(kernel, problem, target)
    for _ in range(5):  # the later calls repeat recorded launches
        assert all(map(torch.equal, solve(kernel, problem, target), first))
