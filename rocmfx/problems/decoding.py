"""A decoding step's attention, with the small steps between it and the projections."""

from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from rocmfx.problems import Fills, Problem, values
from rocmfx.problems.attention import Attention
from rocmfx.problems.corners import cut
from rocmfx.problems.parts import Norm


@dataclass(frozen=True, eq=False)
class Rotation(Problem):
    """RoPE: each pair `(a, b)` becomes `(a * cos - b * sin, b * cos + a * sin)`."""

    cos: Tensor
    """With `sin`, [B or 1, n] in any float dtype."""
    sin: Tensor
    width: int
    """The pairs make up this many of a head's first columns. The rest stay as they are."""
    interleaved: bool = False
    """A pair is two neighbours, and not two columns that are `width // 2` apart."""
    by_pair: bool = False
    """The tables have an entry for each pair, and not for each column."""


@dataclass(frozen=True, eq=False)
class HeadSteps(Problem):
    """What is done to each head of Q or K. It is computed in fp32, and rounded once."""

    norm: Norm | None = None
    rotated: bool = False
    norm_is_last: bool = False
    """The norm follows the rotation."""


@dataclass(frozen=True, eq=False)
class Token(Problem):
    """The key and the value that enter the caches before attention reads them."""

    k: Tensor
    """[B, Hk, 1, D], before `steps`."""
    v: Tensor
    """[B, Hk, 1, Dv]."""
    position: Tensor | None
    """One integer: the row that they replace. A negative one counts from the end.

    If there is no such row, the caches stay as they are and the result is NaN. None is a full
    sliding window: every row moves back by one, and they become the last.
    """
    steps: HeadSteps = HeadSteps()


@dataclass(frozen=True, eq=False)
class Decoding(Problem):
    """Attention of one query a sequence. With a `token`, the caches are results too."""

    attention: Attention
    """Its `q` is from before `steps`, and its `k` and `v` are the caches. Not causal or paged."""
    steps: HeadSteps = HeadSteps()
    token: Token | None = None
    rotation: Rotation | None = None
    """For whichever of the query and the key is `rotated`."""

    def written(self) -> list[Tensor]:
        return [self.attention.k, self.attention.v] if self.token else []

    def lengths(self) -> list[Any]:
        return [self.attention.n_keys]

    def masks(self) -> list[Tensor]:
        return self.attention.masks()

    def samples(self) -> Fills:
        fills = self.attention.samples()
        if self.token and self.token.position is not None:
            fills.append((self.token.position, values.indices(self.attention.n_keys)))
        return fills

    def hard_cases(self) -> dict[str, Fills]:
        return self.attention.hard_cases()

    def corner(self, parts: int, last: bool) -> "Decoding":
        attention, token, rotation = self.attention.corner(parts, last), self.token, self.rotation
        counts = attention.k.shape[:2]
        if token:
            token = replace(token, k=cut(token.k, counts, last), v=cut(token.v, counts, last))
        if rotation:
            rotation = rotation.map(lambda table: cut(table, counts[:1], last))
        return Decoding(attention, self.steps, token, rotation)
