"""A dump's page, in a real browser."""

import os
import re
import shutil
import subprocess

import pytest
import torch
from torch import nn

from rocmfx.reporting import page
from rocmfx.reporting.decisions import Decision, Report
from tests.support import compiled, normal

BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)
# The page has no script of its own. This one reports what the browser made of it.
PROBE = """<script>
document.querySelectorAll("details").forEach(x => x.open = true);
const count = selector => document.querySelectorAll(selector).length;
const drawn = [...document.querySelectorAll("svg rect")].filter(x => x.getBBox().width);
document.title = ["facts", drawn.length, count("g.replaced"), count("g.refused"), count("b, img"),
                  count("script"), performance.getEntriesByType("resource").length].join(" ");
</script>"""

pytestmark = pytest.mark.skipif(BROWSER is None, reason="needs Chromium")


def in_browser(html, folder):
    (folder / "probed.html").write_text(html + PROBE, encoding="utf-8")
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += [f"--user-data-dir={folder / 'profile'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = BROWSER, *flags, "--dump-dom", (folder / "probed.html").as_uri()
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    names = "drawn", "replaced", "refused", "injected", "scripts", "fetched"
    return dict(zip(names, map(int, re.search("<title>facts (.*?)<", dom)[1].split()), strict=True))


def test_layers_are_folded_decisions_are_marked_and_names_stay_text(tmp_path):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.ReLU()) for _ in range(5)))
    model.add_module('a"/<b><img src=x>', nn.Linear(32, 10))
    compiled(model.to(torch.bfloat16), dump_dir=tmp_path, exclude=["a*"])(normal(2, 32))
    html = (tmp_path / "graph_0" / "graph.html").read_text(encoding="utf-8")
    assert "0 and 4 more like it" in html and "<ins>+ " in html and "excluded by" in html
    expected = {"drawn": 3, "replaced": 2, "refused": 1, "injected": 0, "scripts": 1, "fetched": 0}
    assert in_browser(html, tmp_path) == expected


def test_5000_nodes_that_do_not_fold(tmp_path):
    steps = [
        page.Step(f"n{i}", "add", "", f"fp32[{i}]", (f"n{i - 1}", f"n{i - 7}")) for i in range(5000)
    ]
    marks = {step.name: Decision("linear", "", False, None, "a reason") for step in steps[::10]}
    html = page.render(steps, marks, {}, Report(list(marks.values())))
    facts = in_browser(html, tmp_path)
    assert (facts["drawn"], facts["refused"]) == (5000, 500) and len(html) < 2e6
