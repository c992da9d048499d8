"""The preshuffled GEMMs. Parameters are keyword-only, because the real ones' order changes."""

import torch

import aiter
from aiter import jit
from aiter.jit import require
from aiter.ops.gemm_8bit import fp8, from_memory
from aiter.ops.shuffle import unshuffled

SOLUTIONS = [701, 702, 703]
HALVES = (torch.float16, torch.bfloat16)
WORKSPACE_BYTES = 2**28
OFFSET_LIMIT = 2**32

# gfx950's preshuffled kernels that cannot split K, each with its tile and whether it adds a bias.
UNSPLIT_KERNELS = {
    "_ZN5aiter36bf16gemm_bf16_tn_256x256_bpreshuffleE": (256, 256, False),
    "_ZN5aiter43bf16gemm_fp32bf16_tn_160x64_bshuffle_splitkE": (160, 64, True),
    "_ZN5aiter43bf16gemm_fp32bf16_tn_128x64_bshuffle_splitkE": (128, 64, True),
    "_ZN5aiter42bf16gemm_fp32bf16_tn_96x64_bshuffle_splitkE": (96, 64, True),
    "_ZN5aiter42bf16gemm_fp32bf16_tn_64x64_bshuffle_splitkE": (64, 64, True),
    "_ZN5aiter42bf16gemm_fp32bf16_tn_48x64_bshuffle_splitkE": (48, 64, True),
    "_ZN5aiter42bf16gemm_fp32bf16_tn_32x64_bshuffle_splitkE": (32, 64, True),
}

tiles_used = []  # the rows of the tile of each call to `gemm_a16w16_asm`


def _product(x, shuffled, bias, dtype, scales=1):
    require(x.dim() == shuffled.dim() == 2, "operands must be 2-D")
    require(x.shape[0] > 0, "the real library exits on M = 0")
    require(x.shape[1] == shuffled.shape[1], "K differs")
    require(
        x.stride(1) == 1 and x.stride(0) >= x.shape[1], "the real library asserts on these strides"
    )
    require(shuffled.is_contiguous(), "the weight is not in the shuffled layout")
    product = x.float() @ unshuffled(shuffled).float().T * scales
    if bias is not None:
        fits = bias.shape == product.shape[1:] and bias.stride() == (1,) and bias.dtype == dtype
        require(fits, "the real library reads the bias through a bare pointer")
        product += bias
    return product.to(dtype)


def hipb_create_extension():
    require("hipb_create_extension" not in aiter.calls, "a second extension leaks the first")
    require(not jit.is_capturing(), "the real library exits if it allocates during a capture")
    has_room = not torch.cuda.is_available() or torch.cuda.mem_get_info()[0] >= WORKSPACE_BYTES
    require(has_room, "the real library exits if it cannot allocate its workspace")
    jit.enter("hipb_create_extension", "hipbsolgemm")


def _check_hipb(mat1, mat2, bpreshuffle, dtypes=HALVES):
    require("hipb_create_extension" in aiter.calls, "the real library exits without its handle")
    require(bpreshuffle is True, "this stand-in has only the preshuffled path")
    require(mat1.dtype == mat2.dtype and mat1.dtype in dtypes, "unsupported dtype")
    require(mat2.shape[1] % 16 == mat2.shape[0] % 32 == 0, "no solution found")


def _row_scales(m, n, scaleA, scaleB, out_dtype):
    require(jit.architecture() == "gfx942", "no solution found")
    require(out_dtype == torch.bfloat16, "rowwise scaled_mm only supports BFloat16 output")
    require((scaleA.shape, scaleB.shape) == ((m, 1), (1, n)), "Invalid scaling configuration")
    return from_memory(scaleA, torch.float32, m, 1) * from_memory(scaleB, torch.float32, 1, n)


def hipb_mm(
    *,
    mat1,
    mat2,
    solution_index,
    bias=None,
    out_dtype=None,
    scaleA=None,
    scaleB=None,
    bpreshuffle=None,
):
    is_fp8 = scaleB is not None  # the real library picks the weight's layout by this alone
    _check_hipb(mat1, mat2, bpreshuffle, [fp8()] if is_fp8 else HALVES)
    scales = _row_scales(len(mat1), mat2.shape[1], scaleA, scaleB, out_dtype) if is_fp8 else 1
    require(solution_index in (-1, *SOLUTIONS), "the real library does not check the index")
    jit.enter("hipb_mm", "hipbsolgemm")
    aiter.last_solution = solution_index
    return _product(mat1, mat2.t(), bias, out_dtype or mat1.dtype, scales)


def hipb_findallsols(*, mat1, mat2, bias=None, out_dtype=None, bpreshuffle=False):
    _check_hipb(mat1, mat2, bpreshuffle)
    jit.enter("hipb_findallsols", "hipbsolgemm")
    return list(SOLUTIONS)


def gemm_a16w16_asm(*, A, B, out, bias=None, splitK=None, kernelName=None, bpreshuffle=False):
    require(bpreshuffle is True, "this stand-in has only the preshuffled path")
    require(A.dtype == B.dtype == torch.bfloat16, "the real kernels would read this as bf16")
    require(B.shape[0] % 64 == B.shape[1] % 64 == 0, "N and K must be multiples of 64")
    require(out.is_contiguous() and out.shape == (len(A), len(B)), "out must be contiguous [M, N]")
    require(kernelName in UNSPLIT_KERNELS, "this could split K, and hang a replayed graph")
    require(splitK == 1, "this would keep a counter for splitting K, which breaks CUDA graphs")
    tile_rows, tile_outputs, adds_bias = UNSPLIT_KERNELS[kernelName]
    require(len(B) % tile_outputs == 0, "the named kernel's tile does not divide N")
    require(adds_bias or bias is None, "the named kernel takes no bias")
    spans = [(len(x) + 256) * x.stride(0) * x.element_size() for x in (A, out)]
    require(max(*spans, B.nbytes) < OFFSET_LIMIT, "32-bit offsets would wrap at 4 GiB")
    jit.enter("gemm_a16w16_asm", "gemm_a16w16_asm")
    tiles_used.append(tile_rows)
    return out.copy_(_product(A, B, bias, out.dtype))
