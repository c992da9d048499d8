"""A decoding step's attention in plain PyTorch, and how its caches are compared."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from rocmfx import accuracy
from rocmfx.kernels.attention.reference import reference as attend
from rocmfx.kernels.base import Tensors
from rocmfx.problems.decoding import Decoding, HeadSteps, Rotation
from rocmfx.problems.parts import Norm


def reference(problem: Decoding) -> Tensors:
    attention, token = problem.attention, problem.token
    attention = replace(attention, q=_prepared(attention.q, problem.steps, problem.rotation))
    if token is None:
        return attend(attention)
    key, n_keys = _prepared(token.k, token.steps, problem.rotation), attention.n_keys
    k, v, row = attention.k, attention.v, torch.arange(n_keys, device=key.device)[:, None]
    if token.position is None:
        k, v, is_new = k.roll(-1, 2), v.roll(-1, 2), row == n_keys - 1
    else:
        position = token.position.reshape(())
        is_new = (row == position) | (row - n_keys == position)
    k, v = torch.where(is_new, key, k), torch.where(is_new, token.v, v)
    (result,) = attend(replace(attention, k=k, v=v))
    return torch.where(is_new.any(), result, math.nan), k, v


def _prepared(heads: Tensor, steps: HeadSteps, rotation: Rotation | None) -> Tensor:
    x = accuracy.widened(heads)
    if steps.norm and not steps.norm_is_last:
        x = _normed(x, steps.norm)
    if rotation and steps.rotated:
        x = _rotated(x, rotation)
    if steps.norm and steps.norm_is_last:
        x = _normed(x, steps.norm)
    return x.to(heads.dtype)


def _normed(x: Tensor, norm: Norm) -> Tensor:
    if norm.centred:
        x = x - x.mean(-1, keepdim=True)
    x = x * (x.square().mean(-1, keepdim=True) + norm.eps).rsqrt()
    if norm.weight is not None:
        x = x * (norm.weight.to(x.dtype) + norm.weight_offset)
    return x if norm.bias is None else x + norm.bias


def _rotated(x: Tensor, rotation: Rotation) -> Tensor:
    half = rotation.width // 2
    firsts, seconds = slice(half), slice(half, rotation.width)
    if rotation.interleaved:
        firsts, seconds = (slice(start, rotation.width, 2) for start in (0, 1))

    def entries(table: Tensor, columns: slice) -> Tensor:
        return table[:, None, None, slice(None) if rotation.by_pair else columns]

    a, b, result = x[..., firsts], x[..., seconds], x.clone()
    result[..., firsts] = a * entries(rotation.cos, firsts) - b * entries(rotation.sin, firsts)
    result[..., seconds] = b * entries(rotation.cos, seconds) + a * entries(rotation.sin, seconds)
    return result


def by_worst_row(plain: Tensor, precise: Tensor | None) -> accuracy.Expected:
    """For a cache, in whose overall error one wrong row among thousands would be lost."""
    rounding = torch.finfo(plain.dtype).eps
    if precise is not None and (own := _worst_row(plain, precise)) < 0.25:
        return accuracy.Expected(precise, max(2 * own, rounding, 1e-5), _worst_row)
    return accuracy.Expected(plain, max(4 * rounding, 1e-3), _worst_row)


def _worst_row(got: Tensor, truth: Tensor) -> float:
    got, truth = accuracy.widened(got), accuracy.widened(truth)
    is_same = (got == truth) | (got.isnan() & truth.isnan())
    gaps = torch.where(is_same, 0, got - truth).norm(dim=-1)
    errors = torch.where(gaps == 0, 0, gaps / truth.norm(dim=-1))
    return errors.nan_to_num(math.inf, math.inf).max().item() if errors.numel() else 0.0
