"""Triton's real HIP driver and launcher, over a stub of AMD's runtime that records launches.

Triton keeps its driver for good, so whatever starts one runs in a process of its own.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from rocmfx import _triton, targets, versions
from rocmfx._triton import barriers
from rocmfx.checks import subprocesses, verify
from rocmfx.cli import doctor, main
from rocmfx.kernels.linear.examples import random_linear
from rocmfx.kernels.linear.tiles import GemmTile
from rocmfx.kernels.linear.triton_kernel import InPlaceLinear
from rocmfx.kernels.registry import OPERATIONS
from rocmfx.problems.attention import AttentionGradients
from rocmfx.runtime import launch_cache
from tests import stand_ins
from tests.rocm.pretend import DEVICE

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def stub(tmp_path_factory):
    if _triton.VERSION < (3, 6) or versions.why_untested("Triton", _triton.triton.__version__):
        pytest.skip("the stub has the functions that the supported Tritons call")
    if not (compiler := shutil.which(os.environ.get("CC", "cc"))):
        pytest.skip("needs a C compiler, as Triton's launcher does")
    library = tmp_path_factory.mktemp("hip") / "libamdhip64.so"
    headers = Path(_triton.triton.__file__).parent / "backends" / "amd" / "include"
    source = Path(__file__).with_name("hip_stub.c")
    subprocess.run([compiler, "-shared", "-fPIC", "-I", headers, source, "-o", library], check=True)
    return library


@pytest.fixture
def launches(stub, rocm, tmp_path, monkeypatch):
    """A function that returns the launches that have reached the stub since it was last called."""
    log = tmp_path / "launches"
    monkeypatch.setenv("TRITON_LIBHIP_PATH", str(stub))
    monkeypatch.setenv("HIP_STUB_LOG", str(log))
    log.touch()

    def take():
        lines = log.read_text().splitlines()
        log.write_text("")
        return list(map(json.loads, lines))

    return take


@pytest.mark.parametrize(
    ("architecture", "name", "lanes"),
    [
        ("gfx90a:sramecc+:xnack-", "gfx90a", 64),
        ("gfx942:sramecc+:xnack-", "gfx942", 64),
        ("gfx950:sramecc+:xnack-", "gfx950", 64),
        ("gfx1100", "gfx1100", 32),
        ("gfx1310", "gfx1310", 32),
    ],
)
def test_the_target_comes_from_the_cards_architecture(rocm, architecture, name, lanes):
    rocm.architecture = architecture
    target = targets.of_device(DEVICE)
    assert (target.name, target.vendor, target.lanes) == (name, "amd", lanes)


def test_doctor_finds_the_card_the_launcher_and_aiter(rocm, launches, aiter_with):
    log = aiter_with()
    facts = dict(doctor.facts())
    assert facts["torch"].endswith("(ROCm 7.2.0 build)")
    assert facts["GPU"].startswith("1 x AMD Instinct MI300X (gfx942")
    assert facts["Triton"].endswith("compiles for hip gfx942")
    assert facts["aiter"].startswith("found") and "has no" not in facts["aiter"]
    assert rocm.first_user is None and log.events() and not log.here()


def test_doctor_says_when_triton_cannot_launch(rocm, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_LIBHIP_PATH", str(tmp_path / "libamdhip64.so"))
    text = dict(doctor.facts())["Triton"]
    assert "cannot launch kernels" in text and "libamdhip64.so" in text


def test_check_refuses_to_emulate_another_card(rocm, capsys):
    assert main(["check", "--target", "mi355x"]) == 2
    assert "this GPU is gfx942: leave out --target" in capsys.readouterr().err


# In a new interpreter, since an import that so much as asks for a GPU would spoil every fork.
CHECK = """
import os, sys
from tests.rocm import pretend
pretend.install(lambda owner, name, value, raising: setattr(owner, name, value))
from rocmfx.checks import verify
from rocmfx.cli import main

def one_example(*given, all_of_them=verify.legal_examples):
    return sorted(all_of_them(*given), key=lambda x: sum(t.numel() for t in x.tensors()))[:1]

