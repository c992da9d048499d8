"""A decoding step's attention in one Triton launch, for every GPU.

It computes `problems.decoding.Decoding` in fp16 or bf16, for head sizes up to 256 and any strides.
The norms, the rotation, the scores and the sums are fp32. The queries and the new key are rounded
once, and attention sees that key as the cache will hold it. Tiles before the first visible key and
after the last are not read, unless a window slides or the masks differ between heads.
"""

from collections.abc import Sequence

import torch

from rocmfx import _torch
from rocmfx.kernels import base
from rocmfx.kernels.attention import rules
from rocmfx.kernels.base import Kernel, Tensors
from rocmfx.kernels.decoding import launching, tiles
from rocmfx.kernels.decoding.heads import Steps
from rocmfx.kernels.decoding.sharing import JOBS
from rocmfx.kernels.decoding.tiles import Shape, Tile
from rocmfx.problems.decoding import Decoding, HeadSteps
from rocmfx.targets import Target


class TritonDecoding(Kernel[Decoding]):
    name = "triton.decoding"
    uses_matrix_unit = True

    def refusal(self, problem: Decoding, target: Target) -> str | None:
        attention = problem.attention
        if reason := base.why_not_gpu(target) or rules.why_illegal(attention):
            return reason
        if attention.q.shape[2] != 1 or attention.causal or attention.table is not None:
            return "it takes one query a sequence, with no causal flag and no pages"
        if attention.n_keys == 0:
            return "the cache has no rows"
        most = min(tiles.largest_group(x.shape[3]) for x in (attention.k, attention.v))
        if attention.group > most:
            return f"{_torch.hint(attention.group)} heads share their keys, which is over {most}"
        if target.family == "rdna3" and max(attention.k.shape[3], attention.v.shape[3]) > 128:
            return f"{target.name} has too few registers for it, with heads wider than 128"
        if any(x.norm and x.norm.eps < 0 for x in _steps_of(problem)):
            return "a norm's eps is negative"
        return base.why_no_matrix_product(target)

    def why_not_by_default(self, problem: Decoding, target: Target) -> str | None:
        return None if problem.token else rules.why_no_gain(problem.attention, target)

    def why_by_default(self, problem: Decoding, target: Target) -> str:
        if problem.token:
            return "one launch writes the cache and attends, where Inductor makes two or more"
        return rules.why_large_enough(problem.attention, target.flash_sdpa)

    def tiles(self, problem: Decoding, target: Target) -> Sequence[Tile]:
        p, token = problem.attention, problem.token
        shape = Shape(
            jobs=p.k.shape[0] * p.k.shape[1],
            group=p.group,
            n_keys=p.n_keys,
            size=p.k.shape[3],
            size_v=p.v.shape[3],
            slides=token is not None and token.position is None,
            has_terms=bool(p.terms),
        )
        return tiles.candidates(shape, target)

    def apply(self, problem: Decoding, packs: Tensors, target: Target, tile: base.Tile) -> Tensors:
        p, token, rotation = problem.attention, problem.token, problem.rotation
        q_steps, k_steps = _steps_of(problem)
        norms = q_steps.norm, k_steps.norm
        counters = None
        if not tile or Tile(*tile).splits > 1:  # they read no operand, so all layers share them
            counters = torch.zeros(JOBS, dtype=torch.int32, device=p.q.device)
        result = (launching.decode_and_write if token else launching.decode)(
            p.q,
            p.k,
            p.v,
            token=[x for x in (token.k, token.v, token.position) if x is not None] if token else [],
            affines=[
                x for norm in norms for x in ((norm.weight, norm.bias) if norm else (None, None))
            ],
            q_steps=_numbers(q_steps),
            k_steps=_numbers(k_steps),
            tables=[rotation.cos, rotation.sin] if rotation else [],
            pairing=[rotation.width, int(rotation.interleaved), int(rotation.by_pair)]
            if rotation
            else [],
            terms=[term.tensor for term in p.terms],
            edits=[int(term.edit) for term in p.terms],
            numbers=[term.number for term in p.terms],
            factor=p.factor,
            sinks=p.sinks,
            scale=p.scale,
            softcap=p.softcap,
            zero_empty_rows=p.zero_empty_rows,
            counters=counters,
            target=target.key,
            tile=list(tile),
        )
        return result, *problem.written()


def _steps_of(problem: Decoding) -> tuple[HeadSteps, HeadSteps]:
    return problem.steps, problem.token.steps if problem.token else HeadSteps()


def _numbers(steps: HeadSteps) -> list[float]:
    if (norm := steps.norm) is None:
        return Steps(rotated=steps.rotated).numbers()
    return Steps(
        norm.eps, norm.centred, norm.weight_offset, steps.norm_is_last, steps.rotated
    ).numbers()
