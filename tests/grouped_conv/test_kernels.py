"""The kernels' own source against float64: interpreted on the CPU, and for real on a GPU."""

import dataclasses
import itertools
import random

import pytest
import torch

from rocmfx import accuracy, targets
from rocmfx.kernels.activations import REFERENCES
from rocmfx.kernels.grouped_conv import OPERATION, tiles
from rocmfx.kernels.grouped_conv.examples import random_problem
from rocmfx.kernels.grouped_conv.reference import reference
from tests.support import RDNA_TARGETS, in_float64, skip_if_triton_is_too_old, solve

DEPTHWISE, PLANAR, MERGED, STREAMED = OPERATION.kernels
TARGETS = ("gfx90a", "gfx942", "gfx950", "gfx1250", *RDNA_TARGETS, "sm_90")

every_kernel = pytest.mark.parametrize("kernel", OPERATION.kernels, ids=lambda kernel: kernel.name)
every_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def target_for(device, emulated="gfx942"):
    return targets.named(emulated) if device == "cpu" else targets.of_device(torch.device(device))


def assert_right(kernel, problem, target, tile=None):
    """The one rounding is the only error, and exactly the same outputs are not finite."""
    (got,) = solve(kernel, problem, target, tile)
    (truth,) = reference(problem.map(lambda tensor: in_float64(tensor).cpu()))
    assert got.dtype == problem.x.dtype
    assert accuracy.error(got.cpu(), truth) <= torch.finfo(got.dtype).eps / 2
    return got


def drawn(kernel, rng, device, target):
    """A random problem that the kernel takes."""
    while True:
        is_depthwise = kernel in (DEPTHWISE, PLANAR)
        group_in = 1 if is_depthwise else rng.choice([1, 2, 3, 4, 8, 16, 24, 40])
        group_out = rng.choice([group_in, group_in, 2 * group_in, 3])
        groups = rng.choice([2, 3, 5, 9] if group_in <= 8 else [2, 3])
        is_1d = rng.random() < 0.25
        taps = (1 if is_1d else rng.randint(1, 4)), rng.choice([1, 2, 3, 3, 5])
        dilation = rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2, 3])
        padding = [(rng.randint(0, 3), rng.randint(0, 3)) for _ in range(2)]
        sizes = [
            max(1, d * (n - 1) + 1 - sum(pad)) + rng.randint(0, 9)
            for d, n, pad in zip(dilation, taps, padding)
        ]
        if is_1d:
            sizes, padding[0] = [1, sizes[1] + rng.randint(0, 40)], (0, 0)
        problem = random_problem(
            device,
            (rng.randint(1, 3), groups * group_in, *sizes),
            groups,
            taps,
            group_out=group_out,
            bias=rng.random() < 0.5,
            norm=rng.random() < 0.5,
            dtype=rng.choice([torch.bfloat16, torch.float16]),
            channels_last=rng.random() < 0.6,
            stride=(rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2, 3])),
            padding=tuple(padding),
            dilation=dilation,
            activation=rng.choice(list(REFERENCES)),
        )
        skip_if_triton_is_too_old(reason := kernel.refusal(problem, target))
        if reason is None:
            return problem


@every_device
@every_kernel
@pytest.mark.parametrize("seed", range(24))
def test_random_problems(seed, kernel, device):
    rng = random.Random(seed)
    target = target_for(device, TARGETS[seed % len(TARGETS)])
    problem = drawn(kernel, rng, device, target)
    assert_right(kernel, problem, target, rng.choice([(), *kernel.tiles(problem, target)]))


@pytest.mark.parametrize("rows", [1, 2, 5, 11, 12, 30])
@pytest.mark.parametrize("stride", [1, 2])
def test_patches_of_any_height_cover_the_image(stride, rows):
    problem = random_problem(
        "cpu", (2, 4, 11, 6), 4, (5, 3), stride=(stride, 1), padding=((6, 1), (1, 1))
    )
    for kernel in (DEPTHWISE, MERGED):
        tile = kernel.tiles(problem, target_for("cpu"))[0]._replace(rows=rows)
        assert_right(kernel, problem, target_for("cpu"), tile)