names = "aiter.flash_attn_func", "aiter.hipb_mm", "triton.linear"
chosen = [pair for pair in verify.all_kernels() if pair[1].name in names]
verify.all_kernels, verify.legal_examples = lambda: iter(chosen), one_example
print(os.getpid(), flush=True)
sys.exit(main(["check", "--target", "mi300x"]))
"""


def test_each_of_checks_forks_can_use_the_gpu(launches, tmp_path):
    log = stand_ins.Log(tmp_path / "aiter.log")
    path = os.pathsep.join([str(stand_ins.FOLDER), str(ROOT), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "AITER_STAND_IN_LOG": str(log.path)}
    done = subprocess.run(
        [sys.executable, "-c", CHECK], env=environment, capture_output=True, text=True
    )
    assert "| `aiter.flash_attn_func` | passed" in done.stdout, done.stdout + done.stderr
    assert "| `aiter.hipb_mm` | passed" in done.stdout
    # Ours is compiled and launched. The stub computes nothing, and `check` has to notice.
    assert "| `triton.linear` | **FAILED**: WrongResult" in done.stdout and done.returncode == 1
    parent, launched = int(done.stdout.split()[0]), launches()
    assert launched[0]["kernel"] == "rocmfx_linear"
    assert parent not in {x["pid"] for x in launched} | {pid for pid, _ in log.events()}


def test_hip_gets_the_binary_whose_barriers_were_mended(rocm, launches, monkeypatch):
    def launch():
        torch.set_num_threads(1)
        problem, target = random_linear(DEVICE, 16, [64], 512), targets.of_device(DEVICE)
        InPlaceLinear().apply(problem, (), target, GemmTile(16, 64, 128, 1, 1, 4, 2))
        return launches()[0]["checksum"]

    def in_a_fork():
        ((_, checksum),) = subprocesses.run_each([launch], seconds=300)
        assert not isinstance(checksum, subprocesses.Crash), checksum.reason
        return checksum

    as_compiled = in_a_fork()
    assert in_a_fork() == as_compiled
    monkeypatch.setattr(barriers, "unwaited", lambda text: {text.index("s_barrier")})
    assert in_a_fork() != as_compiled


def described(launch, tensors):
    """With each address as the position of the tensor whose memory holds it, and an offset."""

    def place(address):
        for position, storage in enumerate(x.untyped_storage() for x in tensors):
            if 0 <= address - storage.data_ptr() < storage.nbytes():
                return position, storage.nbytes(), address - storage.data_ptr()
        assert address == 0, f"{launch['kernel']} got an address in none of this call's tensors"

    arguments = [place(x) if kind == "address" else x for kind, x in launch["arguments"]]
    return launch | {"arguments": arguments}


@pytest.mark.parametrize(
    "operation",
    [x for x in OPERATIONS if any(k.provider != "aten" for k in x.kernels)],
    ids=lambda x: x.problem.__name__,
)
def test_a_repeated_launch_reaches_hip_as_a_first_one_does(operation, rocm, launches, monkeypatch):
    def solved(kernel, target, stream):
        """The launches of one call on new tensors, and how many went through Triton's Python."""
        problems = verify.legal_examples(operation, kernel, target, DEVICE)
        # Its first examples split their work, and a call that adds shares up is never repeated.
        problem = [*problems][-1] if operation.problem is AttentionGradients else next(problems)
        packs, tile = kernel.pack(problem, target), kernel.tiles(problem, target)[0]
        rocm.stream, rocm.allocations = stream, []
        slow.clear()
        results = kernel.apply(problem, packs, target, tile)
        made, rocm.allocations = rocm.allocations, None
        tensors = [*problem.tensors(), *packs, *results, *made]
        kept.append(tensors)  # so that a stale address cannot be one of the next call's
        return [described(x, tensors) for x in launches()], len(slow)

    def first_and_repeated():
        torch.set_num_threads(1)
        target, meta = targets.of_device(DEVICE), torch.device("meta")
        ours = (x for x in operation.kernels if x.provider in ("gluon", "triton"))
        kernel = next(x for x in ours if any(verify.legal_examples(operation, x, target, meta)))
        streams = range(1, launch_cache._CALLS_BEFORE_RECORDING + 2)
        calls = [solved(kernel, target, stream) for stream in streams]
        return calls[0], calls[-1], streams[-1]

    slow, kept, launch = [], [], _triton.launch
    monkeypatch.setattr(_triton, "launch", lambda *x, **y: (slow.append(1), launch(*x, **y))[1])
    ((_, outcome),) = subprocesses.run_each([first_and_repeated], seconds=300)
    assert not isinstance(outcome, subprocesses.Crash), outcome.reason
    (first, slow_at_first), (repeated, slow_at_last), stream = outcome
    assert slow_at_first == len(first) > 0 and slow_at_last == 0
    assert all(any(type(x) is tuple for x in each["arguments"]) for each in first)
    assert repeated == [each | {"stream": stream} for each in first]
