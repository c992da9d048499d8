"""`explain`: the real backend, on fake tensors, for a target that need not be present."""

import contextlib
import copy
import functools
import inspect
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rocmfx import _torch, targets
from rocmfx._torch import dynamo
from rocmfx.backend import Backend
from rocmfx.options import Options, read_options
from rocmfx.reporting.decisions import Report
from rocmfx.reporting.dumps import Dump
from rocmfx.targets import Target

StandIn = Callable[[Tensor], Tensor]


def explain(
    model: Callable[..., Any],
    *args: Any,
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Report:
    """What rocmfx would do to `model(*args, **kwargs)` in inference, without compiling it.

    `target` is an architecture or a card, such as `"gfx942"` or `"mi300x"`. By default it is the
    one in `emulate`, else this machine's GPU, else gfx942. Weights and inputs may be on `meta`.
    Nothing is timed: `select="measure"` is answered by the fixed rules of `"heuristic"`.
    """
    return dry_run(model, args, kwargs, targets.named(target) if target else None, options)


def dry_run(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    target: Target | None,
    options: Mapping[str, Any] | None,
    trains: bool = False,
) -> Report:
    """`explain`, for a model whose own keywords may be called `target` or `options`."""
    chosen, model = read_options(options), dynamo.unwrapped(model)
    if not callable(model):
        raise TypeError(
            f"rocmfx: explain needs a module or a function, not a {type(model).__name__}"
        )
    where = target or _default_target(chosen)
    run = functools.partial(_run, model, args, kwargs, where, dict(options or {}), trains)
    try:
        # Dynamo fails on meta tensors in common models, and fake GPU tensors need a driver.
        with _torch.FakeTensorMode(allow_non_fake_inputs=True) as mode:
            report = run(functools.partial(_torch.fake_on_cpu, mode))
    except Exception as error:  # the model branches on values, or holds tensors out of our reach
        report = _run_for_real(run, error)
    report.note(f"a dry run for {where.name}. On a GPU, rocmfx checks and times each choice first.")
    if trains:
        report.note("the shares are of the forward's arithmetic.")
    if where.vendor == "amd" and not where.is_rdna and "aiter" in chosen.providers:
        report.note("it assumes that aiter is installed; leave it out of `providers` if it is not.")
    return report


def _run_for_real(run: Callable[[StandIn], Report], on_fakes: Exception) -> Report:
    """Run on copies of the inputs and buffers. `on_fakes` is why fake ones would not do."""
    devices = set[str]()

    def copy_of(tensor: Tensor) -> Tensor:
        devices.add(tensor.device.type)
        return tensor if isinstance(tensor, nn.Parameter) else tensor.clone()

    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    try:
        with torch.random.fork_rng(gpus):
            return run(copy_of)
    except Exception as error:
        if "meta" not in devices or not isinstance(on_fakes, _torch.NEEDS_VALUES):
            raise
        raise ValueError(
            f"rocmfx: the model reads a tensor's values at {_line_of(on_fakes)}, and tensors on "
            "meta have none: explain it with real weights and inputs, which FILE.py:FUNCTION "
            "can give to the command"
        ) from error


def _line_of(error: Exception) -> str:
    """The innermost line outside torch that led to it."""
    frames, folder = traceback.extract_tb(error.__traceback__), Path(torch.__file__).parent
    outside = [x for x in frames if folder not in Path(x.filename).parents]
    line = next(x for x in reversed(outside) if not x.filename.startswith("<"))
    return f"{line.filename}:{line.lineno}"


def _default_target(options: Options) -> Target:
    if options.emulate:
        return options.emulate
    if torch.cuda.is_available():
        return targets.of_device(torch.device("cuda"))
    return targets.named("gfx942")


def _call(model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return model(*args, **kwargs)


def _run(
    model: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    target: Target,
    options: dict[str, Any],
    trains: bool,
    stand_in: StandIn,
) -> Report:
    """Trace the model with `stand_in(t)` in the place of each of its tensors and inputs."""
    report, made = Report(), dict[int, Any]()
    dumps: list[tuple[Dump, Report]] = []  # written only if this attempt comes to its end

    def once(tensor: Tensor) -> Tensor:  # tied weights stay tied
        if id(tensor) not in made:
            made[id(tensor)] = stand_in(tensor)
        return made[id(tensor)]

    modules = _modules_of(model, args, kwargs)
    with dynamo.leaving_no_trace(), torch.set_grad_enabled(trains), _standing_in(modules, once):
        args, kwargs = _torch.tree_map(functools.partial(_argument, stand_in=once), (args, kwargs))
        entry = types.FunctionType(_call.__code__.replace(), globals())  # with no history in Dynamo
        backend = Backend(
            compiler=lambda graph, *unused: graph.forward,
            record=report.extend,
            dry_run=target,
            write_dump=lambda dump, decided: dumps.append((dump, decided)),
        )
        with dynamo.naming_from(modules):
            torch.compile(entry, backend=backend, dynamic=False, options=options)(
                model, args, kwargs
            )
    for dump, decided in dumps:
        dump.write(decided)
    return report


def _argument(given: Any, stand_in: StandIn, depth: int = 3) -> Any:
    """A copy of an argument. Objects such as KV caches hold tensors, and the model changes them."""
    if isinstance(given, Tensor):
        return stand_in(given)
    if callable(given) or not depth or not _holds_tensors(given, depth):
        return given
    inner = functools.partial(_argument, stand_in=stand_in, depth=depth - 1)
    duplicate = copy.copy(given)
    before, after = vars(given), _torch.tree_map(inner, vars(given))
    pairs = zip(_torch.tree_leaves(before), _torch.tree_leaves(after))
    moves = {old.device: new.device for old, new in pairs if isinstance(old, Tensor)}
    # A cache remembers its tensors' device, and makes more tensors there.
    vars(duplicate).update(_torch.tree_map_only(torch.device, lambda x: moves.get(x, x), after))
    return duplicate


def _holds_tensors(given: Any, depth: int) -> bool:
    if isinstance(given, Tensor):
        return True
    held = (
        _torch.tree_leaves(getattr(given, "__dict__", {})) if depth and not callable(given) else []
    )
    return any(_holds_tensors(each, depth - 1) for each in held)


def _modules_of(model: Any, *arguments: Any) -> list[nn.Module]:
    """The model itself, or the modules that a function can be seen to reach."""
    reached = [model, getattr(model, "__self__", None), arguments]
    if isinstance(model, functools.partial):
        reached += _modules_of(model.func, model.args, model.keywords)
    elif inspect.isfunction(model):
        variables = inspect.getclosurevars(model)
        reached += [*variables.nonlocals.values(), *variables.globals.values()]
    return [each for each in _torch.tree_leaves(reached) if isinstance(each, nn.Module)]


@contextlib.contextmanager
def _standing_in(roots: list[nn.Module], stand_in: StandIn) -> Iterator[None]:
    """Swap every tensor that the modules hold, then undo that and whatever a call has stored."""
    modules = dict.fromkeys(module for root in roots for module in root.modules())
    tables = [table for module in modules for table in _torch.attribute_tables(module)]
    saved = [dict(table) for table in tables]
    try:
        for table in tables:
            table.update({name: stand_in(x) for name, x in table.items() if isinstance(x, Tensor)})
        yield
    finally:
        for table, before in zip(tables, saved):
            table.clear()
            table.update(before)
