"""Which of aiter's separately built attention modules a site can reach.

aiter builds a CK module for each dtype, with and without a bias, causal and not. It sends some
head sizes to assembly, but only above 128 queries, and it drops the causal mask of a lone query.
On some targets it splits long rows of keys among workgroups, in yet another module.
"""

import enum
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from rocmfx import _torch
from rocmfx.kernels.aiter_base import Variant
from rocmfx.kernels.base import Tile, dtype_name
from rocmfx.problems.attention import Attention, MaskOp, Term

_SHORT = 128  # queries
_NEVER_SPLIT = 1024  # keys


class Lengths(enum.Enum):
    ONE_QUERY = "one query"
    SHORT = f"up to {_SHORT} queries"
    LONG = f"over {_SHORT} queries"
    SPLIT_KEYS = "split keys"


# Queries and keys. None fills a whole number of tiles. With two heads, aiter splits only the last.
_EXAMPLES = {
    Lengths.ONE_QUERY: (1, 300),
    Lengths.SHORT: (100, 300),
    Lengths.LONG: (200, 300),
    Lengths.SPLIT_KEYS: (1300, 1300),
}


@dataclass(frozen=True)
class AttentionVariant(Variant[Attention]):
    dtype: torch.dtype
    head_sizes: tuple[int, int]
    """Of Q and K, then of V."""
    causal: bool
    has_bias: bool
    lengths: Lengths

    def __str__(self) -> str:
        sizes = " and ".join(map(str, dict.fromkeys(self.head_sizes)))
        masks = ["causal"] * self.causal + ["a bias"] * self.has_bias
        return ", ".join([dtype_name(self.dtype), f"heads of {sizes}", *masks, self.lengths.value])

    def cases(self, device: torch.device) -> Iterator[tuple[Attention, Tile]]:
        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, dtype=self.dtype, device=device)

        (n_queries, n_keys), (size, size_v) = _EXAMPLES[self.lengths], self.head_sizes
        kv_heads = 1 if size == size_v else 2  # GQA, wherever aiter takes it at every length
        bias = Term(MaskOp.ADD, normal(1, 1, n_queries, n_keys), 1.0)
        problem = Attention(
            q=normal(1, n_queries, 2, size).transpose(1, 2),
            k=normal(1, n_keys, kv_heads, size).transpose(1, 2),
            v=normal(1, n_keys, kv_heads, size_v).transpose(1, 2),
            terms=(bias,) if self.has_bias else (),
            causal=self.causal,
        )
        yield problem, ()


def reachable(problem: Attention, can_split_keys: bool) -> list[AttentionVariant]:
    """Symbolic lengths stay free. Symbolic head sizes are fixed, by a guard, at those probed."""
    n_queries, surely = problem.q.shape[2], _torch.surely
    n_keys = n_queries if problem.causal else problem.n_keys  # the later ones are cut off
    is_ruled_out = {
        Lengths.ONE_QUERY: surely(n_queries != 1),
        Lengths.SHORT: surely(n_queries == 1) or surely(n_queries > _SHORT),
        Lengths.LONG: surely(n_queries <= _SHORT),
        Lengths.SPLIT_KEYS: not can_split_keys or surely(n_keys <= _NEVER_SPLIT),
    }
    return [
        AttentionVariant(
            dtype=problem.q.dtype,
            head_sizes=(_torch.guarded(problem.q.shape[3]), _torch.guarded(problem.v.shape[3])),
            causal=problem.causal,
            has_bias=bool(problem.terms),
            lengths=lengths,
        )
        for lengths in Lengths
        if not is_ruled_out[lengths]
    ]
