"""The preshuffled GEMMs. Parameters are keyword-only, because the real ones' order changes."""

import torch

import aiter
from aiter.ops.shuffle import unshuffled

SOLUTIONS = [701, 702, 703]
HALVES = (torch.float16, torch.bfloat16)


def _require(condition, message):
    if not condition:
        raise RuntimeError(message)


def _product(x, shuffled, bias, dtype):
    _require(x.dim() == shuffled.dim() == 2, "operands must be 2-D")
    _require(x.shape[0] > 0, "the real library exits on M = 0")
    _require(x.shape[1] == shuffled.shape[1], "K differs")
    _require(
        x.stride(1) == 1 and x.stride(0) >= x.shape[1], "the real library asserts on these strides"
    )
    _require(shuffled.is_contiguous(), "the weight is not in the shuffled layout")
    product = x.float() @ unshuffled(shuffled).float().T
    if bias is not None:
        fits = bias.shape == product.shape[1:] and bias.stride() == (1,) and bias.dtype == dtype
        _require(fits, "the real library reads the bias through a bare pointer")
        product += bias
    return product.to(dtype)


def hipb_create_extension():
    _require("hipb_create_extension" not in aiter.calls, "a second extension leaks the first")
    aiter.calls.append("hipb_create_extension")


def _check_hipb(mat1, mat2, bpreshuffle):
    _require("hipb_create_extension" in aiter.calls, "the real library exits without its handle")
    _require(bpreshuffle is True, "this stand-in has only the preshuffled path")
    _require(mat1.dtype == mat2.dtype and mat1.dtype in HALVES, "unsupported dtype")
    _require(mat2.shape[1] % 16 == mat2.shape[0] % 32 == 0, "no solution found")


def hipb_mm(*, mat1, mat2, solution_index, bias=None, out_dtype=None, bpreshuffle=None):
    _check_hipb(mat1, mat2, bpreshuffle)
    _require(solution_index in (-1, *SOLUTIONS), "the real library does not check the index")
    aiter.calls.append("hipb_mm")
    aiter.last_solution = solution_index
    return _product(mat1, mat2.t(), bias, out_dtype or mat1.dtype)


def hipb_findallsols(*, mat1, mat2, bias=None, out_dtype=None, bpreshuffle=False):
    _check_hipb(mat1, mat2, bpreshuffle)
    aiter.calls.append("hipb_findallsols")
    return list(SOLUTIONS)


def gemm_a16w16_asm(*, A, B, out, bias=None, bpreshuffle=False):
    _require(bpreshuffle is True, "this stand-in has only the preshuffled path")
    _require(A.dtype == B.dtype == torch.bfloat16, "the real kernels would read this as bf16")
    _require(B.shape[0] % 64 == B.shape[1] % 64 == 0, "N and K must be multiples of 64")
    _require(out.is_contiguous() and out.shape == (len(A), len(B)), "out must be contiguous [M, N]")
    aiter.calls.append("gemm_a16w16_asm")
    return out.copy_(_product(A, B, bias, out.dtype))
