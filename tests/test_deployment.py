"""The ways people run models."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import rocmfx
from rocmfx import _triton
from rocmfx.runtime import packs
from tests.support import applied, assert_as_accurate, check, compiled, normal


def mlp(device="cpu"):
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 64)).to(device, torch.bfloat16)


def test_blocks_compiled_one_by_one_share_a_graph():
    class Block(nn.Sequential):
        def forward(self, x):  # torch 2.11 compiles none of its own modules in place
            return x + super().forward(x)

    model, x = nn.Sequential(*(Block(mlp()) for _ in range(3))), normal(3, 64)
    eager, truth = model(x), model.double()(x.double())
    for block in model.bfloat16():
        block.compile(backend="rocmfx", options={"emulate": "gfx942", "select": "force"})
    assert_as_accurate(model(x), eager, truth)
    assert len(applied("linear")) == 2


def test_several_threads_call_one_compiled_model():
    model, inputs = mlp(), [normal(3, 64) for _ in range(8)]
    run = torch.no_grad()(compiled(model).forward)
    expected = list(map(run, inputs))
    model[0].weight.data_ptr()  # makes every thread find a pack that may be stale
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(run, inputs), expected))


def test_both_sides_of_a_graph_break_are_rewritten():
    class Broken(nn.ModuleList):
        def forward(self, x):
            x = self[0](x)
            torch._dynamo.graph_break()
            return self[1](x)

    check(Broken([mlp(), mlp()]), normal(3, 64))
    assert len(applied("linear")) == 4


def test_deterministic_mode_keeps_the_rewrites_and_repeats_its_bits():
    model, x = mlp(), normal(3, 64)
    run = compiled(model)
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(check(model, x, run=run), run(x))
    finally:
        torch.use_deterministic_algorithms(False)
    assert len(applied("linear")) == 2


def test_inductors_caches_return_no_graph_built_under_other_options(monkeypatch):
    model, x, launches = nn.Linear(64, 32, dtype=torch.bfloat16), normal(3, 64), []
    launch, counters = _triton.launch, torch._dynamo.utils.counters
    monkeypatch.setattr(_triton, "launch", lambda *xs, **k: launches.append(1) or launch(*xs, **k))

    def launches_ours(**options):
        torch.compiler.reset()
        launches.clear()
        check(model, x, with_inductor=True, **options)
        return bool(launches)

    assert launches_ours() and not launches_ours(linear=False)
    counters.clear()
    assert launches_ours() and not launches_ours(linear=False)
    assert counters["inductor"]["fxgraph_cache_hit"] == 2


def test_compiling_leaves_the_garbage_collector_as_it_was():
    before = gc.get_threshold()
    check(mlp(), normal(3, 64))
    assert gc.get_threshold() == before


def test_weights_that_are_offloaded_between_calls():
    accelerate = pytest.importorskip("accelerate")
    model, x = mlp(), normal(3, 64)
    eager, truth = model(x), model.double()(x.double())
    accelerate.cpu_offload(model.bfloat16(), execution_device=torch.device("cpu"))
    run = compiled(model)
    for _ in range(2):
        assert_as_accurate(run(x), eager, truth)


@pytest.mark.parametrize("inside", [False, True], ids=["mask given", "mask made inside"])
def test_a_graph_with_flex_attention_keeps_its_other_rewrites(inside):
    def block_mask():
        return create_block_mask(lambda b, h, i, j: j <= i, None, None, 16, 16, device="cpu")

    layer, x, given = nn.Linear(32, 32, dtype=torch.bfloat16), normal(1, 2, 16, 32), block_mask()

    def attention(x):
        blocks = block_mask() if inside else given
        return layer(flex_attention(x, 2 * x, -x, lambda s, b, h, i, j: s + (j - i) / 4, blocks))

    torch.testing.assert_close(
        compiled(attention, with_inductor=True)(x), attention(x), atol=0.05, rtol=0.05
    )
    assert applied("linear") == ["triton.linear"]


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generate_gives_eagers_tokens_with_no_more_graphs_than_a_plain_compile(cache):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "initializer_range": 0.5}
    config = LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1)
    model, prompt = LlamaForCausalLM(config).half().eval(), torch.randint(3, 64, (2, 5))
    forward, outcomes = model.forward, []
    for run in (torch.compile(forward, backend="eager"), compiled(forward, dynamic=None)):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        model.forward = run
        tokens = model.generate(
            prompt, min_new_tokens=8, max_new_tokens=8, cache_implementation=cache
        )
        outcomes.append((tokens.tolist(), torch._dynamo.utils.counters["stats"]["unique_graphs"]))
    assert outcomes[0] == outcomes[1] and applied("attention")


def test_rounds_of_load_compile_and_delete_leave_no_packs():
    gc.collect()
    held = packs.total_bytes(), len(packs._watches)
    for _ in range(5):
        check(mlp(), normal(3, 64))
    gc.collect()
    assert (packs.total_bytes(), len(packs._watches)) == held


@triton.jit
def double_in_place(X, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(X + at, 2 * tl.load(X + at))


@pytest.mark.gpu
def test_a_users_triton_kernel_keeps_the_other_rewrites_and_its_write_is_not_crossed():
    first, second = (nn.Linear(64, 64).cuda().bfloat16() for _ in range(2))

    def function(x):
        x = x + 1
        before = first(x)
        double_in_place[(1,)](x, BLOCK=256)
        return before, second(x)

    x = normal(4, 64, device="cuda")
    torch.testing.assert_close(
        compiled(function, with_inductor=True)(x), function(x), atol=0.05, rtol=0.02
    )
    assert len(applied("linear")) == 2 and not applied("merge_linears")


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead", "max-autotune"])
def test_a_side_stream_with_each_mode(mode):
    model, x = mlp("cuda"), normal(3, 64, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        run = compiled(model, with_inductor=True, mode=mode)
        for _ in range(3):
            check(model, x, run=run)
    assert len(applied("linear")) == 2


@pytest.mark.gpu
def test_one_graph_serves_few_and_many_rows():
    model = mlp("cuda")
    run = compiled(model, with_inductor=True, dynamic=True, max_packed_bytes=0)
    for rows in (2, 17, 64, 65, 1000):
        check(model, normal(rows, 64, device="cuda"), run=run)
    assert [d.kernel for d in rocmfx.report().decisions] == ["triton.linear_in_place"] * 2
