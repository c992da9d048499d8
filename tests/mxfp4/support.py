"""What the MXFP4 tests share: aiter's vectors, and an independent quantiser in float64."""

from pathlib import Path

import numpy as np
import torch
from torch import nn

from rocmfx import accuracy

VECTORS = np.load(Path(__file__).parents[1] / "data" / "aiter.npz")
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
BF16 = torch.bfloat16
MODES = ("even", "floor", "rceil")


def vector(case):
    """One of aiter's cases, with its floats in their real dtype."""
    arrays = {key.rpartition("/")[2]: VECTORS[key] for key in VECTORS if key.startswith(case + "/")}
    dtype = getattr(torch, str(arrays.pop("dtype", "uint8")))
    tensors = {name: torch.tensor(array) for name, array in arrays.items()}
    return {k: x.to(dtype) if x.is_floating_point() and x.dim() else x for k, x in tensors.items()}


def by_definition(x, mode):
    """Codes and scales of finite `x`, by logarithms and a search for the nearest value."""
    blocks = x.double().unflatten(-1, (-1, 32))
    mantissa, exponent = torch.frexp(blocks.abs().amax(-1, keepdim=True))
    steps_up = {"floor": mantissa > 1, "even": mantissa >= 1.75 / 2, "rceil": mantissa > 1.5 / 2}
    scales = torch.where(mantissa == 0, 0, exponent - 3 + steps_up[mode] + 127).clamp(min=0)
    sizes = blocks.abs() * 2.0 ** (127 - scales.double())
    evens_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    codes = evens_first[(sizes[..., None] - E2M1[evens_first]).abs().argmin(-1)]
    codes = (codes + 8 * blocks.signbit()).flatten(-2)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), scales.squeeze(-1).byte()


def values_of(codes, scales):
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2).long()
    values = torch.cat([E2M1, -E2M1]).to(codes.device)[nibbles]
    return values * 2.0 ** (scales.double().repeat_interleave(32, -1) - 127)


def same_bytes(got, wanted):
    pairs = zip(got, wanted, strict=True)
    return all(
        (a.shape, a.dtype) == (b.shape, b.dtype)
        and torch.equal(*(x.cpu().view(torch.uint8) for x in (a, b)))
        for a, b in pairs
    )


def differing(got, wanted):
    return (got != wanted).float().mean().item()


def every_value(dtype):
    """Each finite 16-bit value, as the maximum of a block and in blocks under several maxima."""
    values = torch.arange(-(2**15), 2**15, dtype=torch.int32).short().view(dtype)
    values = values[values.isfinite()]
    as_maxima = (values[::2].float()[:, None] * torch.linspace(1, -1, 32)).to(dtype)
    as_maxima[:, 1] = values[1::2]
    below = []
    for factor in (1, 2, 4, 8, 16):
        blocks = torch.nn.functional.pad(values.view(-1, 16), (0, 16))
        blocks[:, -1] = (blocks.float().abs().amax(-1) * factor).clamp(max=torch.finfo(dtype).max)
        below.append(blocks)
    blocks = torch.cat([as_maxima, *below])
    return torch.nn.functional.pad(blocks, (0, 0, 0, -len(blocks) % 32)).view(-1, 1024)


def random(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def rounded(x, mode="even"):
    return values_of(*by_definition(x, mode))


def assert_rounded_once(got, truth, roundings=1):
    assert accuracy.error(got, truth) <= roundings * torch.finfo(got.dtype).eps / 2


class Block(nn.Module):
    """A norm and three projections of it."""

    def __init__(self, k=128):
        super().__init__()
        self.norm = nn.RMSNorm(k)
        self.q, self.k, self.v = (nn.Linear(k, n, bias=n != 32) for n in (160, 32, 64))

    def forward(self, x):
        normed = self.norm(x)
        return self.q(normed), self.k(normed), self.v(normed)
