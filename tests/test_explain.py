import copy
import json

import pytest
import torch
from torch import nn

import rocmfx
from tests.experts import spellings
from tests.support import applied, compiled, normal
from tests.test_reports import Stack

FORCE = {"select": "force", "providers": ["triton"]}


def summary(report):
    return [(d.pass_name, d.module, d.kernel, d.reason) for d in report.decisions]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_explain_predicts_the_compile_and_stays_out_of_its_report(device):
    model, x = Stack(), normal(2, 32)
    predicted = rocmfx.explain(
        copy.deepcopy(model).to(device), x.to(device), target="mi300x", options=FORCE
    )
    assert rocmfx.report().decisions == []
    compiled(model, **FORCE)(x)
    assert summary(predicted) == summary(rocmfx.report())


def test_explain_takes_a_function_and_keywords():
    model = Stack(2).to("meta")
    report = rocmfx.explain(
        lambda x, times: model(x) * times, normal(2, 32), times=2, options=FORCE
    )
    assert len(applied("linear", report)) == 2


def test_explain_says_when_it_assumes_aiter():
    model, x = Stack(1), normal(2, 32)
    assert "assumes that aiter" in str(rocmfx.explain(model, x, target="gfx950"))
    assert "aiter" not in str(rocmfx.explain(model, x, target="gfx950", options=FORCE))
    assert "aiter" not in str(rocmfx.explain(model, x, target="h100"))
    assert "assumes that aiter" not in str(rocmfx.explain(model, x, target="rx7900xtx"))


class Restless(nn.Module):
    """Changes its buffers, its input and an attribute, draws random numbers, and may branch."""

    def __init__(self, branches):
        super().__init__()
        self.layer, self.norm = nn.Linear(32, 32), nn.BatchNorm1d(32)
        self.branches, self.last = branches, None
        self.bfloat16()

    def forward(self, x):
        self.last = x.add_(torch.rand_like(x))
        if self.branches and x.abs().sum() < 0:
            return x
        return self.norm(self.layer(x))


@pytest.mark.parametrize("branches", [False, True])
def test_explain_changes_nothing(branches):
    model, x = Restless(branches), normal(4, 32)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    assert applied("linear", rocmfx.explain(model, x, options=FORCE)) == ["triton.linear"]
    torch.testing.assert_close(
        (model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0
    )
    assert model.last is None


def test_only_the_attempt_that_finishes_leaves_dumps(tmp_path):
    options = FORCE | {"dump_dir": tmp_path / "dumps"}
    report = rocmfx.explain(Restless(branches=True), normal(4, 32), options=options)
    dumped = [json.loads(x.read_text()) for x in tmp_path.glob("dumps/*/report.json")]
    assert sum(len(x["decisions"]) for x in dumped) == len(report.decisions)


def test_a_model_on_meta_that_branches_on_values_gets_one_line(tmp_path):
    model, x = Restless(branches=True).to("meta"), normal(4, 32, device="meta")
    with pytest.raises(ValueError, match=r"values at .*test_explain\.py:\d+, .* real weights"):
        rocmfx.explain(model, x, options={"dump_dir": tmp_path / "dumps"})
    assert not (tmp_path / "dumps").exists()


@pytest.mark.parametrize(
    ("rows", "provider", "rule"),
    [
        (16, "triton", "M=16 is at most 64 rows and N*K=2097152 (N=2048, K=1024) is 1048576 or"),
        (512, "aiter", "N*K=2097152 (N=2048, K=1024) is 1048576 or more"),
    ],
)
def test_a_choice_by_rule_gives_the_rule_and_its_numbers(rows, provider, rule):
    layer = nn.Linear(1024, 2048, dtype=torch.bfloat16, device="meta")
    report = rocmfx.explain(
        layer, normal(rows, 1024), target="gfx942", options={"providers": provider}
    )
    assert report.decisions[0].applied and report.decisions[0].reason.startswith(rule)


def test_experts_give_their_rule_and_its_numbers():
    model = spellings.WithRouter(spellings.Block(spellings.by_sorting))
    inputs = normal(5, spellings.H), normal(5, spellings.E)
    report = rocmfx.explain(model, *inputs, target="gfx942")
    reasons = {x.kernel: x.reason for x in report.decisions if x.applied}
    choice = f"{spellings.K} of {spellings.E} experts"
    assert reasons["triton.experts"].startswith(f"each of M=5 tokens goes to {choice}")


def test_a_router_that_is_fp32_on_purpose_is_not_told_to_be_cast():
    router = nn.Linear(32, 16)
    (decision,) = rocmfx.explain(lambda x: router(x.float()), normal(2, 32)).decisions
    assert "on purpose" in decision.reason and "cast" not in decision.reason


@pytest.mark.parametrize("breaks", [False, True])
def test_many_explains_leave_dynamo_as_it_was(breaks):
    model = Stack(1, breaks)
    for rows in range(2, 12):
        assert applied("linear", rocmfx.explain(model, normal(rows, 32), options=FORCE))
    compiled(model, dynamic=None)(normal(20, 32))
    assert next(d for d in rocmfx.report().decisions if d.applied).problem.startswith(
        "bf16[20, 32]"
    )


def test_explain_names_the_nearest_target():
    with pytest.raises(ValueError, match="Did you mean 'mi300x'"):
        rocmfx.explain(Stack(1), normal(2, 32), target="mi3000x")


def test_the_models_own_error_comes_through():
    with pytest.raises(Exception, match="32"):
        rocmfx.explain(Stack(1), normal(2, 64))
