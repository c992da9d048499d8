import pytest

from rocmfx import _triton
from rocmfx.kernels.attention.flash import Flash


@pytest.fixture
def problems(monkeypatch):
    """The problems, of fake tensors, that reach our kernels."""
    seen, apply = [], Flash.apply

    def noting(self, problem, *rest):
        seen.append(problem)
        return apply(self, problem, *rest)

    monkeypatch.setattr(Flash, "apply", noting)
    return seen


@pytest.fixture
def launches(monkeypatch):
    """The name of each Triton function launched."""
    names, launch = [], _triton.launch

    def noting(kernel, *args, **options):
        names.append(kernel.__name__)
        launch(kernel, *args, **options)

    monkeypatch.setattr(_triton, "launch", noting)
    return names
