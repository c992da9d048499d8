import torch

from aiter import jit

_SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def _values(codes, scales):
    assert codes.dtype == scales.dtype == torch.uint8, "the Triton GEMMs take bytes"
    assert codes.dim() == 2 and codes.shape[1] % 16 == 0
    assert scales.shape == (codes.shape[0], codes.shape[1] // 16), "would misread the scales"
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(1).long()
    factors = torch.where(scales == 255, torch.nan, 2.0 ** (scales.double() - 127))
    return torch.cat([_SIZES, -_SIZES])[nibbles] * factors.repeat_interleave(32, 1)


def gemm_afp4wfp4(*, x, w, x_scales, w_scales, dtype=torch.bfloat16):
    """`x @ w.T` with plain scales. It takes no bias."""
    jit.enter("gemm_afp4wfp4", f"gemm_afp4wfp4_{dtype}")
    assert max(x.numel(), w.numel()) < 2**31, "32-bit offsets would wrap"
    assert x.numel() and w.numel(), "would launch an empty grid"
    return (_values(x, x_scales) @ _values(w, w_scales).T).to(dtype)
