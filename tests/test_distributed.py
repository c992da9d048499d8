"""Tensor parallelism, DDP and FSDP, on two CPU ranks. The cases are in tests/ranks.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

if not (dist.is_available() and dist.is_gloo_available()):
    pytest.skip("needs torch.distributed", allow_module_level=True)

from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from tests.ranks import CASES
from tests.support import applied, assert_as_accurate, compiled, normal


def test_two_ranks_under_torchrun(tmp_path):
    """One test for all the cases, since starting the ranks takes longer than most of them."""
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [sys.executable, *launch, "-m", "tests.ranks", tmp_path],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=1200,
    )
    assert done.returncode == 0, done.stderr[-8000:]
    for rank in range(2):
        assert json.loads((tmp_path / f"{rank}.json").read_text()) == list(CASES)


@pytest.mark.gpu
def test_attention_on_sharded_heads_stays_whole_on_a_gpu():
    """DTensor has rules for the GPU's attention kernels alone. No collective is needed here."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    try:
        mesh, shards = init_device_mesh("cuda", (2,)), normal(3, 2, 4, 256, 64, device="cuda")
        attend = compiled(
            lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
            with_inductor=True,
        )
        got = attend(*(DTensor.from_local(x.clone(), mesh, [Shard(1)]) for x in shards))
    finally:
        dist.destroy_process_group()
    eager, truth = (
        F.scaled_dot_product_attention(*x, is_causal=True) for x in (shards, shards.double())
    )
    assert (got.placements, got.shape) == ((Shard(1),), torch.Size([2, 8, 256, 64]))
    assert_as_accurate(got.to_local(), eager, truth)
    assert len(applied("attention")) == 1
