"""Which sites get the memory that packs may take."""

from collections.abc import Mapping

from rocmfx import messages
from rocmfx.graph import arithmetic
from rocmfx.graph.choice import Choice
from rocmfx.graph.sites import Site
from rocmfx.selection.readings import RoomForPacks
from rocmfx.selection.room import Room
from rocmfx.selection.time_site import BASELINE


def share_out(room: Room, choices: Mapping[Site, Choice]) -> dict[Site, str]:
    """Give memory to the sites that gain most from each byte, and say why the rest get none."""
    wanted = {site: choice.packing for site, choice in choices.items() if choice.packing}
    refusals = {}
    for site in sorted(wanted, key=lambda x: -_gain(x, choices[x]) / max(wanted[x].nbytes, 1)):
        captured, recipe, sources = site.captured, wanted[site].recipe, wanted[site].sources
        fits = room.take(recipe, [captured.inputs[source] for source in sources], site.device)
        weights = tuple(captured.positions[source] for source in sources)
        captured.readings.append(
            RoomForPacks(recipe.key, recipe.nbytes, weights, site.device, fits)
        )
        if not fits:
            refusals[site] = (
                f"its packed copy ({messages.size(recipe.nbytes)}) does not fit "
                "the memory left for packs: raise max_packed_bytes"
            )
    return refusals


def _gain(site: Site, choice: Choice) -> float:
    """The time saved if that was measured, else the work done, which it should follow."""
    if choice.kernel and BASELINE in choice.times_us:
        return choice.times_us[BASELINE] - choice.times_us[choice.kernel.name]
    return sum(map(arithmetic.flops, site.region.nodes))
