"""What fixed rules choose at real sizes, and what a GPU then runs."""

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

import rocmfx
from rocmfx import accuracy
from rocmfx.kernels.attention.examples import visible
from rocmfx.kernels.base import why_no_gluon
from tests.support import applied, compiled, normal, refused, skip_if_triton_is_too_old

sdpa = F.scaled_dot_product_attention


def dense(q, k, v, mask):
    return sdpa(q, k, v, enable_gqa=True)


def masked(q, k, v, mask):
    return sdpa(q, k, v, mask, enable_gqa=True)


def repeated(q, k, v, mask):
    return sdpa(q, k.repeat_interleave(4, 1), v.repeat_interleave(4, 1))


def operands(n_queries, n_keys, device):
    q, k, v = (
        normal(2, n, heads, 128, device=device).transpose(1, 2)
        for n, heads in ((n_queries, 32), (n_keys, 8), (n_keys, 8))
    )
    return q, k, v, visible(q.device, n_keys, [n_keys, n_keys // 3])[:, :, -n_queries:]


@pytest.mark.parametrize(
    ("function", "lengths", "target", "outcome"),
    [
        (masked, (2048, 2048), "sm_90", "gluon.attention_hopper"),
        (masked, (2048, 2048), "sm_80", "triton.attention"),
        (masked, (2048, 2048), "gfx950", "gluon.attention"),
        (masked, (2048, 2048), "gfx90a", "triton.attention"),
        (dense, (2048, 2048), "gfx942", "aiter.flash_attn_func"),
        (repeated, (1, 8192), "gfx942", "gluon.attention"),
        (dense, (2048, 2048), "sm_90", "PyTorch's own flash kernel"),
        (dense, (1, 8192), "sm_90", "PyTorch's own flash kernel"),
        (masked, (32, 32), "sm_90", "too small"),
        (dense, (2048, 2048), "rx7900xtx", "gluon.attention"),
        (dense, (400, 400), "strix-halo", "gluon.attention"),
        (dense, (1, 8192), "gfx1200", "gluon.attention"),
        (dense, (32, 32), "r9700", "too small"),
    ],
)
def test_fixed_rules(function, lengths, target, outcome):
    report = rocmfx.explain(function, *operands(*lengths, "meta"), target=target)
    skip_if_triton_is_too_old(outcome.startswith("gluon") and why_no_gluon())
    (said,) = applied("attention", report) + refused("attention", report)
    assert said == outcome if "." in outcome else outcome in said


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
def test_a_compiled_graph_follows_new_masks_and_lengths(mode):
    options = {"select": "force", "strict": True, "mode": mode, "providers": ["gluon", "triton"]}
    run = torch.compile(masked, backend="rocmfx", options=options)
    for length in (640, 640, 640, 701, 333):
        q, k, v, _ = operands(length, length, "cuda")
        mask = visible(q.device, length, torch.randint(1, length, (2,)).tolist())
        truth = masked(q.float(), k.float(), v.float(), mask)
        assert accuracy.error(run(q, k, v, mask), truth) < 0.004
    assert len(applied("attention")) == 2  # static, then symbolic


@pytest.mark.parametrize("is_written", [False, True])
def test_layers_share_one_copy_of_their_mask_unless_it_changes(is_written):
    def layers(q, k, length):
        mask = (torch.arange(64) < length)[None, None, None]
        for _ in range(2):
            q = F.scaled_dot_product_attention(q, k, k, mask)
            if is_written:
                mask[..., :8] = False
        return q

    args = normal(1, 2, 1, 32), normal(1, 2, 64, 32), torch.tensor(20)
    got, (code,) = run_and_get_code(compiled(layers, with_inductor=True), *args)
    assert accuracy.error(got, layers(*args)) < 0.02 and len(applied("attention")) == 2
    assert is_written or code.count("torch.bool)") == 1
