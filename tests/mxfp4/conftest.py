import pytest

from rocmfx.kernels.mxfp4_quant import launching


@pytest.fixture
def quantisations(monkeypatch):
    """The problem of each launch of one of our quantisers."""
    problems, form_of = [], launching.form_of

    def noting(problem, target):
        problems.append(problem)
        return form_of(problem, target)

    monkeypatch.setattr(launching, "form_of", noting)
    return problems
