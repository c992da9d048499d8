"""The ways in which people train."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils import checkpoint as checkpointing

import rocmfx
from rocmfx import accuracy
from rocmfx.backend import Backend
from tests.support import check_gradients, compiled, trained
from tests.training.blocks import BACKWARD, Block, attend, leaf

TRITON = {"providers": ["triton"]}
FORCED = {"emulate": "gfx942", "select": "force", "strict": True, **TRITON}


def partitioned(model, graphs):
    """`model` under rocmfx and AOTAutograd. `graphs` gets its forward's and backward's ops."""

    def note(graph, inputs):
        graphs.append([str(x.target) for x in graph.graph.nodes if x.op == "call_function"])
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    split = aot_autograd(fw_compiler=note, partition_fn=min_cut_rematerialization_partition)
    backend = Backend(lambda graph, inputs, settings: split(graph, inputs))
    return torch.compile(model, backend=backend, options=FORCED, dynamic=False)


def count(ops, name):
    return sum(op.startswith(name) for op in ops)


def saving_products(context, op, *args, **kwargs):
    is_product = op in (torch.ops.aten.addmm.default, torch.ops.aten.mm.default)
    policy = checkpointing.CheckpointPolicy
    return policy.MUST_SAVE if is_product else policy.PREFER_RECOMPUTE


def checkpointed(function, x):
    return checkpointing.checkpoint(function, x, use_reentrant=False)


def selectively(function, x):
    policy = functools.partial(checkpointing.create_selective_checkpoint_contexts, saving_products)
    return checkpointing.checkpoint(function, x, use_reentrant=False, context_fn=policy)


def nested(function, x):
    return checkpointed(lambda x: checkpointed(function, x.sin()), x)


@pytest.mark.parametrize(
    ("around", "attentions", "products"),
    [(lambda f, x: f(x), 0, 0), (checkpointed, 2, 2), (selectively, 2, 0), (nested, 2, 2)],
)
def test_checkpointing_still_recomputes(around, attentions, products):
    model, graphs = nn.Sequential(Block(around), Block(around)), []
    check_gradients(model, leaf(1, 9, 32), run=partitioned(model, graphs))
    forward, backward = graphs
    assert trained("attention") == [BACKWARD] * 2
    (ours,) = {op for op in forward if op.startswith("rocmfx.attention")}
    assert (backward.count(ours), count(backward, "aten.addmm")) == (attentions, products)


def test_a_checkpoint_around_attention_alone_recomputes_it_and_may_hold_literals():
    def core(x):
        q = x.sin()
        q[..., [0, 2]] = 0
        return attend(q, x.cos(), x * torch.tensor(2.0))

    def function(x):
        return checkpointed(core, x).transpose(1, 2).flatten(2).square()

    graphs = []
    check_gradients(function, leaf(1, 2, 9, 16), run=partitioned(function, graphs))
    (ours,) = {op for op in graphs[0] if op.startswith("rocmfx.attention")}
    assert ours in graphs[1]


def test_checkpointing_under_inductor_with_autocast_and_sizes_that_vary():
    class Mixed(nn.Sequential):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(x)

    model = Mixed(*(Block(checkpointed, torch.float32) for _ in range(2)))
    run = compiled(model, with_inductor=True, dynamic=True, **TRITON)
    for length in (9, 21):
        gradients = check_gradients(model, leaf(2, length, 32, dtype=torch.float32), run=run)
    assert trained("attention") == [BACKWARD] * 2
    assert {x.dtype for x in gradients} == {torch.float32}


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_compiled_block_is_measured_inside_an_eager_checkpoint(stopwatch, is_reentrant):
    model, x = Block(), leaf(1, 9, 32)
    run = compiled(model, select="measure", linear=False, **TRITON)
    stopwatch.times = lambda: 1000.0 / stopwatch.count
    with torch.enable_grad():
        checkpointing.checkpoint(run, x, use_reentrant=is_reentrant).float().sum().backward()
        (expected,) = torch.autograd.grad(model(x).float().sum(), x)
    assert accuracy.error(x.grad, expected) < 0.02 and BACKWARD in trained("attention")


def test_layers_share_one_summary_of_their_mask_in_both_directions():
    def summaries(layers):
        def function(x, mask):
            for _ in range(layers):
                x = attend(x, x, x, mask)
            return x

        mask, graphs = torch.ones(130, 130, dtype=torch.bool).tril(), []
        check_gradients(function, leaf(1, 1, 130, 16), mask, run=partitioned(function, graphs))
        return sum("summar" in op for ops in graphs for op in ops)

    assert summaries(3) == summaries(1) > 0 and trained("attention") == [BACKWARD] * 4


def losses(model, run, dtype, scaler):
    """Six steps of two accumulated batches each, with an evaluation after every step."""
    generator, found = torch.Generator().manual_seed(0), []
    optimiser = torch.optim.AdamW(model.parameters(), lr=0.02, fused=True)
    held_out = torch.randn(1, 9, 32, generator=generator)
    for _ in range(6):
        for x in torch.randn(2, 1, 9, 32, generator=generator):
            with torch.enable_grad():
                with torch.autocast("cpu", dtype):
                    loss = (run.train()(x) - x - x[:, :1] - 1).square().mean()
                scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
        with torch.autocast("cpu", dtype):
            found.append((run.eval()(held_out) - held_out - 1).square().mean())
    return torch.stack(found), scaler.get_scale()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_with_a_scaler_accumulation_and_evaluation_follows_eager(dtype):
    def scaler():  # its first step overflows, which our backward must pass on
        is_on = dtype == torch.float16
        return torch.amp.GradScaler("cpu", 2.0**30, backoff_factor=2.0**-20, enabled=is_on)

    ours = Block(dtype=torch.float32)
    theirs = copy.deepcopy(ours)
    got, scale = losses(ours, compiled(ours, **TRITON), dtype, scaler())
    expected, expected_scale = losses(theirs, theirs, dtype, scaler())
    torch.testing.assert_close(got, expected, rtol=0.01, atol=0)
    assert scale == expected_scale and expected[-1] < 0.9 * expected[0]
    assert trained("attention") == [BACKWARD, None]


def test_changing_lengths_recompile_no_more_than_without_rocmfx():
    def graphs_of(backend, **settings):
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
        run = torch.compile(model, backend=backend, **settings)
        for length in (9, 17, 64, 3, 130):
            check_gradients(model, leaf(2, length, 32), run=run)
        return torch._dynamo.utils.counters["stats"]["unique_graphs"]

    model, split = Block(), torch._dynamo.lookup_backend("aot_eager")
    ours = graphs_of(Backend(lambda graph, inputs, _: split(graph, inputs)), options=FORCED)
    assert ours == graphs_of("aot_eager") == 2 and trained("attention") == [BACKWARD] * 2


def test_a_packed_transformers_model_with_lora():
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    class Loss(nn.Module):
        def __init__(self):
            super().__init__()
            sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 32}
            heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
            base = LlamaForCausalLM(LlamaConfig(**sizes, **heads, num_hidden_layers=2))
            lora = LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
            self.model = get_peft_model(base, lora).bfloat16()

        def forward(self, tokens, positions):
            return self.model(input_ids=tokens, position_ids=positions, use_cache=False).logits

    positions = torch.cat([torch.arange(n) for n in (7, 12, 5)])[None]
    model = Loss().train()
    check_gradients(model, torch.randint(32, (1, 24)), positions, run=partitioned(model, []))
    assert trained("attention") == [BACKWARD] * 2, rocmfx.report()
