"""The FP8 and INT8 GEMMs. They read scales as the real ones do: from memory, whatever the shape."""

import types

import torch

from aiter import jit
from aiter.jit import require
from aiter.ops.shuffle import unshuffled

OFFSET_LIMIT = 2**31
BLOCK = 128
AITER_CONFIGS = types.SimpleNamespace(AITER_CONFIG_GEMM_A8W8_BLOCKSCALE_BPRESHUFFLE_FILE="blocks")

tuned = {}  # the block-scaled GEMM's table: (M, N, K) -> its row
names_used = []  # the `kernelName` of each call to that GEMM


def fp8():
    return {"gfx942": torch.float8_e4m3fnuz, "gfx950": torch.float8_e4m3fn}.get(jit.architecture())


def from_memory(tensor, dtype, *shape):
    require(tensor.dtype == dtype, f"the real library would read this as {dtype}")
    is_dense = tensor.is_contiguous() or (tensor.dim() == 2 and tensor.T.is_contiguous())
    fits = is_dense and tensor.numel() == torch.Size(shape).numel()
    require(fits, "the real library would read other memory through a bare pointer")
    require(tensor.data_ptr() % 16 == 0, "it is read 16 bytes at a time")
    return tensor.as_strided([tensor.numel()], [1]).view(shape)


def _codes(x, weight, dtype, formats):
    """Both in float64, after the checks that all of Composable Kernel's GEMMs share."""
    require(x.dim() == weight.dim() == 2 and x.shape[1] == weight.shape[1], "K differs")
    require(x.dtype in formats, "the real kernels would read these bytes as the GPU's own FP8")
    require(dtype in (torch.bfloat16, torch.float16), "Unsupported scales/output dtype!")
    require(len(x) > 0, "a launch with no workgroups is a HIP error")
    strides = (x.shape[1], 1)
    require(x.stride() == weight.stride() == strides, "the real library ignores strides")
    spans = (len(x) + 256) * max(x.shape[1], dtype.itemsize * len(weight)), weight.nbytes
    require(max(spans) < OFFSET_LIMIT, "signed 32-bit offsets would wrap at 2 GiB")
    return [from_memory(each, x.dtype, *each.shape).double() for each in (x, weight)]


def _unshuffled_codes(x, shuffled, out, tile_outputs, tile_depth):
    _codes(x, shuffled, out.dtype, [fp8()])
    (n, k), is_plain = shuffled.shape, out.is_contiguous()
    require(is_plain and out.shape == (len(x), n), "Out must be contiguous [M, N]")
    require(n % tile_outputs == k % tile_depth == 0, "This GEMM is not supported!")
    return x.double(), unshuffled(shuffled.view(torch.uint8)).view(x.dtype).double()


def _scaled(product, x_scale, w_scale):
    m, n = product.shape
    rows = from_memory(x_scale, torch.float32, m, 1)
    return product * rows * from_memory(w_scale, torch.float32, 1, n)


def _untuned_tile(m, n, k):
    """The N and K of the tile that the real heuristic picks. Neither can be padded."""
    if k >= 1536 and m < 256 and k % 512 == 0:
        return 32 if n < 1536 else 64, 512
    if k >= 1536:
        return 64, 128
    if k >= 512:
        return (32, 128) if m < 64 else (64, 128) if m <= 256 else (128, 64)
    require(k >= 192 and k % 64 == 0, "Unsupported K for heuristic dispatch")
    return 256 if m <= 256 else 128, 64


def gemm_a8w8_bpreshuffle_ck(*, XQ, WQ, x_scale, w_scale, Out, splitK=0):
    require(splitK == 0, "this would add rounded parts of K in no fixed order")
    x, weight = _unshuffled_codes(XQ, WQ, Out, *_untuned_tile(len(XQ), *WQ.shape))
    jit.enter("gemm_a8w8_bpreshuffle_ck", "gemm_a8w8_bpreshuffle")
    return Out.copy_(_scaled(x @ weight.T, x_scale, w_scale))


def get_CKGEMM_config(*, M, N, K, tuned_file=None):
    require(tuned_file == "blocks", "this is another GEMM's table")
    return tuned.get((M, N, K))


def gemm_a8w8_blockscale_bpreshuffle_ck(*, XQ, WQ, x_scale, w_scale, Out, kernelName=""):
    built = [row["kernelName"] for row in tuned.values() if row["libtype"] == "ck"]
    require(kernelName in ("", *built), "the kernel is not present in the compiled registry")
    x, weight = _unshuffled_codes(XQ, WQ, Out, 64, BLOCK)
    (m, k), n = x.shape, len(weight)
    x_scale = from_memory(x_scale, torch.float32, k // BLOCK, m).T  # column-major, unchecked
    w_scale = from_memory(w_scale, torch.float32, -(-n // BLOCK), k // BLOCK)
    jit.enter("gemm_a8w8_blockscale_bpreshuffle_ck", "gemm_a8w8_blockscale_bpreshuffle")
    names_used.append(kernelName)
    weight = weight * w_scale.repeat_interleave(BLOCK, 0)[:n].repeat_interleave(BLOCK, 1)
    return Out.copy_(x * x_scale.repeat_interleave(BLOCK, 1) @ weight.T)


def gemm_a8w8(*, XQ, WQ, x_scale, w_scale, bias=None, dtype=torch.bfloat16, splitK=None):
    require(splitK == 0, "a tuned shape would add rounded parts of K in no fixed order")
    x, weight = _codes(XQ, WQ, dtype, [torch.int8, fp8()])
    require(len(WQ) % 16 == WQ.shape[1] % 16 == 0, "This GEMM is not supported!")
    require(WQ.shape[1] < 2**17, "the real kernels' 32-bit sums could wrap")
    jit.enter("gemm_a8w8", "gemm_a8w8")
    product = _scaled(x @ weight.T, x_scale, w_scale)
    return (product if bias is None else product + from_memory(bias, dtype, len(WQ))).to(dtype)
