"""The tool that fills docs/benchmarks.md, on made-up runs."""

import pytest

from benchmarks.page import gains
from benchmarks.page.__main__ import write
from rocmfx.bench.comparison import on_gpu
from rocmfx.bench.suite import decoding, linear, runner, steps
from rocmfx.bench.suite.record import Outcome, Record
from rocmfx.messages import UsageError
from tests.test_suite import comparison

STEP, WATCHING = "8 Llama-8B layers, batch 1", "watching 224 weights"


def saved(path, outcomes, machine="a GPU"):
    groups, goals = runner.suite()
    Record(machine, runner.chosen(groups, ()), goals, outcomes=outcomes).save(path)
    return path


def test_a_run_that_was_cut_off_and_its_rest_fill_the_page(tmp_path):
    times = {"inductor": 1300, "rocmfx": 1000, steps.TUNED: 1200, decoding.UNFUSED: 1100}
    beside = {on_gpu(name): us for name, us in times.items()} | {steps.LIMIT: 850}
    step = comparison(STEP, 1400, 1050, **beside)
    step.figures.update(
        {steps.launch_count(x).name: n for x, n in (("inductor", 14), ("rocmfx", 5))}
    )
    first = {
        STEP: Outcome(step),
        "QKV M=1": Outcome(comparison("QKV M=1", ours=11)),
        WATCHING: Outcome({linear._WATCHING: 0.5}),
    }
    later = {STEP: Outcome(failure="it broke"), "QKV M=1": Outcome(comparison("QKV M=1"))}
    runs = [saved(tmp_path / "a.json", first), saved(tmp_path / "b.json", later)]
    page, plot = tmp_path / "page.md", tmp_path / "gains.svg"
    markers = (f"Prose.\n<!-- {x} -->\n<!-- end of {x} -->\n" for x in ("run", *runner.SUITE))
    page.write_text("".join(markers))

    write(runs[:1], page)
    assert "**0.9091x, goal 1.8**" in page.read_text() and "| **QKV M=1** |" in page.read_text()
    drawn = plot.read_text()
    assert "QKV M=16" in write(runs, page).missing
    text = page.read_text()
    assert "| QKV M=1 | 10.0 | 5.0 | 2.00x, goal 1.8 |" in text and "0.909" not in text
    assert (
        f"| {STEP} | 1300 (1400) | 1200 | 1100 | 1000 (1050) | 1.30x (1.33x) | 850 "
        "| **0.85, goal 0.9** | 14 to 5, goal at most 6 |"
    ) in text
    assert "0.50, goal at most 1 |" in text and "| QKV M=1: gain |" not in text
    assert "| QKV M=16: gain | 1.8 | **not run** |" in text and "2 of 2 rows" in text
    assert text.count("Prose.") == 11
    assert plot.read_text() == drawn and "1.33x" in drawn and "QKV" not in drawn
    assert gains._PANELS.keys() <= runner.suite()[0].keys()

    with pytest.raises(UsageError, match="is from another GPU"):
        write([runs[0], saved(tmp_path / "c.json", later, "another GPU")], page)
    with pytest.raises(UsageError, match="is no saved run"):
        write([page], page)
    page.write_text(text.replace("<!-- decoding -->", ""))
    with pytest.raises(UsageError, match="needs one <!-- decoding -->"):
        write(runs, page)
