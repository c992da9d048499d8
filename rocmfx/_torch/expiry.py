"""Having Dynamo compile a frame again, where that cannot make a working program fail."""

import threading
import types
import weakref
from typing import Any

import torch
from torch._dynamo import config, eval_frame
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, GetItemSource

from rocmfx._torch import dynamo, saving

# Without this, a compiled function raises if it is called while another thread compiles.
_TRACES_BY_THREAD = hasattr(torch.fx._symbolic_trace, "_is_fx_tracing_tls")

_guards: list["Expiry"] = []  # Dynamo reaches these by their positions
_awaiting: set[int] = set()  # the ids of the code whose expired graphs have no successor yet


class Expiry:
    """One graph's further guard, which fails once the graph has expired."""

    def __init__(self, code: types.CodeType) -> None:
        self._code, self._has_expired = weakref.ref(code), False
        self.callers: set[int] = set()

    def expire(self) -> bool:
        """Have the next call compile again. False if that is not safe, or was done before."""
        code: Any = self._code()  # which is running
        # Each thread that misses compiles for itself, and the program needs entries of its own.
        entries = len(eval_frame._debug_get_cache_entry_list(code))
        has_room = len(self.callers) <= 1 and 2 * entries <= config.recompile_limit
        if self._has_expired or not (has_room and _may_compile() and _harms_no_thread()):
            return False
        self._has_expired = True
        _awaiting.add(id(code))
        return True

    def holds(self) -> bool:
        self.callers.add(threading.get_ident())
        return not (self._has_expired and _may_compile())


def installed() -> Expiry | None:
    """That of the graph being compiled. None where its guards are saved, or Dynamo has no frame.

    None under `fullgraph` too, where one entry too many for the frame is an error.
    """
    traced = dynamo.being_traced()
    if traced is None or traced.one_graph or saving.is_wanted():
        return None
    every = AttrSource(traced.import_source(__name__), "_guards")
    holds = CallFunctionNoArgsSource(AttrSource(GetItemSource(every, len(_guards)), "holds"))
    _guards.append(Expiry(traced.f_code))
    install_guard(holds.make_guard(GuardBuilder.EQUALS_MATCH))
    return _guards[-1]


def is_succeeding() -> bool:
    """True once, in the first compile of a frame after one of its graphs has expired."""
    if (traced := dynamo.being_traced()) is None or id(traced.f_code) not in _awaiting:
        return False
    _awaiting.remove(id(traced.f_code))
    return True


def _may_compile() -> bool:
    is_strict = config.error_on_recompile or config.fail_on_recompile_limit_hit
    needs_every_rank = config.enable_compiler_collectives
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    is_usual = eval_frame._stance.stance == "default"
    return is_usual and not (is_strict or needs_every_rank or is_capturing)


def _harms_no_thread() -> bool:
    """Daemons that have called no graph of ours are taken to be libraries' helpers."""
    callers = set[int]().union(*(guard.callers for guard in _guards))
    others = (x for x in threading.enumerate() if x is not threading.current_thread())
    return _TRACES_BY_THREAD or all(x.daemon and x.ident not in callers for x in others)
