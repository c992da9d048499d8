"""Compile-time constants: a NamedTuple as one `constexpr` argument, and arithmetic on them."""

from typing import Any

from rocmfx._triton.triton_language import tl, triton


class Constants:
    """Its attributes are compile-time constants. It hashes by identity, to keep launches short."""

    def __init__(self, record: Any) -> None:
        self._text = repr(record)
        vars(self).update({name: tl.constexpr(x) for name, x in record._asdict().items()})

    def __repr__(self) -> str:  # what Triton's caches know it by
        return self._text


@triton.constexpr_function
def smaller(a: int, b: int) -> int:
    """`min`, which Triton 3.5 would make a tensor of, even for two constants."""
    return min(a, b)


@triton.constexpr_function
def larger(a: int, b: int) -> int:
    """`max`, likewise."""
    return max(a, b)
