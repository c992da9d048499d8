import pytest

from rocmfx.kernels.mxfp4_quant import launching


@pytest.fixture
def quantisations(monkeypatch):
    """The problem of each launch of one of our quantisers."""
    problems, specialisation_of = [], launching.specialisation_of

    def noting(problem, target):
        problems.append(problem)
        return specialisation_of(problem, target)

    monkeypatch.setattr(launching, "specialisation_of", noting)
    return problems
