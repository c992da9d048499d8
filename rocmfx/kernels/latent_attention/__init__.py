"""Latent attention: attending over a cache of latents, with their projection folded away."""

from rocmfx.kernels.base import Operation
from rocmfx.kernels.latent_attention.aten_kernel import AtenLatentAttention
from rocmfx.kernels.latent_attention.examples import examples
from rocmfx.kernels.latent_attention.gate import GATE
from rocmfx.kernels.latent_attention.reference import reference
from rocmfx.kernels.latent_attention.triton_kernel import TritonLatentAttention
from rocmfx.problems.latent_attention import LatentAttention

OPERATION = Operation(
    LatentAttention, reference, [TritonLatentAttention(), AtenLatentAttention()], examples, GATE
)
