import inspect

import pytest
import torch
from torch._dynamo.symbolic_convert import InstructionTranslator

import rocmfx
from tests.support import compiled, normal


@torch.compiler.disable
def hidden(x):
    return x @ x


def in_the_middle(x):
    y = x.sin()
    y = hidden(y)  # here
    return y.cos()


def before_any_op(x):
    torch._dynamo.graph_break()  # here
    return x.cos()


def on_a_value(x):
    if x.sum() > 0:  # here
        return x.sin()
    return x.cos()


def in_a_callee(x):
    return on_a_value(x.abs()) + 1


def in_a_loop(x):
    for _ in range(2):
        x = in_the_middle(x)
    return x


def last_of_all(x):
    x = x.sin()
    torch._dynamo.graph_break()
    for _ in range(2):
        if x.sum() > 0:  # here
            x = x @ x
    return x


def marked_line(function):
    lines, first = inspect.getsourcelines(function)
    return f"{__file__}:{first + next(i for i, x in enumerate(lines) if '# here' in x)}"


def by_compiling(function):
    run = compiled(function)
    torch.compiler.reset()  # which takes every callback out of Dynamo
    run(normal(4, 4))
    return rocmfx.report()


def by_explaining(function):
    return rocmfx.explain(function, normal(4, 4))


@pytest.mark.parametrize("report_on", [by_compiling, by_explaining])
@pytest.mark.parametrize(
    ("function", "holder", "cause"),
    [
        (in_the_middle, in_the_middle, "torch.compiler.disable()"),
        (before_any_op, before_any_op, "graph_break()"),
        (on_a_value, on_a_value, "Data-dependent branching"),
        (in_a_callee, on_a_value, "Data-dependent branching"),
        (in_a_loop, in_the_middle, "torch.compiler.disable()"),
    ],
)
def test_a_break_is_listed_once_with_its_line_and_cause(report_on, function, holder, cause):
    report = report_on(function)
    (found,) = report.graph_breaks
    assert found.startswith(f"{marked_line(holder)}: ") and cause in found
    assert "1 graph break, part of the model was never seen" in report.summary()
    assert f"Graph break at {found}" in str(report)


@pytest.mark.skipif(
    not hasattr(InstructionTranslator, "raise_loop_graph_break"),
    reason="this torch keeps no record of a break in a loop",
)
@pytest.mark.parametrize("report_on", [by_compiling, by_explaining])
def test_code_that_no_graph_comes_from_is_named(report_on):
    report = report_on(last_of_all)
    assert report.graph_breaks[1:] == [f"{marked_line(last_of_all)}: Data-dependent branching"]
    assert "runs uncompiled" in report.notes[0]


def test_other_backends_breaks_and_dry_runs_stay_out_of_the_report():
    x = normal(4, 4)
    compiled(torch.sin)(x)
    torch.compile(last_of_all, backend="eager")(x)
    assert by_explaining(on_a_value).graph_breaks
    compiled(torch.cos)(x)
    assert rocmfx.report().graph_breaks == [] and "never seen" not in str(rocmfx.report())


def test_reset_forgets_breaks():
    assert by_compiling(on_a_value).graph_breaks
    rocmfx.reset()
    assert rocmfx.report().graph_breaks == []
