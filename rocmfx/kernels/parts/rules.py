"""What our kernels need of the parts that they compute."""

from rocmfx.problems.parts import Joined

HIGHEST_RANK = 64


def why_not(joined: Joined | None) -> str | None:
    adapters = [x for x in joined.adapters if x] if joined else []
    for each in adapters:
        if not 0 < (rank := len(each.down)) <= HIGHEST_RANK:
            return f"an adapter's rank is {rank}, and only those from 1 to {HIGHEST_RANK} join"
    if len({each.down.dtype for each in adapters}) > 1:
        return "the adapters have different dtypes"
    return None


def why_not_by_default(joined: Joined | None, rows: int) -> str | None:
    if joined and joined.norm and rows > 1:
        return f"each workgroup would repeat the norm of M={rows} rows, which only timing can judge"
    return None
