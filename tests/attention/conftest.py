import pytest

from rocmfx import _triton
from rocmfx.kernels.attention.flash import Flash
from rocmfx.kernels.latent_attention import TritonLatentAttention


@pytest.fixture
def problems(monkeypatch):
    """The problems, of fake tensors, that reach our kernels."""
    seen = []
    for kernel in (Flash, TritonLatentAttention):

        def noting(self, problem, *rest, apply=kernel.apply):
            seen.append(problem)
            return apply(self, problem, *rest)

        monkeypatch.setattr(kernel, "apply", noting)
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
