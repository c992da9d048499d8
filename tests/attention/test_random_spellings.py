"""Seeded random ways to write attention, through the pass and each target's kernel."""

import random

import pytest
import torch

from rocmfx import targets
from rocmfx.kernels.base import why_no_matrix_product
from tests.support import GLUON_TARGETS, OUR_PROVIDERS, applied, check, normal, refused


def random_program(rng):
    """A function and its arguments. Sizes are often equal, so a swapped axis raises nothing."""
    batch, kv_heads, group = (rng.choice([1, 2, 2, 3]) for _ in range(3))
    heads, size = kv_heads * group, rng.choice([8, 24])
    n_queries, n_keys = rng.choice([1, heads, 8, 24]), rng.choice([heads + 1, 8, 24, 140])
    leads = [(batch, heads), (batch * heads,), (batch, kv_heads, group), (1, batch, heads)]
    first, middle, last = (rng.choice(leads) for _ in range(3))

    def operand(count, length):
        shape, order = (batch, count, length, size), [*rng.sample(range(3), 3), 3]
        return normal(*(shape[i] for i in order)).permute([order.index(i) for i in range(4)])

    def some_of(shape):
        return [rng.choice([1, n]) for n in shape][rng.randrange(len(shape) - 1) :]

    repeat = rng.choice(
        [
            lambda x: x.repeat_interleave(group, 1),
            lambda x: x[:, :, None].expand(-1, -1, group, -1, -1),
            lambda x: x.unsqueeze(2).repeat(1, 1, group, 1, 1).flatten(1, 2),
            lambda x: x.repeat(1, group, 1, 1),
            lambda x: x[:1].expand(batch, -1, -1, -1).repeat_interleave(group, 1),
            lambda x: x[:, :1].expand(-1, heads, -1, -1),
        ]
    )
    multiply = rng.choice(
        [
            lambda q, k: (q * 0.25) @ k.transpose(-1, -2),
            lambda q, k: torch.matmul(q, k.mT.contiguous() / 4),
            lambda q, k: torch.einsum("...qd,...kd->...qk", q, k) * 0.25,
        ]
    )
    steps = [lambda x, bias, mask: x * 1.5, lambda x, bias, mask: x + bias]
    steps += [lambda x, bias, mask: torch.sub(x, bias, alpha=2), lambda x, bias, mask: -x]
    steps += [lambda x, bias, mask: x.masked_fill(mask, -9), lambda x, bias, mask: x.clone()]
    steps = rng.sample(steps, rng.randrange(4))
    if rng.random() < 0.3:
        steps.insert(0, lambda x, bias, mask: 4 * (x / 4).tanh())
    if rng.random() < 0.3:
        steps.append(lambda x, bias, mask: torch.where(mask, torch.finfo(torch.bfloat16).min, x))
    weigh = rng.choice([torch.matmul, lambda p, v: torch.einsum("...ke,...qk->...qe", v, p)])
    ending = rng.choice(
        [
            lambda x: x,
            lambda x: x.transpose(-3, -2).contiguous(),
            lambda x: x.reshape(batch, heads, n_queries, size).transpose(1, 2).flatten(2),
            lambda x: x.mT.flatten(-2),
        ]
    )

    def program(q, k, v, bias, mask):
        scores = multiply(q.reshape(*first, n_queries, size), repeat(k).reshape(*first, -1, size))
        scores = scores.reshape(*middle, n_queries, n_keys)
        for step in steps:
            scores = step(scores, bias, mask)
        weights = scores.softmax(-1).reshape(*last, n_queries, n_keys)
        return ending(weigh(weights, repeat(v).reshape(*last, n_keys, size)))

    shape = *middle, n_queries, n_keys
    tensors = operand(heads, n_queries), operand(kv_heads, n_keys), operand(kv_heads, n_keys)
    return program, (*tensors, normal(*some_of(shape)), torch.rand(some_of(shape)) < 0.4)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("target", [*GLUON_TARGETS, "gfx90a", "gfx1100"])
def test_random_spelling(target, seed):
    if reason := why_no_matrix_product(targets.named(target)):
        pytest.skip(reason)
    program, args = random_program(random.Random(f"{target} {seed}"))
    check(program, *args, emulate=target, providers=OUR_PROVIDERS)
    assert len(applied("attention")) == 1, refused("attention")
