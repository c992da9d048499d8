"""A NamedTuple as one `constexpr` argument of a kernel."""

from typing import Any

import triton.language as tl


class Constants:
    """Its attributes are compile-time constants. It hashes by identity, to keep launches short."""

    def __init__(self, record: Any) -> None:
        self._text = repr(record)
        vars(self).update({name: tl.constexpr(x) for name, x in record._asdict().items()})

    def __repr__(self) -> str:  # what Triton's caches know it by
        return self._text