@every_device
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("kernel", "group", "taps"),
    [(DEPTHWISE, 1, 31), (PLANAR, 1, 32), (PLANAR, 1, 131), (STREAMED, 24, 70)],
    ids=lambda x: getattr(x, "name", x),
)
def test_long_causal_filters(kernel, group, taps, channels_last, device):
    fields = {"padding": ((0, 0), (taps - 1, 0)), "channels_last": channels_last}
    problem = random_problem(device, (2, 2 * group, 1, 72), 2, (1, taps), **fields)
    problem.x[0, 0, 0, 50] = torch.nan  # which must not reach back in time
    got = assert_right(kernel, problem, target_for(device))
    assert got[..., :50].isfinite().all()


@every_device
def test_groups_wider_than_a_tile(device):
    problem = random_problem(device, (1, 160, 5, 4), 2, group_out=72)
    assert "80 channels" in MERGED.refusal(problem, target_for(device))
    assert_right(STREAMED, problem, target_for(device))


@every_device
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("poison", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("group", [1, 4, 24])
@pytest.mark.parametrize("kernel", [MERGED, STREAMED], ids=lambda kernel: kernel.name)
def test_an_infinity_or_nan_stays_in_its_group(kernel, group, poison, channels_last, device):
    fields = {"norm": True, "activation": "relu", "channels_last": channels_last}
    problem = random_problem(device, (2, 3 * group, 5, 4), 3, **fields)
    problem.x[1, group, 2, 3] = poison
    got = assert_right(kernel, problem, target_for(device))
    assert got[:, :group].isfinite().all() and got[:, 2 * group :].isfinite().all()


@every_device
@pytest.mark.parametrize("kernel", [MERGED, STREAMED], ids=lambda kernel: kernel.name)
def test_an_infinite_weight_stays_in_its_channel(kernel, device):
    problem = random_problem(device, (2, 12, 6, 5), 3, padding=((0, 0), (0, 0)))
    problem.weight[5, 1, 0, 2] = torch.inf
    got = assert_right(kernel, problem, target_for(device))
    assert (~got.isfinite()).any(dim=(0, 2, 3)).nonzero().tolist() == [[5]]


@every_kernel
def test_operands_with_any_strides(kernel):
    problem = random_problem("cpu", (2, 6, 14, 12), 6, norm=True)
    strided = dataclasses.replace(
        problem,
        x=problem.x[:, :, ::2, 1:],
        weight=problem.weight.mT,
        bias=problem.beta[:1].expand(6),
        mean=torch.randn(12)[::2],
    )
    assert_right(kernel, strided, target_for("cpu"))


def test_refusals_name_their_numbers():
    target = targets.named("gfx942")
    wide_filter = random_problem("meta", (1, 8, 40, 40), 8, (31, 31))
    assert f"31x31 filter has more than the {tiles.MOST_DEPTHWISE_TAPS}" in DEPTHWISE.refusal(
        wide_filter, target
    )
    assert PLANAR.refusal(wide_filter, target) is None
    dilated = random_problem("meta", (1, 8, 9, 9), 8, dilation=(1, 2))
    assert "dilation along a row is 2" in PLANAR.refusal(dilated, target)
    assert "4 input channels" in DEPTHWISE.refusal(random_problem("meta", (1, 8, 9, 9), 2), target)


@pytest.mark.gpu
def test_a_repeated_launch_notices_another_alignment_or_dtype():
    for dtype, offset in itertools.product((torch.bfloat16, torch.float16), (0, 0, 1, 8)):
        problem = random_problem("cuda", (2, 32, 9, 7), 4, norm=True, dtype=dtype)
        x = problem.x.new_empty(offset + problem.x.numel())
        x = x.as_strided(problem.x.shape, problem.x.stride(), offset).copy_(problem.x)
        assert_right(MERGED, dataclasses.replace(problem, x=x), target_for("cuda"))


@pytest.mark.gpu
def test_examples_on_the_gpu():
    target = target_for("cuda")
    for problem in OPERATION.examples(torch.device("cuda")):
        for kernel in OPERATION.kernels:
            if not (kernel.refusal(problem, target) or kernel.why_not_timed(problem, target)):
                assert_right(kernel, problem, target)
