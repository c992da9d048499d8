"""The evidence in docs/amd.md: it lapses when a kernel changes, and only a pass renews it."""

import functools
import random
import types

import pytest
import torch

from rocmfx import _triton, targets
from rocmfx.checks import subprocesses, verify
from rocmfx.cli import check
from rocmfx.messages import UsageError
from scripts.evidence import records, renewing, table
from scripts.evidence.records import Claim, Record
from scripts.evidence.sources import Sources

FILES = {
    "add/kernel.py": '''
"""Adds."""
from rocmfx.kernels import tiles
from rocmfx.kernels.base import Kernel
from rocmfx.kernels.shared import step as advance

class Add(Kernel):
    """A kernel."""
    def refusal(self, problem):
        return "too wide"
    def apply(self, problem):
        return advance(problem, tiles.ADD)  # a comment

class Other(Kernel):
    def apply(self, problem):
        return tiles.OTHER, 11
''',
    "shared/__init__.py": "from rocmfx.kernels.shared.steps import step\n",
    "shared/steps.py": """
from triton import language as tl
def step(x, tile):
    return _inner(x) + 12
def _inner(x):
    return tl.exp(x * 13)
def unused(x):
    return x + 14
""",
    "tiles.py": """
ADD = {"gfx942": 15}
ADD["gfx950"] = 16
ADD.update(sm_90=17)
OTHER = {"gfx942": 18}
""",
    "base.py": "class Kernel:\n    parts = 19\n",
}
CHANGES = [
    *((str(n), "99") for n in (12, 13, 15, 16, 17)),
    ("from triton import language", "from gluon import language"),
    ("advance(problem, tiles.ADD)", "advance(tiles.ADD, problem)"),
]
NO_CHANGES = [
    *((str(n), "99") for n in (11, 14, 18, 19)),
    *((words, "reworded") for words in ("Adds.", "A kernel.", "a comment", "too wide")),
    ("(x * 13)", "(\n        x * 13,\n    )"),
]


def digest(root, *edits):
    for name, text in FILES.items():
        for old, new in edits:
            text = text.replace(old, new)
        file = root / "rocmfx" / "kernels" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    for package in ("", "add"):
        (root / "rocmfx" / "kernels" / package / "__init__.py").touch()
    return Sources(root).digest("rocmfx.kernels.add.kernel.Add")


def test_a_digest_follows_what_a_kernel_uses_and_nothing_else(tmp_path):
    assert all(old in "".join(FILES.values()) for old, _ in CHANGES + NO_CHANGES)
    first, rng = digest(tmp_path), random.Random(0)
    assert len({first, *(digest(tmp_path, edit) for edit in CHANGES)}) == 1 + len(CHANGES)
    for _ in range(10):
        assert digest(tmp_path, *rng.sample(NO_CHANGES, 5)) == first


def test_a_rule_counts_if_the_kernel_computes_with_it(tmp_path):
    used = "advance(problem,", "advance(self.refusal(problem),"
    assert digest(tmp_path, used) != digest(tmp_path, used, ("too wide", "reworded"))


def test_a_digest_is_the_same_on_every_python(tmp_path):
    assert digest(tmp_path, ("tl.exp(x * 13)", 'f"{x:>{13}}é"')) == "5c95a1854375c6bf"


def test_no_digest_is_given_for_source_that_cannot_be_followed(tmp_path):
    with pytest.raises(LookupError, match="Add is not defined"):
        digest(tmp_path, ("class Add", "class Renamed"))
    with pytest.raises(ValueError, match="import by full name"):
        digest(tmp_path, ("rocmfx.kernels.shared.steps", ".steps"))


