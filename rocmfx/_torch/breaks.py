"""Noticing where Dynamo breaks a graph, and which functions it leaves uncompiled.

A backend is told only of a break that ends one of its graphs. The rest are read from Dynamo's own
records, which hold those of other backends too.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch._dynamo import convert_frame, exc, utils
from torch._dynamo.callback import callback_handler
from torch.fx import GraphModule

_PLAIN_CAUSES = {
    "generic_jump": "Data-dependent branching",
    "step_unsupported": "Code that Dynamo cannot trace, or resume after",
}


class Break(NamedTuple):
    source: str
    """The file and line."""
    cause: str
    skipped: CodeType | None = None
    """The function that runs uncompiled because of it, if there is one."""


Listener = Callable[[object, list[Break]], None]
"""Takes the backend of a function that Dynamo has just finished with, and that one's breaks."""


def watch(listener: Listener) -> None:
    """Call `listener` from now on. `torch.compiler.reset()` ends that, so ask again after one."""
    if not any(isinstance(each, _Watcher) for each in callback_handler.end_callbacks):
        callback_handler.register_end_callback(_Watcher(listener))


def leading_to(graph: GraphModule) -> list[Break]:
    """The breaks in the functions that are calling this graph's, then the one that ends it."""
    found = [each for frame in reversed(_callers()) for each in _breaks_at(frame)]
    reason = getattr(graph, "compile_subgraph_reason", None)
    if reason and reason.graph_break:
        found.append(_break(reason.reason, reason.user_stack))
    return found


class _Watcher:
    def __init__(self, listener: Listener) -> None:
        self._listener, self._read = listener, len(utils.graph_break_reasons)

    @torch.compiler.disable  # a backward graph may be compiled while Dynamo is watching for frames
    def __call__(self, *unused: object) -> None:
        reasons = utils.graph_break_reasons[self._read :]
        self._read = len(utils.graph_break_reasons)
        error = _error_passing_through()
        frame = next((x for x in _stack() if x.f_code is convert_frame._compile.__code__), None)
        if frame is None or not (reasons or error):
            return
        given = frame.f_locals
        found = [_break(each.reason, each.user_stack) for each in reasons]
        if error and not given.get("one_graph"):  # with `fullgraph`, the caller gets the error
            found.append(_break(str(error), getattr(error, "real_stack", ()), given.get("code")))
        self._listener(_backend_in(given.get("compiler_fn")), found)


def _stack() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def _error_passing_through() -> Exception | None:
    """What is making Dynamo give up on a function, and not what its caller may be handling."""
    _, error, trace = sys.exc_info()
    is_passing = trace is not None and trace.tb_frame.f_code.co_name == "install_callbacks"
    return error if is_passing and isinstance(error, exc.Unsupported | exc.UserError) else None


def _backend_in(wrapper: Any) -> object:
    while inner := getattr(wrapper, "_torchdynamo_orig_backend", None):
        wrapper = inner
    return getattr(wrapper, "compiler_fn", wrapper)


def _callers() -> list[FrameType]:
    """Innermost first, back to the call of what torch.compile returned."""
    frames = list(_stack())
    entries = (i for i, x in enumerate(frames) if x.f_code.co_name == "compile_wrapper")
    return frames[: next(entries, 0)]


def _breaks_at(caller: FrameType) -> Iterator[Break]:
    """Why Dynamo did not trace on through the call that this frame is making."""
    code = caller.f_code
    for reason in reversed(utils.graph_break_reasons):
        top = reason.user_stack[0] if reason.user_stack else None
        if top and (top.filename, top.lineno) == (code.co_filename, caller.f_lineno):
            yield _break(reason.reason, reason.user_stack)
            break
    name = code.co_filename, code.co_firstlineno, code.co_name
    attempts = reversed(utils.get_compilation_metrics())
    last = next((x for x in attempts if (x.co_filename, x.co_firstlineno, x.co_name) == name), None)
    if last and last.fail_reason and last.fail_user_frame_filename:
        source = f"{last.fail_user_frame_filename}:{last.fail_user_frame_lineno}"
        yield Break(source, _cause(last.fail_reason), code)


def _break(message: str, stack: Any, skipped: CodeType | None = None) -> Break:
    source = f"{stack[-1].filename}:{stack[-1].lineno}" if stack else "an unknown line"
    return Break(source, _cause(message), skipped)


def _cause(message: str) -> str:
    headline = message.strip().partition("\n")[0]
    return _PLAIN_CAUSES.get(headline.partition(" ")[0], headline)
