import pytest

from rocmfx.kernels.mxfp4_quant import launching


@pytest.fixture
def quantisations(monkeypatch):
    """The problem of each launch of one of our quantisers."""
    problems, recipe_of = [], launching.recipe_of

    def noting(problem, target):
        problems.append(problem)
        return recipe_of(problem, target)

    monkeypatch.setattr(launching, "recipe_of", noting)
    return problems
