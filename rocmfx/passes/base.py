"""What every pass provides. A pass only reads the graph; the pipeline chooses and rewrites."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx.options import Options
from rocmfx.problems import Problem


class NearMiss(Exception):
    """The nodes resemble a pattern but are not it. The message is the reason that users read."""


class LeftAlone(NamedTuple):
    """A part, such as a norm, that is next to a match but cannot join it."""

    node: Node
    reason: str


def _no_offers(taken: Collection[Node]) -> tuple[()]:
    return ()


def _as_they_are(results: tuple[Tensor, ...], *inputs: Tensor) -> tuple[Tensor, ...]:
    return results


@dataclass(frozen=True)
class Match:
    """A region of the graph, and the mathematics that it computes.

    The region is every node between `inputs` and `outputs`. Nodes in it that something else
    uses stay in the graph. The pipeline refuses a region that an in-place write would make
    unsafe to move, and gives each result the dtype and strides of the node that it replaces.

    `describe` and `finish` are plain PyTorch on the inputs' values. They are traced, and also
    run on real tensors, so they read sizes from their arguments and close over constants only.
    """

    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    describe: Callable[..., Problem]
    """`describe(*inputs)`: the problem, after whatever views and casts it needs."""
    finish: Callable[..., tuple[Tensor, ...]] = _as_they_are
    """`finish(results, *inputs)`: a kernel's results in the shapes of `outputs`."""
    anchors: tuple[Node, ...] = ()
    """The nodes to report a decision for, where the region holds several of this pass's anchors."""
    results: tuple[int, ...] = ()
    """For each output, which of a kernel's results it holds, if they are not simply in order."""
    required: bool = False
    """The original is no alternative: the user asked for other arithmetic, or it cannot run."""
    channels_last: bool = False
    """Inductor will hold the first input and the outputs channels last, unlike the trace."""
    note: str = ""
    """What a report adds to the reason if a kernel takes it, such as why no more was matched."""
    writes: tuple[Node, ...] = ()
    """In-place writes that fill a tensor of the region. They join it, with all that they read."""
    updates: tuple[Node, ...] = ()
    """In-place writes to `inputs`, which the kernel makes too, as to a cache.

    Each gives its first argument. The problem's `written` tensors are views of those, in order.
    """
    fp8_needed: tuple[torch.dtype, ...] = ()
    """The formats that the original multiplies. On a GPU that lacks one, it becomes `required`."""
    int8_rows: int | None = None
    """Those of the original's INT8 product. With too few for PyTorch, it becomes `required` too."""
    sees_through_detach: bool = False
    """Whatever is detached in the region leaves the gradients alone, like a softmax's shift."""
    joins: "Callable[[Collection[Node]], Iterable[Match | LeftAlone]]" = _no_offers
    """`joins(taken)`: larger matches that include neighbouring parts, and none of those nodes.

    They come largest first, with the parts that cannot join among them. They are asked for only
    under the `fusions` option, and where no gradient flows.
    """
    joined: tuple[Node, ...] = ()
    """In such a match, a node of each part. Reports list them under `fusions`."""

    @property
    def needs_kernel(self) -> bool:
        """Whether refusing it leaves no way to compute it. Joined parts can always stay apart."""
        return self.required and not self.joined

    @property
    def needs_packs(self) -> bool:
        """Whether no kernel can do without them, so that their budget does not apply."""
        return self.required and not self.fp8_needed and self.int8_rows is None


def _itself(anchor: Node) -> tuple[Node]:
    return (anchor,)


@dataclass(frozen=True)
class Pass:
    name: str
    """Its option, and its name in reports."""
    anchors: Collection[Callable[..., Any]]
    """The ops at which to look."""
    recognise: Callable[[Node, Options], Iterable[Match]]
    """The matches at one anchor, largest first: the first that a kernel takes is applied.

    It gives none where the anchor is no place for this pattern, and raises `NearMiss` where
    users should learn why it is not.
    """
    multiplications: Mapping[Any, Callable[[Node], int]] = field(default_factory=dict)
    """For each op whose work reports should count, how many multiplications a node of it does."""
    products: Callable[[Node], Iterable[Node]] = _itself
    """The products whose work a near miss at this anchor stands for in reports."""
