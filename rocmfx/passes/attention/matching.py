"""Turning attention, as the graph has it, into a match."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.fx import Node

from rocmfx import _torch
from rocmfx.passes import nodes, reading
from rocmfx.passes.attention import folding, operands
from rocmfx.passes.attention.decoding import Offers
from rocmfx.passes.attention.operands import Leeway, Operand
from rocmfx.passes.attention.scores import Applied, Scores
from rocmfx.passes.base import Match, NearMiss
from rocmfx.passes.nodes import is_call, value
from rocmfx.passes.reading import Values, is_one, same
from rocmfx.problems import HALVES
from rocmfx.problems.attention import Attention, Term

_LONGEST_TAIL = 6


@dataclass(frozen=True)
class Found:
    q: Operand
    k: Operand
    v: Operand
    scores: Scores
    result: Node
    result_order: list[int]
    """For each axis of the result, which of [..., query, feature] it is."""
    products: tuple[Node, ...]
    """The nodes that read Q, K and V."""
    is_sdpa: bool = False
    causal: bool = False
    sees_through_detach: bool = False
    """As in `Match`."""


def match(found: Found) -> Match:
    if any(_torch.surely(value(x.node).numel() == 0) for x in (found.q, found.k, found.v)):
        raise NearMiss("one of its operands is empty")
    scores, inputs = found.scores, found.scores.inputs
    tail, heads_inner = _tail(found.result, found.result_order)
    output = (found.result, *tail)[-1]
    q, k, v, table = _sources(found, value(output).dtype)
    read_q = inputs.read(q.node)
    read_k, read_v = (operands.reader(inputs, x.node) for x in (k, v))
    read_table = inputs.read(table) if table else None
    scale = None if scores.scale is None else scores.scale * q.scale * k.scale
    if scores.outer is not None and scale is not None:
        scale *= scores.outer

    terms = held_in_fp32(scores.terms)
    is_repeated = not same(*(x.lead_sizes(value(x.node)) for x in (k, found.k)))
    is_fused_already = found.is_sdpa and not (table or is_repeated)

    # Reshapes that follow at once are made in one step, which is a view where two would copy.
    is_permuted = found.result_order != sorted(found.result_order)
    reshapes = []
    while not is_permuted and tail and reading.keeps_matrices(tail[0]):
        reshapes.append(inputs.repeater(tail.pop(0)))
    repeaters = [inputs.repeater(node) for node in tail if not nodes.is_cast(node)]

    def leads(values: Values) -> list[list[int]]:
        """The leading axes of the scores: at first, and after each of their reshapes."""
        lead, matrix = q.lead_sizes(read_q(values)), [read_q(values).shape[q.rows[0]]]
        matrix.append(read_k(values).shape[k.rows[0]])
        if read_table:
            matrix[1] = matrix[1] * read_table(values).shape[1]
        else:
            lead = [b if is_one(a) else a for a, b in zip(lead, k.lead_sizes(read_k(values)))]
        return _leads_through(scores.reshapes, lead, matrix, read_q(values), values)

    def describe(*values: Tensor) -> Attention:
        stages, queries = leads(values), read_q(values)
        count = math.prod(stages[0])
        if read_table:
            batch = read_table(values).shape[0]
            heads = count // batch
            keys, items = folding.in_order(read_k(values), k), folding.in_order(read_v(values), v)
        else:
            own = [queries.shape[axis] for axis in q.order[:-2]]
            spellings = [own, *stages] if same([math.prod(own)], [count]) else stages
            is_grouped = not same(k.lead_sizes(read_k(values))[-1:], stages[0][-1:])
            batch, heads = folding.batch_and_heads(spellings, is_grouped)
            keys = folding.keys(read_k(values), k, stages[0], batch, heads)
            items = folding.keys(read_v(values), v, stages[-1], batch, heads)

        def folded(each: Applied) -> Tensor:
            tensor = each.read(values)
            tensor = tensor if tensor.device == queries.device else tensor.to(queries.device)
            return folding.broadcast(tensor, stages[each.reshapes], batch, heads)

        factors = [folded(each) for each in scores.factors]
        sinks = None
        if scores.sink:
            sinks, number = folded(scores.sink.column), scores.sink.column.number
            sinks = sinks if number == 1 else sinks.float() * number
        return Attention(
            folding.queries(queries, q, stages[0], batch, heads),
            *folding.with_equal_heads(keys, items, heads),
            scale=scale,
            factor=functools.reduce(lambda a, b: a.float() * b, factors) if factors else None,
            softcap=None if scores.outer is None else abs(scores.outer),
            terms=tuple(Term(each.edit, folded(each), each.number) for each in terms),
            causal=found.causal,
            zero_empty_rows=found.is_sdpa,
            heads_inner=heads_inner,
            table=read_table(values) if read_table else None,
            is_fused_already=is_fused_already,
            sinks=sinks,
        )

    def finish(results: tuple[Tensor, ...], *values: Tensor) -> tuple[Tensor, ...]:
        result, matrix = results[0], [*results[0].shape[2:]]
        lead = _leads_through(reshapes, leads(values)[-1], matrix, result, values)[-1]
        result = folding.reshaped(result, [*lead, *matrix])
        if is_permuted:
            result = result.permute(found.result_order)
        for repeat in repeaters:
            result = repeat(result, values)
        return (result,)

    sees = found.sees_through_detach
    plain = Match(tuple(inputs.nodes), (output,), describe, finish, sees_through_detach=sees)
    return plain if table or found.causal else replace(plain, joins=Offers(plain, q, k, v))


def held_in_fp32(terms: list[Applied]) -> list[Applied]:
    """With their numbers as kernels hold them: a scaled fill may overflow, as in the model."""
    return [replace(x, number=reading.rounded(x.number, torch.float32)) for x in terms]


def _leads_through(
    reshapes: list[Callable[[Tensor, Values], Tensor]],
    lead: list[int],
    matrix: list[int],
    like: Tensor,
    values: Values,
) -> list[list[int]]:
    """Leading axes, before and after each reshape of a tensor that takes no memory."""
    stages = [lead]
    for reshape in reshapes:
        hollow = like.new_empty(()).expand(*stages[-1], *matrix)
        stages.append([*reshape(hollow, values).shape[:-2]])
    return stages


def _sources(found: Found, dtype: torch.dtype) -> tuple[Operand, Operand, Operand, Node | None]:
    """Q, K, V and the table of pages, if there is one. `dtype` is that of the output."""
    # Widened operands are narrowed again only if the result is: else the user wants fp32.
    leeway = Leeway(not found.is_sdpa, casts_from=dtype if dtype in HALVES else None)
    q_lead, k_lead = (x.lead_sizes(value(x.node)) for x in (found.q, found.k))
    is_q_whole = not any(is_one(a) and not is_one(b) for a, b in zip(q_lead, k_lead))
    leeways = replace(leeway, repeats=is_q_whole), replace(leeway, repeats=True, scalings=False)
    q = operands.source(found.q, leeway)
    k, v = operands.source(found.k, leeways[0]), operands.source(found.v, leeways[1])
    if len({value(x.node).dtype for x in (q, k, v)}) > 1:
        if leeway.casts_from:
            return _sources(found, torch.float32)
        raise NearMiss("its two products are in different dtypes")

    paged_k, paged_v = operands.pages(found.k, leeways[0]), operands.pages(found.v, leeways[1])
    if paged_k and paged_v and paged_k[1] is paged_v[1] and is_q_whole:
        caches = [value(x.node).permute(x.order) for x in (paged_k[0], paged_v[0])]
        v_lead, lead = found.v.lead_sizes(value(found.v.node)), _lead_of(found)
        is_whole = same(k_lead[:-1], q_lead[:-1]) and same(v_lead[:-1], lead[:-1])
        is_alike = {x.dtype for x in caches} == {value(q.node).dtype}
        if is_whole and is_alike and same(caches[0].shape[:3], caches[1].shape[:3]):
            return q, paged_k[0], paged_v[0], paged_k[1]
    return q, k, v, None


def _lead_of(found: Found) -> list[int]:
    sizes = sorted(zip(found.result_order, value(found.result).shape), key=lambda pair: pair[0])
    return [size for _, size in sizes[:-2]]


def _tail(result: Node, order: list[int]) -> tuple[list[Node], bool]:
    """The nodes after the result whose copy a kernel can save, and whether heads go inside rows."""
    strides = dict(zip(order, map(_torch.hint, value(result).stride())))
    query = len(order) - 2
    heads_inner = query > 0 and strides[query - 1] < strides[query]
    is_query, is_copied = [axis == query for axis in order], False
    tail, useful, node = list[Node](), 0, result
    while len(tail) < _LONGEST_TAIL and (user := nodes.sole_user(node)) and user.args[0] is node:
        is_moved = not is_query[-2]
        if nodes.is_cast(user) and value(user).dtype in HALVES:
            if value(node).dtype in HALVES and value(node).dtype != value(user).dtype:
                break
            useful = len(tail) + 1
        elif is_copied and value(node).dtype in HALVES:
            break
        elif moved := reading.permutation(user):
            is_query = is_query if is_copied else [is_query[axis] for axis in moved]
        elif not is_copied and not is_moved and reading.keeps_matrices(user):
            is_query = [axis == value(user).dim() - 2 for axis in range(value(user).dim())]
        elif is_call(user, *nodes.COPIES, *reading.RESHAPES):
            if is_moved and not is_copied:
                useful, heads_inner = len(tail) + 1, True
            is_copied = True
        else:
            break
        tail.append(node := user)
    return tail[:useful], heads_inner
