import pytest
import torch

from rocmfx.kernels.experts.triton_kernel import why_too_old
from tests.support import skip_if_triton_is_too_old


@pytest.fixture(autouse=True)
def _new_enough_triton():
    skip_if_triton_is_too_old(why_too_old())


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)
