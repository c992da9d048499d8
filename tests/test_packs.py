"""Packed copies follow their weights, on a CPU and, where there is one, on a GPU."""

import copy
import gc

import pytest
import torch
from torch import nn

import rocmfx
from rocmfx._torch import expiry, silent_writes, writes
from rocmfx.runtime import packs
from tests.support import applied, assert_as_accurate, check, compiled, normal, refused

ON_GPU = [pytest.param(x, marks=pytest.mark.gpu) for x in ("gpu", "cuda graphs")]


@pytest.fixture(params=["cpu", "inference mode", *ON_GPU])
def setup(request):
    """A device, and a function that compiles for it and checks each call."""
    on_gpu = request.param in ("gpu", "cuda graphs")
    mode = "reduce-overhead" if request.param == "cuda graphs" else None

    def checked(model):
        run = compiled(model, with_inductor=on_gpu, mode=mode, providers="triton")

        def call(x):
            with torch.inference_mode(request.param == "inference mode"), torch.no_grad():
                for _ in range(3 if mode else 1):  # warm up, record, replay
                    got = run(x).clone()
            assert_as_accurate(got, model(x), copy.deepcopy(model).double()(x.double()))
            assert set(applied("linear") + applied("merge_linears")) == {"triton.linear"}

        return call

    return "cuda" if on_gpu else "cpu", checked


def like(layer):
    return torch.randn_like(layer.weight)


def optimiser_step(layer, **flags):
    layer.weight.grad = like(layer)
    torch.optim.AdamW([layer.weight], lr=1.0, **flags).step()


def swap_away_and_back(layer):
    old = layer.weight.data
    layer.weight.data = like(layer)
    old.mul_(-1)
    layer.weight.data = old


WRITES = {
    "load_state_dict": lambda m: m.load_state_dict({"weight": like(m), "bias": m.bias}),
    "assign": lambda m: m.load_state_dict({"weight": like(m), "bias": m.bias}, assign=True),
    "in place": lambda m: m.weight.mul_(-2),
    "data.copy_": lambda m: m.weight.data.copy_(like(m)),
    "one element": lambda m: m.weight.data[5, 7].add_(100),
    "data =": lambda m: setattr(m.weight, "data", like(m)),
    "away and back": swap_away_and_back,
    "to": lambda m: m.float().apply(lambda m: m.weight.neg_()).bfloat16(),
    "optimiser": optimiser_step,
    "foreach through .data": lambda m: torch._foreach_lerp_([m.weight.data], [like(m)], 0.5),
    "foreach copy": lambda m: torch._foreach_copy_([m.weight.data], [like(m)]),
    "fused optimiser": lambda m: optimiser_step(m, fused=True),
}


def test_the_next_call_is_right_after_each_kind_of_write(setup):
    device, checked = setup
    layer, x = nn.Linear(128, 64).to(device, torch.bfloat16), normal(24, 128, device=device)
    call = checked(layer)
    call(x)
    stale = []
    for name, write in WRITES.items():
        write(layer)
        try:
            call(x)
        except AssertionError:
            stale.append(name)
    assert stale == []


def test_foreach_ops_give_the_same_results_once_their_writes_are_exposed():
    silent_writes.expose(torch.device("cuda"))
    weight = nn.Parameter(torch.ones(4))
    assert writes.watch(weight)
    torch._foreach_add_([weight], [torch.ones(4)], alpha=2)
    torch._foreach_mul_([weight], torch.tensor(2.0))
    torch._foreach_div_([weight], [3])
    torch.compile(lambda: torch._foreach_neg_([weight]), backend="aot_eager")()
    assert weight.tolist() == [-2] * 4 and not writes.is_unwritten(weight)


