"""What each of two ranks does for tests/test_distributed.py.

`torchrun --standalone --nproc-per-node 2 -m tests.ranks FOLDER [CASE ...]` writes each case's
outcome to FOLDER.
"""

import contextlib
import copy
import datetime
import functools
import gc
import itertools
import json
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel

import rocmfx
from rocmfx._torch import inductor
from rocmfx.backend import Backend
from rocmfx.checks import timing
from rocmfx.runtime import packs
from rocmfx.selection.time_site import Measurer
from tests.support import applied, assert_as_accurate, compiled, normal, refused, trained

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(64, 64) for _ in range(4))

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, 16)).transpose(1, 2) for f in (self.q, self.k, self.v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.out(y.transpose(1, 2).flatten(2))


class Gated(nn.Module):
    def __init__(self, hidden=128):
        super().__init__()
        self.gate, self.up = (nn.Linear(64, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, 64, bias=False)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Block(nn.Module):
    def __init__(self, hidden=128):
        super().__init__()
        self.first, self.second = nn.LayerNorm(64), nn.LayerNorm(64)
        self.attention, self.mlp = Attention(), Gated(hidden)

    def forward(self, x):
        x = x + self.attention(self.first(x))
        return x + self.mlp(self.second(x))


def parallel(whole, mesh, by_sequence=False):
    """A tensor-parallel copy of a Block."""
    after = {"output_layouts": Shard(1), "use_local_output": False} if by_sequence else {}
    plan = {f"attention.{name}": ColwiseParallel() for name in "qkv"}
    plan |= {f"mlp.{x}": ColwiseParallel(use_local_output=not by_sequence) for x in ("gate", "up")}
    plan |= {name: RowwiseParallel(**after) for name in ("attention.out", "mlp.down")}
    if by_sequence:
        gather = PrepareModuleInput(input_layouts=Shard(1), desired_input_layouts=Replicate())
        plan |= {name: SequenceParallel() for name in ("first", "second")}
        plan |= {"attention": gather, "mlp": gather}
    return parallelize_module(copy.deepcopy(whole), mesh, plan)


def agree(got, eager, whole, x):
    """`got` is as near to what the model gives in one piece, in float64, as `eager` is."""
    if isinstance(eager, DTensor):
        assert (got.placements, got.device_mesh) == (eager.placements, eager.device_mesh)
        assert (got.shape, got.stride()) == (eager.shape, eager.stride())
        got, eager = got.full_tensor(), eager.full_tensor()
    assert_as_accurate(got + 0, eager + 0, copy.deepcopy(whole).double()(x.double()))


def assert_all_of_a_block_is_rewritten():
    counts = [len(applied(name)) for name in ("merge_linears", "linear", "attention")]
    assert counts == [5, 2, 1], rocmfx.report()


@contextlib.contextmanager
def pretending_to_measure():
    times = iter(1e6 * 0.8**count for count in itertools.count())

    def time_calls(calls):  # each is faster than the last
        calls[0]()
        return timing.Timing(next(times), 0.0, 0.0)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.dict(os.environ, ROCMFX_CACHE_DIR=folder),
        mock.patch.object(timing, "time_calls", time_calls),
        mock.patch.object(timing, "cold_copies", lambda nbytes, device: 2),
        mock.patch.object(inductor, "compile_aside", lambda module, inputs, settings: module),
        mock.patch.object(Measurer, "can_measure", staticmethod(lambda device: True)),
    ):
        yield


def collectives_so_far():
    return dist.group.WORLD._get_sequence_number_for_group()


def collectives_in(function, *args):
    before = collectives_so_far()
    result = function(*args)
    result = result if isinstance(result, DTensor) else result + 0
    return collectives_so_far() - before, result


@case
def tensor_parallel_shards_are_rewritten_and_their_packs_follow_updates(mesh):
    whole, x = Block().bfloat16(), normal(2, 6, 64)
    model = parallel(whole, mesh)
    run = compiled(model, with_inductor=True, fullgraph=True)
    agree(run(x), model(x), whole, x)
    assert_all_of_a_block_is_rewritten()
    assert packs.total_bytes() == sum(x.nbytes for x in whole.parameters() if x.dim() == 2) // 2

    other = Block().bfloat16()
    model.load_state_dict(parallel(other, mesh).state_dict())
    agree(run(x), model(x), other, x)
    model.mlp.down.weight.to_local().data.mul_(-2)
    other.mlp.down.weight.mul_(-2)
    agree(run(x), model(x), other, x)
    assert_all_of_a_block_is_rewritten()


@case
def dtensors_go_in_through_and_out_with_sizes_that_vary(mesh):
    whole = Block().bfloat16()
    model = parallel(whole, mesh, by_sequence=True)
    run = compiled(model, with_inductor=True, fullgraph=True, dynamic=True)
    for batch, length in ((5, 6), (7, 12)):
        x = normal(batch, length, 64)
        sharded = distribute_tensor(x, mesh, [Shard(1)])
        agree(run(sharded), model(sharded), whole, x)
    assert_all_of_a_block_is_rewritten()


@case
def attention_and_gated_products_of_dtensors_stay_whole(mesh):
    whole, x, graphs = Gated().bfloat16(), normal(1, 2, 6, 64), []
    kept = {"use_local_output": False}
    plan = {"gate": ColwiseParallel(**kept), "up": ColwiseParallel(**kept)}
    model = parallelize_module(copy.deepcopy(whole), mesh, plan | {"down": RowwiseParallel()})
    backend = Backend(lambda graph, inputs, settings: graphs.append(graph.code) or graph.forward)
    options = {"emulate": "gfx942", "select": "force", "strict": True}
    agree(torch.compile(model, backend=backend, options=options)(x), model(x), whole, x)
    assert len(applied("merge_linears")) == 2 and "aten.silu" not in graphs[0]

    class SelfAttention(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x)

    heads, attention = distribute_tensor(x, mesh, [Shard(1)]), SelfAttention()
    with sdpa_kernel(SDPBackend.MATH):  # DTensor has no rule for the CPU's own kernel
        agree(compiled(attention)(heads), attention(heads), attention, x)
    assert len(applied("attention")) == 1, rocmfx.report()


@case
def a_product_that_needs_communication_keeps_it(mesh):
    whole, x = nn.Linear(64, 32).bfloat16(), normal(5, 64)
    layer = copy.deepcopy(whole)
    for name, weight in whole.named_parameters():
        setattr(layer, name, nn.Parameter(distribute_tensor(weight, mesh, [Shard(0)])))
    sharded = distribute_tensor(x, mesh, [Shard(0)])  # three rows here, and two there
    (ours, got), (theirs, eager) = (collectives_in(f, sharded) for f in (compiled(layer), layer))
    agree(got, eager, whole, x)
    assert ours == theirs > 0 and len(applied("linear")) == 1, rocmfx.report()


@case
def a_collective_that_eager_code_started_is_waited_for(mesh):
    whole, x = nn.Sequential(Gated(), Gated()).bfloat16(), normal(3, 64)
    plan = {"*.gate": ColwiseParallel(), "*.up": ColwiseParallel(), "*.down": RowwiseParallel()}
    model = parallelize_module(copy.deepcopy(whole), mesh, plan)
    with torch.inference_mode():
        agree(compiled(model[1], with_inductor=True)(model[0](x)), model(x), whole, x)
    assert len(applied("merge_linears")) == 2


@case
def autocast_acts_once(mesh):
    whole, x = Block(), torch.randn(2, 6, 64)
    model = parallel(whole, mesh)
    with torch.autocast("cpu", torch.bfloat16):
        got, eager = compiled(model)(x), model(x)
    agree(got, eager, whole, x)
    assert_all_of_a_block_is_rewritten()


@case
def measuring_runs_no_collective_and_ranks_may_disagree(mesh):
    whole, x = Gated().bfloat16(), normal(3, 64)
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    plan["gate"] = ColwiseParallel(input_layouts=Shard(-1))
    plan["up"] = ColwiseParallel(input_layouts=Shard(-1))
    model = parallelize_module(copy.deepcopy(whole), mesh, plan)
    mine = x.chunk(2, -1)[dist.get_rank()].clone()
    options = {"select": "measure"} if dist.get_rank() == 0 else {"exclude": ["*"]}
    with pretending_to_measure():
        ours, got = collectives_in(compiled(model, with_inductor=True, **options), mine)
    theirs, eager = collectives_in(model, mine)
    agree(got, eager, whole, x)
    measured = [d for d in rocmfx.report().decisions if d.applied and d.times_us]
    assert ours == theirs == 3 and len(measured) == (3 if dist.get_rank() == 0 else 0)


@case
def settings_that_need_equal_graphs_hand_the_graph_on(mesh):
    whole, x = nn.Linear(64, 64).bfloat16(), normal(3, 64)
    layer = parallelize_module(
        copy.deepcopy(whole), mesh, RowwiseParallel(input_layouts=Replicate())
    )
    agree(compiled(layer, inductor={"_micro_pipeline_tp": True})(x), layer(x), whole, x)
    assert "same graph on every rank" in refused("graph")[0]


@case
def a_transformers_plan(mesh):
    from transformers import AutoModel, LlamaConfig, LlamaModel
    from transformers.distributed import DistributedConfig

    sizes = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 64, "use_cache": False}
    config = LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=4, num_key_value_heads=2)
    whole, tokens = LlamaModel(config).bfloat16().eval(), torch.randint(64, (2, 6))
    folder = Path(sys.argv[1], "llama")
    whole.save_pretrained(folder)
    dist.barrier()
    model = AutoModel.from_pretrained(folder, distributed_config=DistributedConfig(tp_size=2))
    got, eager = (f(tokens).last_hidden_state for f in (compiled(model), model))
    assert_as_accurate(got, eager, whole.double()(tokens).last_hidden_state)
    assert_all_of_a_block_is_rewritten()
    assert model.layers[0].mlp.up_proj.weight.to_local().shape == (64, 64)


