"""What the attention kernels can take, and when fixed rules expect them to gain."""

from torch import Tensor

from rocmfx import _torch, _triton, messages
from rocmfx.kernels.attention.plan import FEW_QUERIES
from rocmfx.kernels.attention.specialisation import Tile
from rocmfx.kernels.base import why_not_half
from rocmfx.problems.attention import Attention
from rocmfx.targets import Target

LARGEST_HEAD = 256
_MOST_TILES = 2**22  # of 64 queries. HIP counts a grid's threads in 32 bits
# Below these, the GPU finishes sooner than Python can launch our kernels.
_LEAST_SCORES = 2**23
_LEAST_SCORES_IN_SDPA = 2**25  # which is one launch, and three times as fast as written by hand
_LEAST_DECODED_BYTES = 2**27


def why_illegal(problem: Attention) -> str | None:
    if reason := why_not_half(problem.q.dtype):
        return reason
    for size in (problem.q.shape[3], problem.v.shape[3]):
        if not 0 < size <= LARGEST_HEAD:
            return f"the head size is {_torch.hint(size)}, outside 1 to {LARGEST_HEAD}"
    batch, heads, n_queries, _ = problem.q.shape
    if _torch.surely(batch * heads * ((n_queries + 63) // 64) > _MOST_TILES):
        return f"it has over {_MOST_TILES} tiles of queries, too many for one grid: split the batch"
    return None


def why_no_backward(problem: Attention) -> str | None:
    return None if problem.table is None else "attention over pages has no backward"


def why_unaligned(**tensors: Tensor) -> str | None:
    """Why the rows of one of these cannot be copied 16 bytes at a time."""
    for name, tensor in tensors.items():
        if tensor.shape[3] % 8 != 0:
            return (
                f"the head size of {name}, {_torch.hint(tensor.shape[3])}, is not a multiple of 8"
            )
        steps = [step for step, size in zip(tensor.stride()[:3], tensor.shape) if size != 1]
        if tensor.stride(3) != 1 or any(step % 8 != 0 for step in steps):
            strides = tuple(map(_torch.hint, tensor.stride()))
            return f"the strides of {name}, {strides}, are not multiples of 8 and then 1"
    return None


def is_decoding(problem: Attention) -> bool:
    """Whether there are surely so few queries that heads must share a tile to fill it."""
    return _torch.surely(problem.q.shape[2] <= FEW_QUERIES)


def is_short(problem: Attention) -> bool:
    return _torch.surely(problem.n_keys <= 256)


def heads_per_tile(problem: Attention) -> int:
    return int(problem.group) if is_decoding(problem) else 1


def term_bytes(problem: Attention) -> int:
    """The bytes read for each score, from the masks and biases that differ between queries."""
    return sum(x.tensor.element_size() for x in problem.terms if x.tensor.shape[2] != 1)


def has_aligned_terms(problem: Attention) -> bool:
    """Whether every mask and bias has a row for each query, which Triton can load in vectors.

    It would keep any other in registers while it pipelines a loop.
    """
    return all(
        x.shape[2] != 1
        and _torch.surely(x.stride(3) == 1)
        and all(_torch.surely(n % 16 == 0) for n in (x.stride(2), problem.n_keys))
        for x in (term.tensor for term in problem.terms)
    )


def can_pipeline(problem: Attention, target: Target) -> bool:
    """An older Triton fails to compile direct copies of a term that all rows share."""
    return _triton.VERSION >= (3, 8) or target.copies != "direct" or has_aligned_terms(problem)


def is_worth_summarising(problem: Attention, tile: Tile) -> bool:
    if not problem.terms or _torch.surely(problem.n_keys <= 2 * tile.keys):
        return False
    return heads_per_tile(problem) == 1 or all(term.tensor.shape[1] == 1 for term in problem.terms)


def why_too_small(problem: Attention, flash_sdpa: bool = True) -> str | None:
    """Without `flash_sdpa`, SDPA stores its scores, as attention that is written by hand does."""
    scores, least, moved = _sizes(problem, flash_sdpa)
    if scores < least and moved < _LEAST_DECODED_BYTES:
        return f"with {scores} scores it is too small to repay a launch (under {least})"
    return None


def why_large_enough(problem: Attention, flash_sdpa: bool = True) -> str:
    scores, least, moved = _sizes(problem, flash_sdpa)
    if scores >= least:
        return f"{scores} scores repay a launch (from {least})"
    read, fewest = map(messages.size, (moved, _LEAST_DECODED_BYTES))
    return f"its heads read {read} of keys and values, which repays a launch (from {fewest})"


def _sizes(problem: Attention, flash_sdpa: bool) -> tuple[int, int, int]:
    """Its scores, the fewest that repay a launch, and the bytes of K and V that its heads read."""
    batch, heads, n_queries, size = problem.q.shape
    least = _LEAST_SCORES_IN_SDPA if problem.is_fused_already and flash_sdpa else _LEAST_SCORES
    keys = batch * heads * problem.n_keys
    return keys * n_queries, least, 2 * keys * (size + problem.v.shape[3])


def why_no_gain(problem: Attention, target: Target) -> str | None:
    if problem.is_fused_already and target.flash_sdpa and not problem.terms:
        return "with no mask tensor and no copies to save, PyTorch's own flash kernel is as fast"
    return why_too_small(problem, target.flash_sdpa)


def why_no_gain_in_training(problem: Attention, target: Target) -> str | None:
    """Our backward repeats two products to keep its sums in order, so it needs tiles to skip."""
    is_sdpa = problem.zero_empty_rows  # whether or not K and V were repeated for it
    if is_sdpa and target.flash_sdpa and not problem.terms:
        return "with no mask tensor, PyTorch's own flash backward is as fast or faster"
    return why_too_small(problem, target.flash_sdpa)
