"""Seeded random programs of the four patterns, with views, writes, casts and shared values.

For a long campaign: `python -m tests.test_random_programs FIRST_SEED LAST_SEED`.
"""

import copy
import random
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import rocmfx
from rocmfx import accuracy
from tests.support import GLUON_TARGETS, compiled, normal

WIDTH = 32


def split(x):
    return x.unflatten(-1, (2, 16)).transpose(1, 2)


def joined(x):
    return x.transpose(1, 2).flatten(2)


def hand_written(m, keep, q, k, v, flip):
    scores = keep(split(q) @ split(k).mT) * 0.25
    scores = (
        scores.masked_fill_(~m.mask, -1e4) if flip else scores + torch.where(m.mask, 0, -1e4).to(q)
    )
    return joined(keep(scores.softmax(-1)) @ split(v))


def gated(m, keep, x, y, z, flip):
    gate = keep(m.layers[0](x))
    if flip:
        x[:, 0].mul_(0.5)
    return F.silu(gate, inplace=flip) * keep(m.layers[1](x))


def convolved(m, keep, x, y, z, flip):
    image = x.unflatten(1, (2, 3)).permute(0, 3, 1, 2)
    result = keep(m.norm(keep(m.conv(image.contiguous() if flip else image))))
    return F.relu(result, inplace=flip).flatten(2).mT


def quantised(m, keep, x, y, z, flip):
    total = keep(x + y)
    if flip:
        x.mul_(0.5)
    m.rounded.append(
        rocmfx.dequantize_mxfp4(*rocmfx.quantize_mxfp4(F.rms_norm(total, (WIDTH,))), x.dtype)
    )
    return total / 2


# Each takes the program, `keep` to expose an intermediate, three [2, 6, 32] values and a coin.
STEPS = [
    *(lambda m, keep, x, y, z, flip, i=i: m.layers[i](x) for i in range(4)),
    lambda m, keep, x, y, z, flip: F.relu(keep(m.layers[2](x)), inplace=flip),
    lambda m, keep, x, y, z, flip: m.layers[3](x.transpose(0, 1)).transpose(0, 1),
    lambda m, keep, x, y, z, flip: joined(
        F.scaled_dot_product_attention(*map(split, (x, y, z)), m.mask if flip else None)
    ),
    *(hand_written, gated, convolved, quantised),
    lambda m, keep, x, y, z, flip: x.mul_(0.75),
    lambda m, keep, x, y, z, flip: (x[:, 1:3].copy_(y[:, 3:5].clone()), x)[1],
    lambda m, keep, x, y, z, flip: x.view_as(x) if flip else x.float().to(x.dtype),
    lambda m, keep, x, y, z, flip: (m.mask[..., 1:3].logical_not_(), x.mT.contiguous().mT)[1],
    lambda m, keep, x, y, z, flip: (m.layers[0].weight.neg_() if flip else None, x)[1],
]


class Program(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=i % 2 == 0) for i in range(4))
        self.conv, self.norm = (
            nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=8),
            nn.BatchNorm2d(WIDTH),
        )
        choose = random.Random(seed)
        self.plan = [
            (
                choose.randrange(len(STEPS)),
                [choose.randrange(max(0, count - 3), count) for _ in "xyz"],
                choose.random() < 0.5,
                choose.choice([None, None, None, 0, 1]),
            )
            for count in range(2, 2 + choose.randint(4, 10))
        ]

    def forward(self, x, y):
        values, exposed = [x, y], []
        self.mask, self.rounded = torch.ones(6, 6, dtype=torch.bool).tril(), []
        for step, operands, flip, which in self.plan:
            seen = []

            def keep(value, seen=seen):
                seen.append(value)
                return value

            values.append(STEPS[step](self, keep, *(values[i] for i in operands), flip))
            exposed += seen[which : which + 1] if which is not None else []
        return values + exposed, self.rounded


def try_program(seed, with_inductor=False):
    """The number of rewrites, once the results have been compared with eager's."""
    torch.manual_seed(seed)
    torch.compiler.reset()
    rocmfx.reset()
    program = Program(seed).half().eval()
    twin, target = copy.deepcopy(program), GLUON_TARGETS[seed % 3]
    run = compiled(
        program, emulate=target, dynamic=seed % 5 == 4, with_inductor=with_inductor, fullgraph=True
    )
    for _ in range(2):  # a program may change its own weights
        inputs = [normal(2, 6, WIDTH, dtype=torch.float16) for _ in "xy"]
        (expected, expected_rounded), (got, rounded) = twin(*copy.deepcopy(inputs)), run(*inputs)
        for ours, eager in zip(got, expected, strict=True):
            assert ours.stride() == eager.stride() and accuracy.error(ours, eager) < 0.005
        assert all(
            accuracy.error(*pair) < 0.1 for pair in zip(rounded, expected_rounded, strict=True)
        )
    return sum(decision.applied for decision in rocmfx.report().decisions)


@pytest.mark.parametrize("first", range(0, 30, 10))
def test_random_programs_match_eager(first):
    assert (
        sum(try_program(seed, with_inductor=seed == first) for seed in range(first, first + 10))
        >= 20
    )


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    rewrites, failures = 0, 0
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        try:
            rewrites += try_program(seed, with_inductor=seed % 20 == 0)
        except Exception as error:
            failures += 1
            print(f"seed {seed}: {type(error).__name__}: {str(error)[:200]}", flush=True)
    print(f"{rewrites} rewrites, {failures} programs failed")
    sys.exit(failures > 0)