@case
def ddp(mesh):
    whole, x = Block().bfloat16(), normal(2, 6, 64)
    agree(compiled(DistributedDataParallel(whole))(x), whole(x), whole, x)
    assert_all_of_a_block_is_rewritten()


@case
def ddp_with_many_buckets(mesh):
    whole, x = Gated(8192).bfloat16(), normal(3, 64)
    model = DistributedDataParallel(whole, bucket_cap_mb=1)
    agree(compiled(model)(x), whole(x), whole, x)
    assert set(applied("linear")) == {"triton.linear_in_place"} and packs.total_bytes() == 0
    assert "DDP has cut up the graph" in str(rocmfx.report().decisions)


def trains_as_one_rank_does(spread, hidden=128, select="force"):
    """Two steps of two accumulated batches. Each rank has half of every batch."""
    whole = nn.Sequential(Block(hidden), Block(hidden))
    models = spread(copy.deepcopy(whole)), whole, copy.deepcopy(whole).double()
    split = torch._dynamo.lookup_backend("aot_eager")
    backend = Backend(lambda graph, inputs, settings: split(graph, inputs))
    options = {"emulate": "gfx942", "select": select, "strict": True, "providers": "triton"}
    runs = torch.compile(models[0], backend=backend, options=options), *models[1:]
    batches = torch.randn(2, 2, 2, 4, 64)
    inputs = batches.chunk(2, 2)[dist.get_rank()], batches, batches.double()
    start, changes = [x.clone() for x in whole.parameters()], []
    for model, run, steps in zip(models, runs, inputs):
        optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
        for step in steps:
            for x in step:
                with torch.enable_grad():
                    with torch.autocast("cpu", torch.bfloat16):
                        y = run(x)
                    y.square().mean().backward()
            optimiser.step()
            optimiser.zero_grad()
        with FullyShardedDataParallel.summon_full_params(model):
            ends = [x.full_tensor() if isinstance(x, DTensor) else x for x in model.parameters()]
            changes.append(torch.cat([(a - b).flatten() for a, b in zip(ends, start, strict=True)]))
    assert_as_accurate(*changes)
    assert set(trained("attention")) == {"triton.attention_backward"} and not refused("graph")
    assert not refused("attention") and packs.total_bytes() == 0


