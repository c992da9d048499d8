"""Whether the parts next to a site, such as a norm or a residual add, should join its kernel."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import NamedTuple

from torch.fx import Node

from rocmfx import _torch
from rocmfx.graph import arithmetic
from rocmfx.graph.choice import Choice
from rocmfx.graph.sites import Site
from rocmfx.passes.base import LeftAlone, Match, NearMiss
from rocmfx.selection.time_site import BASELINE

# The least that a launch of the parts' own would take, which their joining saves.
_LAUNCH_US = 1.0


class Joining(NamedTuple):
    site: Site
    choice: Choice
    left: dict[Node, str]
    """Why each part that did not join is left to Inductor."""


def join(
    site: Site,
    choice: Choice,
    taken: Collection[Node],
    decide: Callable[[Match], tuple[Site, Choice]],
) -> Joining:
    """The largest of the site's offers that gains as much as it does alone, else the site itself.

    `taken` are the nodes of other sites, and `decide` may raise `NearMiss`.
    """
    left: dict[Node, str] = {}
    for offer in _offers(site.match, taken):
        if isinstance(offer, LeftAlone):
            left.setdefault(offer.node, offer.reason)
            continue
        try:
            larger, its_choice = decide(offer)
            launches = 1 + _products_in(larger) - _products_in(site)
            is_taken = its_choice.kernel is not None
            reason = _why_worse(its_choice, choice, launches) if is_taken else its_choice.reason
        except NearMiss as miss:
            reason = str(miss)
        except _torch.DataDependent:
            reason = "a size depends on a tensor's values"
        if reason is None:
            return Joining(larger, its_choice, {x: left[x] for x in left if x not in offer.joined})
        left |= dict.fromkeys(offer.joined, reason)
    return Joining(site, choice, left if choice.kernel else {})


def _offers(match: Match, taken: Collection[Node]) -> Iterator[Match | LeftAlone]:
    with contextlib.suppress(_torch.DataDependent):  # parts join only at sizes that are known
        yield from match.joins(taken)


def _products_in(site: Site) -> int:
    return sum(bool(arithmetic.counted(node)) for node in site.region.nodes)


def _why_worse(joined: Choice, alone: Choice, launches: int) -> str | None:
    """Each was timed beside its own nodes, so it is their gains over Inductor that compare.

    `launches` is how many the parts take by themselves.
    """
    if not (joined.kernel and alone.kernel and alone.times_us):
        return None
    with_parts, without = joined.times_us[joined.kernel.name], alone.times_us[alone.kernel.name]
    if (yardstick := joined.kernel.yardstick) in joined.times_us:
        if joined.kernel.name == yardstick:
            return f"it is quicker with a launch of its own: {_listed(joined.times_us)}"
        # Another kernel may win without the parts, and would gain as much after their launch.
        lead = alone.times_us.get(joined.kernel.name, without) - without
        if with_parts <= joined.times_us[yardstick] - lead:
            return None
        return f"{alone.kernel.name} cannot include it, and measured {lead:.1f} us quicker"
    apart = joined.times_us.get(BASELINE, 0) - alone.times_us.get(BASELINE, 0)
    has_baselines = BASELINE in joined.times_us and BASELINE in alone.times_us
    apart = max(apart if has_baselines else 0, launches * _LAUNCH_US)
    if with_parts <= without + apart:
        return None
    return (
        f"{joined.kernel.name} measured {with_parts:.1f} us with it, against {without:.1f} us "
        f"without and {apart:.1f} us to leave it to Inductor"
    )


def _listed(times_us: Mapping[str, float]) -> str:
    return ", ".join(f"{name} measured {took:.1f} us" for name, took in sorted(times_us.items()))
