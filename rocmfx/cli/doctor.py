"""`rocmfx doctor`: what rocmfx finds on this machine, and the mend for what it does not."""

import argparse
import importlib
import platform
from typing import Any

import torch

import rocmfx
from rocmfx import messages, targets, versions
from rocmfx.checks import subprocesses
from rocmfx.options import Options, read_options

_SECONDS = 600


def run(arguments: argparse.Namespace) -> int:
    print(*messages.aligned(facts()), sep="\n")
    return 0


def facts() -> list[tuple[str, str]]:
    """Drivers and aiter are touched only in subprocesses, so a broken one is only reported."""
    build = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    build = build if torch.version.hip or torch.version.cuda else "CPU"
    probes = {
        "Triton": _triton,
        "GPU": _gpus,
        "gluon": _gluon,
        "aiter": _aiter,
        "Options": _options,
    }
    caution = versions.why_too_old() or versions.why_untested("torch", torch.__version__)
    rows = [
        ("rocmfx", rocmfx.__version__),
        ("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        ("torch", "; ".join(filter(None, (f"{torch.__version__} ({build} build)", caution)))),
    ]
    found = dict(subprocesses.run_each(list(probes.values()), _SECONDS, len(probes)))
    return rows + [(name, _text(found[index])) for index, name in enumerate(probes)]


def _text(result: Any) -> str:
    return f"unusable: {result.reason}" if isinstance(result, subprocesses.Crash) else result


def _gpus() -> str:
    if not torch.cuda.is_available():
        mend = "check the driver" if torch.version.hip else "an AMD GPU needs a ROCm build of torch"
        return f'none that torch can use: {mend}. `rocmfx explain` and emulate="gfx942" need none'
    lines = []
    for index in range(torch.cuda.device_count()):
        card, target = (
            torch.cuda.get_device_properties(index),
            targets.of_device(torch.device("cuda", index)),
        )
        kind = "" if target.family != "portable" else ", which gets the portable kernels"
        lines.append(f"{card.name} ({target.name}{kind}; {messages.size(card.total_memory)})")
    return ", ".join(f"{lines.count(line)} x {line}" for line in dict.fromkeys(lines))


def _triton() -> str:
    from rocmfx import _triton

    found = [_triton.triton.__version__]
    if caution := versions.why_untested("Triton", found[0]):
        found.append(caution)
    if _triton.VERSION < (3, 6):
        found.append("some kernels need 3.6 or later, and say so when they decline")
    if torch.cuda.is_available():
        try:  # this builds Triton's launcher, and loads the GPU's driver
            gpu = _triton.triton.runtime.driver.active.get_current_target()
            found.append(f"compiles for {gpu.backend} {gpu.arch}")
        except Exception as error:
            mend = "it needs a C compiler, Python's headers and the GPU's runtime library"
            found.append(f"cannot launch kernels ({messages.one_line(error)}): {mend}")
    return "; ".join(found)


def _gluon() -> str:
    importlib.import_module("triton.experimental.gluon")
    return "found, in Triton"


def _aiter() -> str:
    from rocmfx.checks import verify
    from rocmfx.kernels import aiter_library
    from rocmfx.kernels.aiter_base import AiterKernel

    if reason := aiter_library.why_not_importable():
        return f"{reason}. Without it, rocmfx uses its own kernels"
    kernels = [kernel for _, kernel in verify.all_kernels() if isinstance(kernel, AiterKernel)]
    missing = filter(None, (aiter_library.why_missing(*x.aiter_functions) for x in kernels))
    return "; ".join([f"found, {aiter_library.version()}", *missing])


def _options() -> str:
    from rocmfx.selection.cache import default_folder

    options, defaults = vars(read_options()), vars(Options())
    changed = [f"{name}={value}" for name, value in options.items() if value != defaults[name]]
    cache = f"measurements are kept in {options['cache_dir'] or default_folder()}"
    return f"{', '.join(changed) or 'no ROCMFX_ variable is set'}; {cache}"
