"""Latent attention: K, or a part of it, and V are linear maps of one cache of latents.

Such a match holds the projection too, which its kernels apply to the queries and the result.
"""

from collections.abc import Collection

from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes import nodes, reading
from rocmfx.passes.attention import folding, operands, projections
from rocmfx.passes.attention.matching import Found, held_in_fp32
from rocmfx.passes.attention.operands import Leeway, Operand
from rocmfx.passes.attention.projections import Projected
from rocmfx.passes.base import Match, NearMiss
from rocmfx.passes.nodes import value
from rocmfx.passes.reading import Inputs, is_one
from rocmfx.problems.attention import Term
from rocmfx.problems.latent_attention import MOST_QUERIES, LatentAttention

_ENDLESS = 2**62


def match(found: Found) -> Match | None:
    """None for ordinary attention. Raises `NearMiss` if there are latents that stay expanded."""
    if any(_torch.surely(value(x.node).numel() == 0) for x in (found.q, found.k, found.v)):
        return None
    if len(found.q.lead) != 2 or not (v := projections.projected(found.v)):
        return None
    joined = projections.joined(found.k, Leeway(scalings=not found.is_sdpa))
    maps = [projections.projected(part) for part in joined.parts]
    at = next((i for i, x in enumerate(maps) if x and x.source is v.source), None)
    if at is None or not (k := maps[at]) or not _are_latents(v.source, found):
        return None
    _check_mathematics(found, k, v, len(joined.parts))
    q, scores = found.q, found.scores
    lead = q.lead_sizes(value(q.node))
    key_rows, value_rows = (projections.head_rows(x, *lead) for x in (k, v))
    rotary = _shared(joined.parts[1 - at]) if len(joined.parts) == 2 else None
    _check_private(found, {*k.path, *v.path, *joined.path})
    size = _torch.guarded(value(q.node).shape[q.columns])
    _check_gain(found, nodes.shape(v.source)[-1], key_rows.size, value_rows.size)

    inputs = Inputs(scores.inputs.nodes)
    read_q, read_latents = inputs.read(q.node), inputs.read(v.source)
    read_key_weight, read_value_weight = inputs.read(k.weight), inputs.read(v.weight)
    read_rotary = inputs.read(rotary.node) if rotary else None
    scale = (size**-0.5 if scores.scale is None else scores.scale) * joined.scale
    terms, rotary_size = held_in_fp32(scores.terms), size - key_rows.size

    def describe(*values: Tensor) -> LatentAttention:
        batch, heads = q.lead_sizes(read_q(values))
        queries = folding.queries(read_q(values), q, [batch, heads], batch, heads)
        latents = read_latents(values).reshape(batch, -1, read_latents(values).shape[-1])
        q_rotary = k_rotary = None
        if rotary and read_rotary:
            q_rotary = queries.narrow(3, 0 if at else key_rows.size, rotary_size)
            k_rotary = _first_head(read_rotary(values), rotary, latents)

        def folded(tensor: Tensor) -> Tensor:
            tensor = tensor if tensor.device == queries.device else tensor.to(queries.device)
            return folding.broadcast(tensor, [batch, heads], batch, heads)

        return LatentAttention(
            queries.narrow(3, rotary_size if at else 0, key_rows.size),
            latents,
            key_weight=key_rows.of(read_key_weight(values)),
            value_weight=value_rows.of(read_value_weight(values)),
            scale=scale,
            q_rotary=q_rotary,
            k_rotary=k_rotary,
            terms=tuple(Term(x.edit, folded(x.read(values)), x.number) for x in terms),
            causal=found.causal,
            zero_empty_rows=found.is_sdpa,
        )

    def finish(results: tuple[Tensor, ...], *values: Tensor) -> tuple[Tensor, ...]:
        return (results[0].permute(found.result_order),)

    return Match(tuple(inputs.nodes), (found.result,), describe, finish, writes=joined.writes)


def _are_latents(source: Node, found: Found) -> bool:
    """Whether it is narrower than the heads of V together, which a hidden state seldom is."""
    v = value(found.v.node)
    width = found.v.lead_sizes(v)[-1] * v.shape[found.v.columns]
    return nodes.shape(source)[-1] < _torch.hint(width)


def _check_mathematics(found: Found, k: Projected, v: Projected, n_parts: int) -> None:
    scores = found.scores
    if k.has_bias or v.has_bias:
        raise NearMiss("their projection has a bias")
    if n_parts > 2:
        raise NearMiss(f"K is joined from {n_parts} parts, not from two")
    if scores.outer is not None or scores.factors or scores.sink:
        raise NearMiss("no kernel over latents takes a soft cap, a scale tensor or sinks")
    if scores.reshapes:
        raise NearMiss("its scores are reshaped on the way")
    tensors = found.q.node, found.k.node, k.source, k.weight, v.weight, found.result
    if len({value(x).dtype for x in tensors}) > 1:
        raise NearMiss("their projection and the attention are in different dtypes")


def _shared(part: Operand) -> Operand:
    """The rotary part of K, from before it was repeated for each head."""
    for each in reversed([*operands.upstream(part, Leeway(repeats=True))]):
        tensor = value(each.node)
        alike = (
            is_one(tensor.shape[x]) or _torch.surely(tensor.stride(x) == 0) for x in each.lead[1]
        )
        if len(each.rows) == 1 and all(alike):
            return each
    raise NearMiss("the other part of K differs from head to head")


def _first_head(tensor: Tensor, rotary: Operand, latents: Tensor) -> Tensor:
    """The rotary keys as [B, Sk, R]. Copying them into K would have cast and broadcast them."""
    sizes, tensor = rotary.lead_sizes(tensor), folding.in_order(tensor, rotary)
    keys = folding.reshaped(tensor, [*sizes, *tensor.shape[-2:]])[:, 0]
    return keys.to(latents.dtype).expand(latents.shape[0], -1, -1)


def _check_private(found: Found, expanded: Collection[Node]) -> None:
    """Refuse K and V that something else reads, since they would have to be made anyway."""
    for node in sorted(expanded):
        others = [x for x in reading.readers(node) if x not in expanded and x not in found.products]
        if others:
            use = reading.use_by(others[0])
            raise NearMiss(f"the expanded K or V is also {use}")


def _check_gain(found: Found, latent: int, key: int, item: int) -> None:
    """Refuse queries so many that folding would not halve the work for each key."""
    q, k = value(found.q.node), value(found.k.node)
    n_queries, n_keys = q.shape[found.q.rows[0]], k.shape[found.k.rows[0]]
    rotary = _torch.hint(q.shape[found.q.columns]) - key
    # Multiplications for one head and one key: a query's either way, and the projection's.
    folded, expanded, projection = 2 * latent + rotary, key + rotary + item, latent * (key + item)
    most = min(projection // max(2 * folded - expanded, 1), MOST_QUERIES)
    count = _torch.hint(n_queries)
    if (
        count <= most
        and _torch.surely(n_queries <= _ENDLESS)
        and not _torch.surely(n_queries <= most)
    ):
        # The range may be one that `mark_dynamic` declared, which a guard must not narrow.
        raise NearMiss(f"folding their projection pays for up to {most} queries, and more may come")
    # Only a yes adds a guard, so that a graph for long prompts serves short ones too.
    if not (count <= most and count < _torch.hint(n_keys) and n_queries <= most):
        raise NearMiss(
            f"with {count} queries, folding their projection would save little or nothing"
        )