def test_peft_merge_unmerge_and_adapter_swap(setup):
    peft = pytest.importorskip("peft")
    device, checked = setup
    config = peft.LoraConfig(r=32, target_modules=["0"], init_lora_weights=False)
    model = peft.get_peft_model(nn.Sequential(nn.Linear(64, 64)), config, "one")
    model.add_adapter("two", config)
    model = model.to(device, torch.bfloat16).eval()
    call, x = checked(model), normal(4, 64, device=device)
    for adapter in ("one", "two", "one"):
        model.set_adapter(adapter)
        for step in (model.merge_adapter, model.unmerge_adapter):
            step()
            call(x)


def test_weights_made_in_inference_mode():
    with torch.inference_mode():
        layer, x = nn.Linear(64, 32, dtype=torch.bfloat16), normal(3, 64)
        run = compiled(layer)
        for _ in range(2):
            check(layer, x, run=run)
            layer.weight.mul_(-1)
    assert applied("linear") == ["triton.linear"]


def test_blocks_that_share_a_graph_have_their_own_packs(repacks):
    blocks = [nn.Linear(64, 32, dtype=torch.bfloat16) for _ in range(3)]
    run, x = compiled(lambda block, x: block(x)), normal(3, 64)
    for edit in (False, False, True, False):
        if edit:
            blocks[1].weight.data.neg_()
        for block in blocks:
            check(block, x, run=lambda x, block=block: run(block, x))
    assert applied("linear") == ["triton.linear"] and len(repacks) == 4


def test_two_graphs_share_one_pack_and_both_see_a_write(repacks):
    layer = nn.Linear(64, 32, dtype=torch.bfloat16)
    run = compiled(layer)
    for _ in range(2):
        for rows in (3, 5):
            check(layer, normal(rows, 64), run=run)
        layer.weight.data.neg_()
    assert len(applied("linear")) == 2 and len(repacks) == 2


def test_a_tied_weight_is_read_in_place():
    model = nn.Sequential(nn.Embedding(32, 64), nn.Linear(64, 32)).bfloat16()
    model[1].weight = model[0].weight
    run = compiled(model)
    for _ in range(2):
        check(model, torch.arange(5), run=run)
        model[0].weight.data.mul_(-2)
    (decision,) = rocmfx.report().decisions
    assert decision.kernel == "triton.linear_in_place" and "other uses" in decision.reason


def test_a_weight_that_cannot_be_watched_is_not_packed():
    layer = nn.Linear(64, 32, dtype=torch.bfloat16).share_memory()
    check(layer, normal(3, 64))
    (decision,) = rocmfx.report().decisions
    assert (
        decision.packed_bytes == 0 and "memory-mapped, shared or owned by NumPy" in decision.reason
    )


def test_a_weight_that_becomes_unwatchable_stays_right_and_loses_its_pack(monkeypatch):
    monkeypatch.setattr(expiry, "_TRACES_BY_THREAD", True)
    layer, x = nn.Linear(64, 32, dtype=torch.bfloat16), normal(3, 64)
    run = compiled(layer)
    run(x)
    layer.share_memory()
    with pytest.warns(UserWarning, match="repacked too often"):
        for _ in range(20):
            layer.weight.data.neg_()
            check(layer, x, run=run)
    assert applied("linear") == ["triton.linear_in_place"]


def test_slices_of_one_buffer_are_not_packed_and_not_mistaken_for_each_other():
    layer, x, bank = nn.Linear(64, 32, dtype=torch.bfloat16), normal(3, 64), normal(2, 32, 64)
    run = compiled(layer)
    for weight in (normal(32, 64), bank[0], bank[1], bank[0]):
        layer.weight.data = weight
        check(layer, x, run=run)
    check(layer, x, max_packed_bytes="1GB")
    assert applied("linear") == ["triton.linear", "triton.linear_in_place"]
    assert "a slice of a larger buffer" in rocmfx.report().decisions[1].reason


