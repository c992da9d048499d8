"""As plain data, all that a rewritten graph needs in order to run, apart from the graph itself."""

from collections.abc import Iterable
from typing import Any

from torch.fx import GraphModule

from rocmfx import _torch
from rocmfx._torch import shards
from rocmfx.graph.rewritten import Chain, Rewritten, Wiring
from rocmfx.kernels import ops
from rocmfx.kernels.entries import ENTRIES
from rocmfx.runtime.packs import Recipe
from rocmfx.stored import plain

_EVERY_KERNEL = "rocmfx.kernels.registry"


def encode(rewritten: Rewritten) -> dict[str, Any]:
    """Raises `NotPlain`."""
    wiring = rewritten.wiring
    if wiring.boundary.is_distributed or wiring.boundary.gives_dtensors:
        raise plain.NotPlain("it is a part of a distributed model")
    chains: dict[str, Any] = {recipe.key: recipe.make for recipe, _ in wiring.recipes}
    steps = (x for chain in chains.values() for x in (chain.first, chain.last))
    homes, entries = _needs([rewritten.module, *steps])
    return {
        "imports": sorted(homes),
        "entries": plain.encode(entries),
        "boundary": plain.encode(wiring.boundary.outline()),
        "kept": wiring.kept,
        "chains": plain.encode(chains),
        "recipes": [(recipe.key, recipe.nbytes, weights) for recipe, weights in wiring.recipes],
    }


def decode(data: dict[str, Any]) -> Wiring:
    """It also makes our ops in the graph known to this process."""
    for module in data["imports"]:
        plain.import_ours(module)
    for key, entry in plain.decode(data["entries"]).items():
        ENTRIES.setdefault(key, entry)
    chains: dict[str, Chain] = plain.decode(data["chains"])
    recipes = ((Recipe(key, chains[key], n), tuple(weights)) for key, n, weights in data["recipes"])
    boundary = shards.Boundary.from_outline(*plain.decode(data["boundary"]))
    return Wiring(boundary, tuple(data["kept"]), tuple(recipes))


def _needs(modules: Iterable[GraphModule]) -> tuple[set[str], dict[str, Any]]:
    """The modules that define our ops in these graphs, and the entries that those ops name."""
    calls = [node for each in modules for node in _torch.all_nodes(each) if _torch.is_ours(node)]
    names = {node.target.__name__.partition(".")[0] for node in calls}  # type: ignore[union-attr]
    homes = {ops.HOMES.get(name, _EVERY_KERNEL) for name in names}
    texts = (x for node in calls for x in node.args if isinstance(x, str))
    # A user's own op is defined by the user's code, as it is under Inductor.
    ours = {home for home in homes if home.startswith("rocmfx.")}
    return ours, {key: ENTRIES[key] for key in texts if key in ENTRIES}
