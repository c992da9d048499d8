"""Watching weights is invisible: to other tensors, other threads, and the weights themselves."""

import ctypes
import threading
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from rocmfx._torch import silent_writes, writes
from rocmfx.runtime import watching
from tests.support import applied, check, compiled, normal

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=DEVICES)
def packed(request):
    """A layer whose weight has a pack, and a function that checks a call of its compiled form."""
    silent_writes.expose(torch.device("cuda"))  # on a CPU too, so that CI covers those steps
    layer = nn.Linear(64, 32, dtype=torch.bfloat16, device=request.param)
    run, x = compiled(layer, providers="triton"), normal(3, 64, device=request.param)
    run(x)
    assert applied("linear") == ["triton.linear"] and writes.is_unwritten(layer.weight)
    return layer, lambda: check(layer, x, run=run)


def test_momentum_on_an_uncompiled_sparse_embedding(packed):
    device = packed[0].weight.device
    tables = [nn.Embedding(10, 4, sparse=sparse, device=device) for sparse in (True, False)]
    tables[1].load_state_dict(tables[0].state_dict())
    for table in tables:
        optimiser = torch.optim.SGD(table.parameters(), lr=0.1, momentum=0.9, foreach=True)
        for _ in range(3):
            optimiser.zero_grad()
            with torch.enable_grad():
                table(torch.tensor([1, 2], device=device)).sum().backward()
            optimiser.step()
    torch.testing.assert_close(tables[0].weight, tables[1].weight)


@pytest.mark.parametrize(
    "kind",
    [
        lambda x: x.to_sparse(),
        lambda x: x.to_sparse_csr(),
        lambda x: x.to("meta"),
        lambda x: x.to(torch.complex64),
        lambda x: x[:0],
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_foreach_ops_take_every_kind_of_tensor(kind):
    silent_writes.expose(torch.device("cuda"))
    ours, alone = kind(torch.ones(2, 2)), kind(torch.ones(2, 2))
    torch._foreach_mul_([ours], 3)
    assert str(ours) == str(alone.mul_(3))


def test_a_subclass_sees_no_call_that_its_program_did_not_make():
    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function.__name__)
            return super().__torch_function__(function, types, args, kwargs)

    silent_writes.expose(torch.device("cuda"))
    tensor, seen = torch.ones(2).as_subclass(Spy), []
    assert writes.watch(tensor)
    torch._foreach_neg_([tensor])
    assert seen == ["_foreach_neg_"]


def test_a_parameter_subclass_under_a_fused_optimiser(packed):
    class Tagged(nn.Parameter):
        pass

    layer, call = packed
    layer.weight = Tagged(layer.weight.data)
    call()
    layer.weight.grad = torch.randn_like(layer.weight)
    torch.optim.AdamW([layer.weight], lr=0.1, fused=True).step()
    call()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("how", ["resize_", "resize_as_"])
def test_a_packed_weight_can_grow(packed, how, mode):
    layer, call = packed
    larger = layer.weight.new_empty(64, 64)
    with mode():
        getattr(layer.weight.data, how)(larger if how == "resize_as_" else larger.shape).normal_()
    call()


def test_threads_that_write_a_weight_never_see_it_move(packed):
    layer, call = packed
    address, done, errors = layer.weight.data_ptr(), threading.Event(), []

    def write():
        try:
            while not done.is_set():
                layer.weight.data.neg_()
        except Exception as error:
            errors.append(error)

    run, x = compiled(layer, providers="triton"), layer.weight.new_ones(3, 64)
    threads = [threading.Thread(target=write) for _ in range(2)]
    layer.weight.data.neg_()  # two first writes at once are the limit that docs/linear.md gives
    for thread in threads:
        thread.start()
    try:
        for _ in range(12):
            run(x)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert not errors
    call()
    assert layer.weight.data_ptr() == address


@pytest.mark.parametrize("through", ["the weight", "an alias"])
def test_the_flag_is_not_set_until_another_thread_stops_writing(packed, through, monkeypatch):
    layer, call = packed
    tensor = layer.weight.detach() if through == "the weight" else layer.weight.data

    def take_turn(seconds):  # of the other thread, whenever this one waits
        if is_writing:
            tensor[0, 0] += 1

    monkeypatch.setattr(threading, "active_count", lambda: 2)
    monkeypatch.setattr(
        watching, "time", SimpleNamespace(monotonic=time.monotonic, sleep=take_turn)
    )
    run, x = compiled(layer, providers="triton"), layer.weight.new_ones(3, 64)
    for is_writing in (True, True, False):
        tensor.neg_()
        run(x)
        assert writes.is_unwritten(layer.weight) != is_writing
    call()


@pytest.mark.parametrize("through", ["an alias that goes", "one that stays", "an inference tensor"])
def test_a_write_that_another_thread_began_before_a_call_is_seen_once_it_ends(through):
    with torch.inference_mode(through == "an inference tensor"), torch.no_grad():
        layer, x = nn.Linear(64, 32, dtype=torch.float16), normal(3, 64, dtype=torch.float16)
    run, begun, called = compiled(layer), threading.Event(), threading.Event()
    kept = layer.weight.data if through == "one that stays" else layer.weight
    run(x)

    def write_slowly():  # as an op does, it takes the address first and writes afterwards
        tensor = kept.data if through == "an alias that goes" else kept
        address = tensor.data_ptr()
        begun.set()
        called.wait()
        ctypes.memset(address, 0, tensor.nbytes // 2)

    (thread := threading.Thread(target=write_slowly)).start()
    begun.wait()
    run(x)
    called.set()
    thread.join()
    check(layer, x, run=run)


def test_a_packed_weight_made_in_inference_mode_can_grow():
    with torch.inference_mode():
        layer, x = nn.Linear(64, 32, dtype=torch.bfloat16), normal(3, 64)
        (run := compiled(layer))(x)
        layer.weight.data.resize_(64, 64).normal_()
        check(layer, x, run=run)
    assert applied("linear") == ["triton.linear"]


@pytest.mark.gpu
@pytest.mark.parametrize("packed", ["cuda"], indirect=True)
def test_a_repack_on_a_busy_stream_is_seen_by_another(packed):
    layer, _ = packed
    run, x = compiled(layer, providers="triton"), normal(3, 64, device="cuda")
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    for is_busy in (False, False, True):  # allocating on a new stream would wait for the other
        layer.weight.data.neg_()
        torch.cuda.synchronize()
        with torch.cuda.stream(first):
            torch.cuda._sleep(2 * 10**8 * is_busy)
            run(x)
        with torch.cuda.stream(second):
            got = run(x)
        torch.cuda.synchronize()
        check(layer, x, run=lambda x, got=got: got)


@pytest.mark.gpu
@pytest.mark.parametrize("packed", ["cuda"], indirect=True)
def test_a_repack_that_a_users_graph_only_recorded_does_not_count(packed):
    layer, call = packed
    run, x = compiled(layer, providers="triton"), normal(3, 64, device="cuda")
    run(x)
    layer.weight.data.neg_()
    graph = torch.cuda.CUDAGraph()
    with pytest.warns(UserWarning, match="before capturing"), torch.cuda.graph(graph):
        got = run(x)
    call()
    graph.replay()
    check(layer, x, run=lambda x: got)