def test_a_watched_weight_can_be_swapped_and_its_storage_resized():
    layer, x = nn.Linear(64, 32, dtype=torch.bfloat16), normal(3, 64)
    run = compiled(layer, with_inductor=True)
    run(x)
    storage = layer.weight.untyped_storage()
    storage.resize_(0)
    storage.resize_(layer.weight.nbytes)
    layer.weight.data.copy_(normal(32, 64))
    check(layer, x, run=run)
    if torch.__version__ >= "2.11":  # before that, no compiled weight can be swapped
        torch.utils.swap_tensors(layer.weight, nn.Parameter(normal(32, 64)))
        check(layer, x, run=run)


def test_a_weight_made_in_the_graph_is_read_in_place():
    check(lambda x: x @ torch.eye(64, dtype=x.dtype), normal(3, 64))
    assert applied("linear") == ["triton.linear_in_place"]


def test_the_budget_holds_for_blocks_that_share_a_graph():
    gc.collect()
    blocks, x = [nn.Linear(64, 64, dtype=torch.bfloat16) for _ in range(4)], normal(3, 64)
    budget = packs.total_bytes() + 2 * blocks[0].weight.nbytes
    run = compiled(lambda block, x: block(x), max_packed_bytes=budget)
    for block in blocks * 2:
        check(block, x, run=lambda x, block=block: run(block, x))
    assert packs.total_bytes() == budget and "raise max_packed_bytes" in refused("graph")[0]


def test_refresh_sees_a_write_through_an_old_pointer():
    layer, x = nn.Linear(64, 32, dtype=torch.float16), normal(3, 64, dtype=torch.float16)
    view, run = layer.weight.detach().view(-1), compiled(layer)
    memory = torch.from_dlpack(view)
    run(x)
    memory.neg_()
    rocmfx.refresh()
    check(layer, x, run=run)
    assert applied("linear") == ["triton.linear"]


def test_the_model_is_untouched_and_deleting_it_frees_its_packs():
    gc.collect()
    layer, held = nn.Linear(64, 32, dtype=torch.bfloat16), packs.total_bytes()
    before, address = copy.deepcopy(layer.state_dict()), layer.weight.data_ptr()
    compiled(layer, with_inductor=True)(normal(3, 64))
    assert packs.total_bytes() - held == rocmfx.report().packed_bytes == 64 * 32 * 2
    torch.testing.assert_close(layer.state_dict(), before, rtol=0, atol=0)
    assert layer.weight.data_ptr() == address
    del layer
    gc.collect()
    assert packs.total_bytes() == held


def test_the_budget_goes_to_the_layers_that_do_most_work_per_byte():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.rare, self.busy = nn.Linear(64, 64), nn.Linear(64, 64)

        def forward(self, x):
            return self.rare(x[:1]), self.busy(x)

    gc.collect()
    check(Two().bfloat16(), normal(9, 64), max_packed_bytes=packs.total_bytes() + 64 * 64 * 3)
    rare, busy = rocmfx.report().decisions
    assert (rare.kernel, busy.kernel) == ("triton.linear_in_place", "triton.linear")
    assert "raise max_packed_bytes" in rare.reason


@pytest.mark.gpu
def test_a_watched_weight_is_not_reused_while_another_stream_reads_it():
    weight, side = torch.ones(2**24, device="cuda"), torch.cuda.Stream()
    packs.packed(packs.Recipe("first", lambda x: (x[:1] + 0,)), [weight])
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        weight.sum()  # loading the kernel later would hide the race
        side.synchronize()
        torch.cuda._sleep(200_000_000)
        total = weight.sum()
    weight.record_stream(side)
    del weight
    torch.zeros(2**24, device="cuda")
    side.synchronize()
    assert total.item() == 2**24


@pytest.mark.gpu
def test_refresh_updates_what_a_users_own_cuda_graph_reads():
    layer, x = nn.Linear(128, 64).cuda().bfloat16(), normal(8, 128, device="cuda")
    run, graph = compiled(layer, with_inductor=True, providers="triton"), torch.cuda.CUDAGraph()
    run(x)
    with torch.cuda.graph(graph):
        got = run(x)
    layer.weight.data.neg_()
    rocmfx.refresh()
    graph.replay()
    check(layer, x, run=lambda x: got)