@pytest.mark.parametrize(
    ("name", "target", "recorded", "expected"),
    [
        ("triton.x", "sm_90", {"ran": "new"}, "ran"),
        ("triton.x", "sm_90", {"ran": "old"}, "lapsed"),
        ("triton.x", "sm_90", {"ran": None}, "lapsed"),
        ("triton.x", "sm_90", {}, "not run"),
        ("triton.x", "gfx942", {}, "compiled"),
        ("triton.x", "gfx942", {"emulated": "old"}, "lapsed"),
        ("triton.x", "gfx942", {"ran": "old", "emulated": "new"}, "emulated"),
        ("triton.x", "gfx942", {"ran": "new", "emulated": "new"}, "ran"),
        ("aiter.x", "gfx942", {}, "contract"),
        ("aten.x", "sm_90", {}, "PyTorch"),
    ],
)
def test_a_cell_gives_the_strongest_evidence_that_holds(name, target, recorded, expected):
    kernel = types.SimpleNamespace(name=name, provider=name.partition(".")[0])
    known = {Claim(name, target, word): Record(x, "") for word, x in recorded.items()}
    known[Claim(name, "gfx950", "ran")] = Record("new", "")
    assert table.cell(kernel, targets.named(target), "new", known) == expected


@pytest.mark.skipif(_triton.VERSION < table.TRITON, reason="older Tritons get fewer kernels")
def test_the_manuals_table_is_up_to_date():
    page, known = table.PAGE.read_text(), records.load()
    assert page == table.with_table(page, table.table(known)), "python -m scripts.evidence table"
    assert {claim.kernel for claim in known} <= {x.name for _, x in verify.all_kernels()}


@pytest.mark.parametrize(
    ("text", "words"),
    [("<<<<<<<", "cannot be read"), ("[]", "cannot be read"), ('{"version": 2}', "version 2")],
)
def test_damaged_records_are_refused(text, words, tmp_path):
    (tmp_path / "records.json").write_text(text)
    with pytest.raises(UsageError, match=words):
        records.load(tmp_path / "records.json")


def test_renewing_records_only_the_kernels_that_pass(monkeypatch, tmp_path, capsys):
    names = "triton.router", "triton.quant_8bit", "triton.mxfp4_quant", "aiter.dynamic_mxfp4_quant"
    kernels = {x.name: x for _, x in verify.all_kernels() if x.name in names}
    now = {name: records.digest_of(x, Sources()) for name, x in kernels.items()}
    good, newly_bad, bad, _ = (Claim(name, "gfx950", "ran") for name in names)
    before = {
        good: Record("old", "then"),
        newly_bad: Record(now[newly_bad.kernel], "then"),
        good._replace(word="emulated"): Record("old", "then"),
    }
    records.save(before, file := tmp_path / "records.json")

    def verify_on_a_gpu(name, target, device, quick):
        if name != good.kernel or quick:
            raise verify.WrongResult("it is wrong")
        return [0.0]

    monkeypatch.setattr(check, "present_gpu", lambda: None)
    with pytest.raises(UsageError, match="only a GPU"):
        renewing.renew(file=file)
    monkeypatch.setattr(check, "present_gpu", lambda: targets.named("gfx950"))
    monkeypatch.setattr(check, "kernels_for", lambda target: list(kernels.values()))
    monkeypatch.setattr(check.aiter_library, "why_absent", lambda: "it is not installed")
    monkeypatch.setattr(verify, "verify", verify_on_a_gpu)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "A card")
    with pytest.raises(UsageError, match="no kernel for gfx950 has 'ruoter'"):
        renewing.renew("ruoter", file=file)

    assert renewing.renew(file=file) == 2
    after = records.load(file)
    assert after[good].digest == now[good.kernel] and after[good].on.startswith("A card, torch")
    assert after == before | {good: after[good], newly_bad: Record(None, "then")}
    assert f"{bad.kernel}: **FAILED**: WrongResult: it is wrong" in capsys.readouterr().out
    renewing.renew(lapsed=True, file=file)
    assert good.kernel not in capsys.readouterr().out


@pytest.mark.gpu
def test_renewing_on_this_gpu(tmp_path):
    """In a new process, as this one may have opened the GPU."""
    records.save({}, file := tmp_path / "records.json")
    job = functools.partial(renewing.renew, "triton.router", file=file)
    transcript = subprocesses.run_afresh(job, seconds=600)
    assert [claim.kernel for claim in records.load(file)] == ["triton.router"], transcript
