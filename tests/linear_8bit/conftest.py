import pytest

from rocmfx.graph.rewrite import Rewriter
from rocmfx.problems.linear_8bit import Linear8bit


@pytest.fixture
def taken(monkeypatch):
    """The problem of each 8-bit launch that a rewrite has put in a graph."""
    problems, apply = [], Rewriter.apply

    def recording(self, site, choice):
        problems.extend([site.problem] if isinstance(site.problem, Linear8bit) else [])
        apply(self, site, choice)

    monkeypatch.setattr(Rewriter, "apply", recording)
    return problems
