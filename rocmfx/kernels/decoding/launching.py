"""The ops of a decoding step's attention: one writes to the caches, and one only reads them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rocmfx import _triton, targets
from rocmfx.kernels.attention import summary
from rocmfx.kernels.attention.specialisation import Specialisation, constants, padded
from rocmfx.kernels.attention.views import alignment, broadcast_view, geometry, is_wide, view
from rocmfx.kernels.decoding import tiles
from rocmfx.kernels.decoding.device import Form, rocmfx_decoding
from rocmfx.kernels.decoding.heads import Pairing, Steps
from rocmfx.kernels.decoding.sharing import JOBS
from rocmfx.kernels.decoding.tiles import Shape, Tile
from rocmfx.kernels.ops import launcher
from rocmfx.problems.attention import MaskOp

_SCANNED = 16  # keys for each thread, in one step of the search: 128 bits of a boolean mask
_MERGED = {"nvidia": 96, "amd": 48}  # numbers for each thread, in one step of the merge
_EDGES = 8  # numbers of K for each thread, in one step of moving a window's waiting rows


def _allocate(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Tensor:
    return q.new_empty((*q.shape[:3], v.shape[3]))


def _op(name: str, writes: tuple[str, ...]) -> Callable[..., Tensor]:
    @launcher(name, _allocate, writes)
    def decode(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        token: list[Tensor],
        affines: list[Tensor | None],
        q_steps: list[float],
        k_steps: list[float],
        tables: list[Tensor],
        pairing: list[int],
        terms: list[Tensor],
        edits: list[int],
        numbers: list[float],
        factor: Tensor | None,
        sinks: Tensor | None,
        scale: float | None,
        softcap: float | None,
        zero_empty_rows: bool,
        counters: Tensor | None,
        target: str,
        tile: list[int],
    ) -> Tensor:
        """`token` is the new key, the new value and any position, or nothing.

        `affines` is the weight and the bias of Q's norm, then of K's. `counters` holds `JOBS`
        zeros, and does so again when the kernel ends.
        """
        out, gpu = _allocate(q, k, v), targets.of_key(target)
        (batch, heads, _, size), (_, kv_heads, n_keys, size_v) = q.shape, v.shape
        if not out.numel():
            return out
        jobs, group, slides = batch * kv_heads, heads // kv_heads, len(token) == 2
        shape = Shape(jobs, group, n_keys, size, size_v, slides, bool(terms))
        chosen = Tile(*tile) if tile else tiles.default(shape, gpu)
        scale = size**-0.5 if scale is None else scale
        by_rows = [geometry(x) for x in (q, k, v, out, *token[:2])]
        specialisation = Specialisation(
            rows=chosen.rows,
            keys=chosen.keys,
            edits=tuple(edits),
            numbers=tuple(numbers),
            by_row=(False,) * len(terms),
            ragged=True,
            wide=any(map(is_wide, (*by_rows, *map(geometry, terms)))),
            size=size,
            size_v=size_v,
            width=padded(size),
            width_v=padded(size_v),
            align=alignment(by_rows),
            split=chosen.splits > 1,
            overlaps=gpu.overlaps_launches,
            flipped=factor is not None or not scale > 0,
            capped=softcap is not None,
            zero_empty_rows=zero_empty_rows,
            native_tanh=gpu.native_tanh,
            native_bf16=gpu.native_bf16,
        )
        by_head = any(term.shape[1] > 1 for term in terms)
        is_finite = any(x == MaskOp.ADD or n != -math.inf for x, n in zip(edits, numbers))
        scans = bool(terms) and not (by_head or slides) and n_keys > chosen.keys
        threads, merged_rows = chosen.warps * gpu.lanes, _power_of_two(group)
        vectors = -(-merged_rows * padded(size_v) // (4 * threads))  # each with two statistics
        room = max(_MERGED[gpu.vendor] // (6 * vectors), 1)
        form = Form(
            group=group,
            writes=bool(token),
            slides=slides,
            by_head=by_head,
            scanned=_SCANNED * threads if scans else 0,
            gap=summary.gap_for(q.dtype) if is_finite else None,
            merged_rows=merged_rows,
            merged_shares=min(room, max(_power_of_two(chosen.splits), 4)),
            edges=_EDGES * threads // padded(max(size, size_v)),
            drains=gpu.vendor == "amd" and gpu.lanes == 64,
        )
        views = tuple(map(broadcast_view, affines))
        options: dict[str, Any] = {"launch_pdl": True} if gpu.overlaps_launches else {}
        if gpu.vendor == "amd":
            options["matrix_instr_nonkdim"] = 16
        _triton.launch(
            rocmfx_decoding,
            (jobs, chosen.splits),
            out,
            out_strides=out.stride(),
            q=view(q),
            k=view(k),
            v=view(v),
            token=(*map(view, token[:2]), *token[2:]),
            affines=(views[:2], views[2:]),
            tables=tuple(map(broadcast_view, tables)),
            terms=tuple(map(broadcast_view, terms)),
            factor=broadcast_view(factor),
            sinks=broadcast_view(sinks),
            scratch=_scratch(counters, v, shape, chosen.splits),
            kv_heads=kv_heads,
            n_keys=n_keys,
            scale=scale,
            softcap=softcap or 0.0,
            S=constants(specialisation),
            F=constants(form),
            Q=constants(Steps.of(q_steps)),
            K=constants(Steps.of(k_steps)),
            R=constants(Pairing(*pairing)),  # type: ignore[arg-type]
            num_warps=chosen.warps,
            num_stages=1 if slides else chosen.stages,
            **options,
        )
        return out

    return decode


def _scratch(counters: Tensor | None, cache: Tensor, shape: Shape, splits: int) -> tuple[Any, ...]:
    """The counters, each share's sums and statistics, and views of a window's waiting rows."""
    if splits == 1:
        return ()
    assert counters is not None and shape.jobs <= JOBS, "only a few jobs can share their keys"
    slots, widths = shape.jobs * splits * shape.group, (padded(shape.size), padded(shape.size_v))
    sums = (cache.new_empty((slots, width), dtype=torch.float32) for width in (widths[1], 2))
    if not shape.slides:
        return counters, *sums
    edges = (cache.new_empty((*cache.shape[:2], splits, width)) for width in widths)
    return counters, *sums, tuple(map(view, edges))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


decode_and_write = _op("decoding_writing", ("k", "v"))
decode = _op("decoding", ())
