"""A placeholder for what an older Triton lacks, so that files which define kernels still import."""

from typing import Any


class _Absent:
    """Every attribute and call gives itself. A kernel defined with it has to decline all work."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self


ABSENT: Any = _Absent()