@case
def training_under_ddp_with_many_buckets(mesh):
    graphs = torch._dynamo.utils.counters["aot_autograd"]
    before = graphs["total"]
    spread = functools.partial(DistributedDataParallel, bucket_cap_mb=1)
    with pretending_to_measure():
        trains_as_one_rank_does(spread, hidden=1400, select="measure")
    assert graphs["total"] - before >= 2


@case
def training_under_fully_shard(mesh):
    def spread(model):
        for module in (*model, model):
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        return model

    trains_as_one_rank_does(spread)


@case
def training_under_fsdp_with_flat_parameters(mesh):
    settings = {"use_orig_params": True, "device_id": torch.device("cpu")}

    def spread(model):
        blocks = (FullyShardedDataParallel(block, **settings) for block in model)
        return FullyShardedDataParallel(nn.Sequential(*blocks), **settings)

    trains_as_one_rank_does(spread)


@case
def fully_shard_keeps_no_copy_of_what_it_frees(mesh):
    whole, x = nn.Sequential(Gated(), Gated()).bfloat16(), normal(3, 64)
    model = copy.deepcopy(whole)
    for module in (*model, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    run = compiled(model)
    for _ in range(3):
        agree(run(x), whole(x), whole, x)
        for each in (model, whole):
            each[1].down.weight.mul_(-2)
    assert set(applied("linear")) == {"triton.linear_in_place"} and packs.total_bytes() == 0
    assert "FSDP frees its weight" in str(rocmfx.report().decisions)


@case
def fsdp_with_flat_parameters(mesh):
    whole, x = nn.Sequential(Gated(), Gated()).bfloat16(), normal(3, 64)
    settings = {"use_orig_params": True, "device_id": torch.device("cpu")}
    blocks = (FullyShardedDataParallel(copy.deepcopy(block), **settings) for block in whole)
    model = FullyShardedDataParallel(nn.Sequential(*blocks), **settings)
    run = compiled(model)
    for _ in range(3):
        agree(run(x), whole(x), whole, x)
        for weight in (*model.parameters(), *whole.parameters()):
            weight.mul_(-2)
    assert set(applied("linear")) == {"triton.linear_in_place"} and packs.total_bytes() == 0


def main(folder, *names):
    """Each rank writes the cases that it has passed. The first failure ends both."""
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=300))
    mesh, passed = init_device_mesh("cpu", (2,)), []
    gc.freeze()  # spares each collection what has been imported
    for name in names or CASES:
        torch.manual_seed(0)
        torch.compiler.reset()
        rocmfx.reset()
        gc.collect()
        with torch.no_grad():
            CASES[name](mesh)
        passed.append(name)
        Path(folder, f"{dist.get_rank()}.json").write_text(json.dumps(passed))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
