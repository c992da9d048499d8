"""What the tests share."""

import contextlib
import copy

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import rocmfx
from rocmfx import accuracy, strided, targets
from rocmfx.kernels.base import why_no_gluon, why_not_gpu

GLUON_TARGETS = ("gfx942", "gfx950", "gfx1250")
RDNA_TARGETS = ("gfx1100", "gfx1151", "gfx1201")
OUR_PROVIDERS = ["gluon", "triton"]


def skip_if_triton_is_too_old(reason):
    """Skip the test if `reason`, a kernel's refusal, asks for a newer Triton."""
    if reason and "update Triton" in reason:
        pytest.skip(reason)


needs_gluon = pytest.mark.skipif(why_no_gluon() is not None, reason=why_no_gluon() or "")


def skip_without_row_scales():
    """On an older torch, a CPU's `_scaled_mm` takes only one scale for each matrix."""
    codes, scales = torch.ones(16, 16).to(torch.float8_e4m3fn), torch.ones(16, 1)
    try:
        torch._scaled_mm(codes, codes.T, scales, scales.T, out_dtype=torch.bfloat16)
    except RuntimeError:
        pytest.skip("this torch has no FP8 product with row scales for a CPU")


def gluon_or(name, otherwise):
    """The Gluon kernel that a test expects, or the one that serves where Triton is too old."""
    return otherwise if why_no_gluon() else name


def compiled(function, *, dynamic=False, fullgraph=False, with_inductor=False, **options):
    """`function` under rocmfx: forced, strict and emulating gfx942, unless `options` say otherwise.

    Inductor takes seconds a graph on a CPU, so by default the rewritten graph runs as it is.
    """
    from rocmfx.backend import Backend

    options = {"emulate": "gfx942", "select": "force", "strict": True} | options
    if options["emulate"] == "gfx1250":  # which Triton 3.5 does not know
        skip_if_triton_is_too_old(why_not_gpu(targets.named("gfx1250")))
    backend = "rocmfx" if with_inductor else Backend(lambda graph, inputs, settings: graph.forward)
    return torch.compile(
        function, backend=backend, dynamic=dynamic, fullgraph=fullgraph, options=options
    )


def applied(pass_name, report=None):
    """The kernel of each rewrite by this pass."""
    decisions = (report or rocmfx.report()).decisions
    return [d.kernel for d in decisions if d.pass_name == pass_name and d.applied]


def refused(pass_name, report=None):
    """The reason of each refusal by this pass."""
    decisions = (report or rocmfx.report()).decisions
    return [d.reason for d in decisions if d.pass_name == pass_name and not d.applied]


@contextlib.contextmanager
def poisoned():
    """Make `torch.empty` fill floats with NaN and integers with their maximum."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before)


def solve(kernel, problem, target, tile=None):
    """Run one kernel on poisoned outputs: interpreted for CPU tensors, for real on a GPU."""
    target = targets.named(target) if isinstance(target, str) else target
    skip_if_triton_is_too_old(reason := kernel.why_illegal(problem, target))
    assert reason is None, reason
    tile = kernel.tiles(problem, target)[0] if tile is None else tile
    with poisoned():
        return kernel.apply(problem, kernel.pack(problem, target), target, tile)


def in_float64(tensor):
    return accuracy.widened(tensor, torch.float64)


def assert_as_accurate(got, eager, truth):
    """`got` looks like `eager`, and its error is at most twice eager's, or one rounding."""
    assert (got.shape, got.dtype) == (eager.shape, eager.dtype)
    if got.numel():
        strides = [
            (a, b) for a, b, size in zip(got.stride(), eager.stride(), got.shape) if size > 1
        ]
        assert all(a == b for a, b in strides), f"strides {got.stride()}, not {eager.stride()}"
    allowed = max(2 * accuracy.error(eager, truth), torch.finfo(got.dtype).eps / 2)
    assert accuracy.error(got, truth) <= allowed < 1


def normal(*shape, dtype=torch.bfloat16, device="cpu"):
    return torch.randn(shape, device=device).to(dtype)


def with_gradients(run, inputs, trained=()):
    """The results of `run(*inputs)`, then the gradient of each input and weight that needs one."""
    with torch.enable_grad():
        results = tree_leaves(run(*inputs))
        ends, generator = [x for x in results if x.requires_grad], torch.Generator().manual_seed(0)
        upstream = [torch.randn(x.shape, generator=generator).bfloat16().to(x) for x in ends]
        leaves = [x for x in (*tree_leaves(inputs), *trained) if getattr(x, "requires_grad", False)]
        gradients = torch.autograd.grad(ends, leaves, upstream, materialize_grads=True)
    return [x.detach() for x in results], gradients


def check_gradients(model, *args, run=None, **options):
    """`check`, for the results and for the gradient of each input and weight that needs one."""

    def outcome(function, module, widen):
        inputs = tree_map_only(
            torch.Tensor, lambda x: widen(strided.copy_of(x)).requires_grad_(x.requires_grad), args
        )
        weights = module.parameters() if isinstance(module, torch.nn.Module) else ()
        return with_gradients(function, inputs, list(weights))

    wide = copy.deepcopy(model).double() if isinstance(model, torch.nn.Module) else model
    truths, eagers = outcome(wide, wide, in_float64), outcome(model, model, lambda x: x)
    run = compiled(model, **options) if run is None else run
    results, gradients = outcome(run, model, lambda x: x)
    for triple in zip(results, eagers[0], truths[0], strict=True):
        assert_as_accurate(*triple)
    for got, eager, truth in zip(gradients, eagers[1], truths[1], strict=True):
        assert_as_accurate(got.contiguous(), eager.contiguous(), truth)
    return gradients


def trained(pass_name, report=None):
    """The backward kernel of each rewrite by this pass."""
    decisions = (report or rocmfx.report()).decisions
    return [d.backward_kernel for d in decisions if d.pass_name == pass_name and d.applied]


def check(model, *args, run=None, **options):
    """Compile `model`, unless `run` is that already, and compare it with eager and with float64."""

    def fresh(widen):  # the model may write to its inputs
        return tree_map_only(torch.Tensor, lambda x: widen(strided.copy_of(x)), args)

    wide = copy.deepcopy(model).double() if isinstance(model, torch.nn.Module) else model
    truths, eagers = wide(*fresh(in_float64)), model(*fresh(lambda x: x))
    results = (compiled(model, **options) if run is None else run)(*args)
    for triple in zip(*map(tree_leaves, (results, eagers, truths)), strict=True):
        assert_as_accurate(*triple)
    return results
