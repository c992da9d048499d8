"""The command line. Each command is a module here with `run(arguments) -> exit status`.

Nothing in this file imports torch, so that `--help` answers at once.
"""

import argparse
import importlib
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import rocmfx
from rocmfx import messages
from rocmfx.messages import UsageError

_MODEL = (
    "hf:NAME_OR_FOLDER (transformers or diffusers), timm:NAME, "
    "or FILE.py:FUNCTION, where the function returns (model, args)"
)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    if arguments.verbose:
        logging.basicConfig()
        messages.log.setLevel(logging.DEBUG)
    try:
        logging.disable(
            logging.NOTSET if arguments.verbose else logging.ERROR
        )  # torch logs tracebacks
        return importlib.import_module(f"rocmfx.cli.{arguments.command}").run(arguments)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if arguments.verbose:
            raise
        text = " ".join(str(error).split())
        if not (isinstance(error, UsageError) or text.startswith("rocmfx")):
            text = f"{type(error).__name__}: {text[:600]} (--verbose shows where)"
        print(f"rocmfx: {messages.printable(text.removeprefix('rocmfx: '))}", file=sys.stderr)
        return 2
    finally:
        logging.disable(logging.NOTSET)


def _positive(text: str) -> int:
    if not text.isdigit() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("rocmfx", description=rocmfx.__doc__)
    parser.add_argument("--version", action="version", version=rocmfx.__version__)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text)
        sub.add_argument("-v", "--verbose", action="store_true", help="log, and show tracebacks")
        return sub

    def model_flags(sub: argparse.ArgumentParser) -> None:
        sub.add_argument(
            "--batch", type=_positive, default=1, help="for hf: and timm: (default: 1)"
        )
        sub.add_argument(
            "--length", type=_positive, help="tokens, for hf: (default: 512, or the model's limit)"
        )
        sub.add_argument(
            "--phase",
            choices=("forward", "decode", "train"),
            default="forward",
            help="forward: one call, the default. decode: one token on a static cache of --length, "
            "for hf:. train: forward and backward",
        )
        sub.add_argument(
            "--dtype", help="bf16, fp16 or fp32 (default: bf16, or a FILE.py model's own)"
        )
        sub.add_argument(
            "--trust-remote-code", action="store_true", help="run a hub model's own code"
        )
        sub.add_argument(
            "-o",
            "--option",
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help="a rocmfx option, such as quantize=fp8_w8a16; may be repeated",
        )

    explain = command("explain", "Say what rocmfx would do to a model. Needs no GPU or weights.")
    explain.add_argument("model", help=_MODEL)
    explain.add_argument(
        "--target", help="such as mi300x or gfx950 (default: this GPU, else gfx942)"
    )
    explain.add_argument("--json", action="store_true", help="print the report as JSON")
    model_flags(explain)

    bench = command("bench", "Time eager, Inductor and rocmfx on this GPU.")
    bench.add_argument("model", nargs="?", help=f"{_MODEL}; by default, the project's own suite")
    bench.add_argument(
        "--only",
        action="append",
        default=[],
        metavar="TEXT",
        help="only the suite's rows whose names hold TEXT; may be repeated",
    )
    bench.add_argument("--list", action="store_true", help="print the suite's rows and run nothing")
    bench.add_argument("--mode", help="torch.compile's mode for a MODEL, such as reduce-overhead")
    bench.add_argument("--json", action="store_true", help="print the results as JSON")
    bench.add_argument("--plot", type=Path, metavar="FILE.svg", help="write a bar chart")
    bench.add_argument(
        "--output", type=Path, metavar="FILE.json", help="write the JSON here, after every row"
    )
    bench.add_argument(
        "--jobs",
        type=_positive,
        default=1,
        metavar="N",
        help="compile N of the suite's rows at once (default: 1)",
    )
    model_flags(bench)

    command("doctor", "Show the GPU, the versions, and what is missing.")

    check = command("check", "Test each kernel against its reference, on this GPU or the CPU.")
    check.add_argument("--target", help="what to emulate where there is no GPU (default: gfx942)")

    kernels = command(
        "kernels",
        "Count our kernels' AMD registers and instructions. Needs no GPU.",
    )
    kernels.add_argument("--target", required=True, help="such as mi300x or gfx950")
    kernels.add_argument("--json", action="store_true", help="print a list of records")
    kernels.add_argument(
        "--defaults",
        action="store_true",
        help="only the default tiles, and not the sweep of all, which takes many minutes",
    )
    kernels.add_argument(
        "--only", default="", metavar="TEXT", help="only the kernels whose names hold TEXT"
    )
    return parser
