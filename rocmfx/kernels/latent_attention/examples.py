"""Random problems of latent attention."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from rocmfx.kernels.attention.examples import additive, hiding, visible
from rocmfx.problems.latent_attention import LatentAttention


class Sizes(NamedTuple):
    """The defaults are DeepSeek-V3's."""

    latent: int = 512
    rotary: int = 64
    key: int = 128
    value: int = 128


def random_problem(
    device: torch.device,
    batch: int,
    heads: int,
    lengths: tuple[int, int],
    sizes: Sizes,
    dtype: torch.dtype = torch.bfloat16,
    **fields: Any,
) -> LatentAttention:
    """Lengths are those of the queries, then of the cache. Both weights are views of one."""

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    q = normal(batch, heads, lengths[0], sizes.key + sizes.rotary)
    weight = normal(heads, sizes.key + sizes.value, sizes.latent) * sizes.latent**-0.5
    return LatentAttention(
        q[..., : sizes.key],
        normal(batch, lengths[1], sizes.latent),
        key_weight=weight[:, : sizes.key],
        value_weight=weight[:, sizes.key :],
        scale=q.shape[3] ** -0.5,
        q_rotary=q[..., sizes.key :] if sizes.rotary else None,
        k_rotary=normal(batch, lengths[1], sizes.rotary) if sizes.rotary else None,
        **fields,
    )


def examples(device: torch.device) -> Iterator[LatentAttention]:
    mask = visible(device, 200, [200, 70])
    last, low = hiding(mask[:, :, -1:]), additive(mask[:, :, -3:], torch.float16)
    yield random_problem(device, 2, 32, (1, 200), Sizes(key=32, value=32), terms=(last,))
    yield random_problem(
        device, 2, 4, (3, 200), Sizes(256, 32, 32, 16), torch.float16, terms=(low,)
    )
    yield random_problem(device, 2, 8, (1, 128), Sizes(96, 0, 16, 32))
