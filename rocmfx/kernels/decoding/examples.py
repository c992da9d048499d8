"""Random decoding steps."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rocmfx.kernels.attention.examples import additive, hiding, with_sinks
from rocmfx.problems.attention import Attention
from rocmfx.problems.decoding import Decoding, Rotation, Token
from rocmfx.problems.parts import Norm


def random_problem(
    device: torch.device,
    batch: int,
    heads: tuple[int, int],
    n_keys: int,
    size: int,
    position: int | None,
    dtype: torch.dtype = torch.bfloat16,
    **fields: Any,
) -> Decoding:
    """With no norm or rotation. Heads are those of Q, then of K and V, all from one projection."""
    counts = heads[0], heads[1], heads[1]
    projected = torch.randn(batch, sum(counts), 1, size, dtype=dtype, device=device)
    q, new_k, new_v = projected.split(counts, 1)
    k, v = (torch.randn(batch, heads[1], n_keys, size, dtype=dtype, device=device) for _ in "kv")
    row = None if position is None else torch.full((1,), position, device=device)
    return Decoding(Attention(q, k, v, **fields), token=Token(new_k, new_v, row))


def visible(device: torch.device, n_keys: int, starts: list[int], last: int) -> Tensor:
    """A mask [B, 1, 1, n_keys] for sequences that are padded on the left."""
    key = torch.arange(n_keys, device=device)
    return (key >= torch.tensor(starts, device=device)[:, None, None, None]) & (key <= last)


def with_steps(problem: Decoding, q: dict[str, Any], k: dict[str, Any]) -> Decoding:
    token = problem.token and replace(problem.token, steps=replace(problem.token.steps, **k))
    return replace(problem, steps=replace(problem.steps, **q), token=token)


def rotated(
    problem: Decoding, width: int | None = None, interleaved: bool = False, by_pair: bool = False
) -> Decoding:
    q = problem.attention.q
    width = width or q.shape[3]
    angles = q.new_empty((len(q), width // 2 if by_pair else width)).uniform_(-3, 3)
    rotation = Rotation(angles.cos(), angles.sin(), width, interleaved, by_pair)
    return with_steps(replace(problem, rotation=rotation), {"rotated": True}, {"rotated": True})


def normed(
    problem: Decoding, centred: bool = False, offset: float = 0.0, is_last: bool = False
) -> Decoding:
    q = problem.attention.q

    def steps() -> dict[str, Any]:
        weight, bias = (q.new_empty(q.shape[3]).normal_(mean, 0.3) for mean in (1 - offset, 0))
        norm = Norm(1e-6, weight, bias if centred else None, centred, offset)
        return {"norm": norm, "norm_is_last": is_last}

    return with_steps(problem, steps(), steps())


def examples(device: torch.device) -> Iterator[Decoding]:
    mask = visible(device, 512, [0, 140], 400)
    hidden, low = (hiding(mask),), (additive(mask),)
    yield normed(rotated(random_problem(device, 2, (4, 2), 512, 128, 400, terms=hidden)))
    window = random_problem(device, 1, (4, 1), 256, 256, None, softcap=50.0)
    yield normed(rotated(window), offset=1.0)
    sunk = rotated(random_problem(device, 2, (8, 1), 512, 64, 400, terms=low), by_pair=True)
    yield replace(sunk, attention=with_sinks(sunk.attention))
    partial = rotated(random_problem(device, 1, (2, 2), 300, 80, 299, torch.float16), 32, True)
    yield replace(normed(partial, centred=True, is_last=True), token=None)
