"""How a sweep divides its work, and what it is specialised for."""

import functools
import math
from typing import Any, NamedTuple

from rocmfx import targets
from rocmfx.kernels.attention import plan
from rocmfx.kernels.attention.backward.sweeps import Sweep
from rocmfx.kernels.attention.backward.tiles import Sweeping
from rocmfx.kernels.attention.specialisation import Specialisation, constants, padded
from rocmfx.kernels.attention.views import Geometry, alignment, by_row, is_wide
from rocmfx.problems.attention import MaskOp
from rocmfx.targets import Target

Q, K, V = range(3)
_LEAST_STEPS = 8  # that repay writing a share and adding it up


class Request(NamedTuple):
    """All that a plan depends on. The fields without a comment are those of the problem."""

    operands: tuple[Geometry, ...]  # Q, K, V, `upstream`, then any gradients
    terms: tuple[Geometry, ...]
    edits: tuple[int, ...]
    numbers: tuple[float, ...]
    capped: bool  # the scores have a soft cap
    causal: bool
    wanted: tuple[int, ...]  # `Q`, or any of `K` and `V`
    target: str  # a `Target.key`
    tile: tuple[int, ...]


class Plan(NamedTuple):
    jobs: int
    steps: int  # tiles of the other side, in one head
    sizes: tuple[int, ...]  # as in `flash.Arguments`
    S: Any  # the constants of a `Specialisation`
    W: Any  # and of a `Sweep`
    target: Target
    tile: Sweeping

    @property
    def shares(self) -> int:
        """Among how many workgroups to split each job's steps, so as to fill the GPU."""
        return shares_for(self.jobs, self.steps * self.W.group.value, self.target.compute_units)


def shares_for(jobs: int, steps: int, workgroups: int) -> int:
    return max(1, min(workgroups // jobs, steps // _LEAST_STEPS))


@functools.lru_cache(maxsize=256)
def make_plan(request: Request) -> Plan:
    target, tile = targets.of_key(request.target), Sweeping(*request.tile)
    (batch, heads, n_queries, size), _, (_, kv_heads, n_keys, size_v), *_ = (
        shape for shape, _, _ in request.operands
    )
    by_key, group = Q not in request.wanted, heads // kv_heads
    own, other = tile.own, tile.other
    rows, keys = (other, own) if by_key else (own, other)
    specialisation = Specialisation(
        rows=rows,
        keys=keys,
        edits=request.edits,
        numbers=request.numbers,
        by_row=by_row(request.terms),
        causal=request.causal,
        ragged=n_keys % keys != 0,
        wide=any(map(is_wide, (*request.operands, *request.terms))),
        size=size,
        size_v=size_v,
        width=padded(size),
        width_v=padded(size_v),
        align=alignment(request.operands),
        capped=request.capped,
        native_tanh=target.native_tanh,
        native_bf16=target.native_bf16,
        chiplets=target.chiplets,
    )
    n_own, n_other = (n_keys, n_queries) if by_key else (n_queries, n_keys)
    terms = zip(request.edits, request.numbers)
    sweep = Sweep(
        by_key=by_key,
        own=own,
        other=other,
        depth=tile.depth,
        group=group if by_key else 1,
        ragged=n_other % other != 0,
        of_scores=request.wanted != (V,),
        of_values=V in request.wanted,
        absorbs=any(edit == MaskOp.ADD or number != -math.inf for edit, number in terms),
        # Keys past the end need no hiding in a sweep by key, which stores nothing of them.
        edits=bool(request.terms or request.causal or (specialisation.ragged and not by_key)),
    )
    met = 2 * n_other * (size + size_v)  # bytes, in one head of the other side
    together = plan.heads_together(met * group if by_key else met / group, target)
    return Plan(
        jobs=batch * (kv_heads if by_key else heads) * -(-n_own // own),
        steps=-(-n_other // other),
        sizes=(batch, heads, group, n_queries, n_keys, together),
        S=constants(specialisation),
        W=constants(sweep),
        target=target,
        tile=tile,
    )
