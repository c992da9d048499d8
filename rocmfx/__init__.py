"""A torch.compile backend for AMD Instinct GPUs: `torch.compile(model, backend="rocmfx")`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Importing torch takes seconds, so each name loads its module on first use.
_HOMES = {
    "Decision": "rocmfx.reporting.decisions",
    "Report": "rocmfx.reporting.decisions",
    "apply_swizzle": "rocmfx.swizzle",
    "can_shuffle": "rocmfx.kernels.linear.layout",
    "dequantize_mxfp4": "rocmfx.mxfp4",
    "explain": "rocmfx.dry_run",
    "quantize_mxfp4": "rocmfx.mxfp4",
    "refresh": "rocmfx.runtime.packs",
    "register_with_accelerate": "rocmfx.trainer",
    "report": "rocmfx.reporting.decisions",
    "reset": "rocmfx.reporting.decisions",
    "shuffle_weight": "rocmfx.kernels.linear.layout",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from rocmfx.dry_run import explain as explain
    from rocmfx.kernels.linear.layout import can_shuffle as can_shuffle
    from rocmfx.kernels.linear.layout import shuffle_weight as shuffle_weight
    from rocmfx.mxfp4 import dequantize_mxfp4 as dequantize_mxfp4
    from rocmfx.mxfp4 import quantize_mxfp4 as quantize_mxfp4
    from rocmfx.reporting.decisions import Decision as Decision
    from rocmfx.reporting.decisions import Report as Report
    from rocmfx.reporting.decisions import report as report
    from rocmfx.reporting.decisions import reset as reset
    from rocmfx.runtime.packs import refresh as refresh
    from rocmfx.swizzle import apply_swizzle as apply_swizzle
    from rocmfx.trainer import register_with_accelerate as register_with_accelerate


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rocmfx' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
