import json
import logging
import os

import pytest
import torch
from torch import nn

import rocmfx
from tests.support import applied, check, compiled, normal, refused


class Stack(nn.Module):
    def __init__(self, layers=3, breaks=False):
        super().__init__()
        self.blocks = nn.ModuleList(Block(breaks) for _ in range(layers))
        self.head = nn.Linear(20, 16)  # which no kernel takes
        self.bfloat16()

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x[..., :20])


class Block(nn.Module):
    def __init__(self, breaks):
        super().__init__()
        self.up, self.breaks = nn.Linear(32, 32), breaks

    def forward(self, x):
        if self.breaks:
            torch._dynamo.graph_break()
        return self.up(x).sin()


def modules():
    return {d.module: d.applied for d in rocmfx.report().decisions}


def test_the_table_folds_repeated_layers():
    compiled(Stack())(normal(2, 32))
    rows = [line.split() for line in str(rocmfx.report()).splitlines()]
    assert rows[1][:4] == ["linear", "blocks.*.up", "3", "triton.linear"]
    assert " ".join(rows[2]).startswith(
        "linear head 1 - 9.4% K=20 is not a multiple of 32 [tests/test_reports.py:"
    )
    assert "3 of 4 places, with 90.6% of the matrix arithmetic, and 6 KiB" in str(rocmfx.report())


@pytest.mark.parametrize(("columns", "is_beside"), [(60, False), (120, True)])
def test_the_table_fits_a_terminal_and_says_a_reason_once(columns, is_beside, monkeypatch):
    why = " ".join(f"word{n}" for n in range(40))
    report = rocmfx.Report([rocmfx.Decision("linear", x, False, None, why) for x in "qk"])
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setattr(os, "isatty", lambda descriptor: True)
    lines = str(report).splitlines()
    assert max(map(len, lines)) <= columns and ("word0" in lines[1]) == is_beside
    assert f"linear q 1 - - {why} linear k 1 - - (as above)" in " ".join(str(report).split())


def test_json_holds_every_decision_and_reset_forgets_them():
    compiled(Stack())(normal(2, 32))
    content = json.loads(rocmfx.report().to_json())
    assert content["version"] == 1 and content["packed_bytes"] == 3 * 32 * 32 * 2
    head = content["decisions"][-1]
    assert (head["pass_name"], head["module"], head["applied"], head["kernel"]) == (
        "linear",
        "head",
        False,
        None,
    )
    assert head["source"].startswith(__file__)
    rocmfx.reset()
    assert rocmfx.report().decisions == []


def test_decisions_reach_logging(caplog):
    with caplog.at_level(logging.INFO, "rocmfx"):
        compiled(Stack(1))(normal(2, 32))
    assert "linear head: left to Inductor: K=20 is not a multiple of 32" in caplog.messages


def test_a_graph_with_nothing_to_match_says_so():
    compiled(torch.sin)(torch.ones(2))
    assert refused("graph") == ["it holds nothing that an enabled pass looks for"]


def test_cpu_tensors_without_emulation_are_told_the_mend():
    compiled(Stack(1), emulate=None)(normal(2, 32))
    assert 'emulate="gfx942"' in refused("linear")[0]


@pytest.mark.parametrize("glob", ["blocks.1.*", "blocks.1", "*.1.up", "blocks.[1].up"])
def test_exclude_takes_globs_and_parents(glob):
    check(Stack(), normal(2, 32), exclude=[glob])
    assert modules() == {
        "blocks.0.up": True,
        "blocks.1.up": False,
        "blocks.2.up": True,
        "head": False,
    }


@pytest.mark.parametrize("index", [0, 2])
def test_exclude_tells_apart_blocks_that_would_share_a_graph(index):
    compiled(Stack(breaks=True), exclude=f"blocks.{index}.*")(normal(2, 32))
    assert modules() == {f"blocks.{i}.up": i != index for i in range(3)}


def test_a_glob_that_matches_nothing_is_pointed_out():
    compiled(Stack(1), exclude="haed")(normal(2, 32))
    assert "'haed' in exclude matches no module. The nearest is 'head'" in str(rocmfx.report())


def test_names_are_whole_after_a_graph_break():
    compiled(Stack(1, breaks=True))(normal(2, 32))
    assert modules()["blocks.0.up"]


def test_names_are_relative_to_a_model_that_a_function_calls():
    model = Stack(1)
    compiled(lambda x: model(x) * 2)(normal(2, 32))
    assert list(modules()) == ["blocks.0.up", "head"]


def test_dumps_hold_both_sides_of_each_pass_and_the_report(tmp_path):
    root = tmp_path / "my dümps 目录"
    for _ in range(2):
        torch.compiler.reset()
        compiled(Stack(1), dump_dir=str(root))(normal(2, 32))
    first, second = sorted(root.iterdir())
    (before,), (after,) = (second.glob(f"?_linear_{side}.py") for side in ("before", "after"))
    assert "rocmfx.linear" not in before.read_text() and "rocmfx.linear" in after.read_text()
    assert len(json.loads((first / "report.json").read_text())["decisions"]) == 2


def test_an_unwritable_dump_folder_warns_once_and_the_model_runs(tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="no dump was written") as caught:
        check(Stack(1, breaks=True), normal(2, 32), dump_dir=tmp_path / "file" / "dumps")
    assert len([x for x in caught if "rocmfx" in str(x.message)]) == 1 and applied("linear")


@pytest.mark.parametrize("name", ['a"/<b>', "../x", "naïve name", "{0}%s"])
def test_odd_module_names_stay_text(name, tmp_path):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self._modules[name] = nn.Linear(32, 32, dtype=torch.bfloat16)

        def forward(self, x):
            return self._modules[name](x)

    check(Odd(), normal(2, 32), dump_dir=tmp_path / "in" / "dumps")
    assert modules() == {name: True} and name in str(rocmfx.report())
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert {path.parent for path in files} == {tmp_path / "in" / "dumps" / "graph_0"}
    assert (
        json.loads((files[0].parent / "report.json").read_text())["decisions"][0]["module"] == name
    )
