"""Recording a launcher's calls, and repeating them on other tensors."""

import gc
import weakref

import pytest
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from rocmfx import _triton, targets
from rocmfx._torch import observing
from rocmfx.checks import verify
from rocmfx.kernels.registry import OPERATIONS
from rocmfx.runtime import launch_cache

CALLS = launch_cache._CALLS_BEFORE_RECORDING


@pytest.fixture
def launches(monkeypatch):
    """Takes the CPU for a GPU. Lists the arguments of each launch that is repeated."""
    monkeypatch.setattr(launch_cache, "_gpu_of", lambda args: 0)
    monkeypatch.setattr(observing, "raw_stream", lambda device: "stream")
    monkeypatch.setattr(
        observing, "empty_on_gpu", lambda *layout: torch.empty_strided(*layout[:2], dtype=layout[2])
    )
    return []


def launch(launches, *arguments):
    if (recorded := _triton._recording.get()) is not None:
        recorded.append(_triton.Launch(lambda *xs: launches.append(xs), (3,), (), arguments))


def warmed(launcher, *args):
    call = launch_cache.with_launch_cache(launcher)
    for _ in range(CALLS):
        call(*args)
    return call


def test_a_repeat_launches_on_the_new_tensors_and_keeps_none_of_the_old(launches):
    def launcher(x, number):
        out, sums = x.new_empty(4, 2), x.new_zeros(8)
        launch(launches, x[1:], (out, number), sums)
        return [out.T, sums]

    old, new = torch.ones(8), torch.ones(8)
    call, watched = warmed(launcher, old, 5), weakref.ref(old.untyped_storage())
    del old
    gc.collect()
    out, sums = call(new, 5)
    assert launches == [(3, "stream", new.data_ptr() + 4, (out.data_ptr(), 5), sums.data_ptr())]
    assert (out.shape, out.stride()) == ((2, 4), (1, 2)) and not sums.any() and watched() is None


def test_a_repeat_gives_a_descriptor_the_new_tensor_and_leaves_the_rest_of_it(launches):
    def launcher(x):
        launch(launches, TensorDescriptor.from_tensor(x, [2, 4]), out := torch.empty_like(x))
        return out

    call, tensors = warmed(launcher, torch.ones(4, 8)), [torch.ones(4, 8), torch.ones(4, 8)]
    for x in tensors:
        call(x)
    for x, (_, _, got, _) in zip(tensors, launches, strict=True):
        assert got.base is x and vars(got) == vars(TensorDescriptor.from_tensor(x, [2, 4]))


@pytest.mark.parametrize(
    "other",
    [
        lambda: (torch.ones(9), 5),
        lambda: (torch.ones(16)[::2], 5),
        lambda: (torch.ones(9)[1:], 5),
        lambda: (torch.ones(8, dtype=torch.half), 5),
        lambda: (torch.ones(8), 6),
    ],
    ids=["shape", "stride", "alignment", "dtype", "number"],
)
def test_a_call_of_another_kind_is_not_repeated(launches, other):
    def launcher(x, number):
        launch(launches, x, out := torch.empty_like(x), number)
        return out

    warmed(launcher, torch.ones(8), 5)(*other())
    assert not launches


@pytest.mark.parametrize(
    "operand", [lambda x, y: x + 1, lambda x, y: x.T.reshape(-1), lambda x, y: y[1:]]
)
def test_computing_copying_or_a_view_of_either_of_two_arguments_is_not_repeated(launches, operand):
    def launcher(x, y):
        launch(launches, operand(x, y), out := torch.empty_like(x))
        return out

    both = torch.ones(2, 4, 4).unbind()
    warmed(launcher, *both)(*both)
    assert not launches


def test_kinds_of_call_do_not_pile_up(launches, monkeypatch):
    def launcher(x):
        launch(launches, x, out := torch.empty_like(x))
        return out

    monkeypatch.setattr(launch_cache, "_MOST_KEPT", 4)
    call = warmed(launcher, torch.ones(1))
    for size in (2, 3, 4, 5, 1):
        call(torch.ones(size))
    assert not launches


@pytest.mark.gpu
@pytest.mark.parametrize(
    "operation",
    [x for x in OPERATIONS if any(k.provider != "aten" for k in x.kernels)],
    ids=lambda x: x.problem.__name__,
)
def test_repeats_give_the_launchers_own_bits_on_new_data(operation, monkeypatch):
    device, repeated, raw_stream = torch.device("cuda"), [], observing.raw_stream
    target = targets.of_device(device)
    monkeypatch.setattr(observing, "raw_stream", lambda x: repeated.append(x) or raw_stream(x))

    def solved(kernel, problem):
        tile = kernel.tiles(problem, target)[0]
        return kernel.apply(problem.disposable(), kernel.pack(problem, target), target, tile)

    for kernel in (x for x in operation.kernels if x.provider in ("gluon", "triton")):
        examples = (list(verify.legal_examples(operation, kernel, target, device)) for _ in "ab")
        for first, second in zip(*examples):
            for _ in range(CALLS):
                solved(kernel, first)
            got = solved(kernel, second)
            with monkeypatch.context() as patch:
                patch.setattr(launch_cache, "_gpu_of", lambda args: None)
                expected = solved(kernel, second)
            torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)
    assert repeated
