"""Targets: cards by name, the card that is present, and how their counts reach the launchers."""

import dataclasses
import pickle
import types

import pytest
import torch
from torch import nn

import rocmfx
from rocmfx import _triton, targets
from rocmfx.checks import gate
from rocmfx.kernels.attention.examples import random_problem as random_attention
from rocmfx.kernels.attention.gluon_kernel import GluonAttention
from rocmfx.kernels.attention.hopper_kernel import HopperAttention
from rocmfx.kernels.attention.triton_kernel import TritonAttention
from rocmfx.kernels.gate_rules import META, meta_tensor
from rocmfx.kernels.grouped_conv.examples import random_problem as random_conv
from rocmfx.kernels.grouped_conv.triton_kernel import DepthwiseConv
from rocmfx.kernels.linear.examples import random_linear
from rocmfx.kernels.linear.triton_kernel import InPlaceLinear
from rocmfx.kernels.linear_4bit.examples import mxfp4_weight
from rocmfx.kernels.linear_4bit.scaled_kernel import TritonW4A4
from rocmfx.kernels.linear_4bit.triton_kernel import TritonLinear4bit
from rocmfx.kernels.mxfp4_quant.gluon_kernel import GluonQuantizer
from rocmfx.problems.linear_4bit import Linear4bit
from rocmfx.problems.mxfp4_quant import Mxfp4Quant
from tests.support import check, normal, skip_if_triton_is_too_old


def counts(target):
    return target.name, target.compute_units, target.chiplets


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("MI300X", ("gfx942", 304, 8)),
        ("mi300a", ("gfx942", 228, 6)),
        ("MI-308X", ("gfx942", 80, 4)),
        ("mi210", ("gfx90a", 104, 1)),
        ("RX 7900 XTX", ("gfx1100", 96, 1)),
        ("w7900", ("gfx1100", 96, 1)),
        ("Strix Halo", ("gfx1151", 40, 1)),
        ("strix-halo", ("gfx1151", 40, 1)),
        ("rx9070xt", ("gfx1201", 64, 1)),
        ("r9700", ("gfx1201", 64, 1)),
        ("gfx1102", ("gfx1102", 32, 1)),
        ("gfx942:sramecc+:xnack-", ("gfx942", 304, 8)),
    ],
)
def test_a_cards_name_gives_its_counts(typed, expected):
    assert counts(targets.named(typed)) == expected


def test_a_misspelt_card_is_told_the_nearest():
    with pytest.raises(ValueError, match="Did you mean 'rx7900xtx'"):
        targets.named("7900xtx")


@pytest.mark.parametrize(
    ("architecture", "multiprocessors", "expected"),
    [
        ("gfx942:sramecc+:xnack-", 304, ("gfx942", 304, 8)),
        ("gfx942", 228, ("gfx942", 228, 6)),
        ("gfx942", 80, ("gfx942", 80, 4)),
        ("gfx942", 152, ("gfx942", 152, 4)),  # partitions
        ("gfx942", 38, ("gfx942", 38, 1)),
        ("gfx942", 20, ("gfx942", 20, 1)),
        ("gfx950", 64, ("gfx950", 64, 2)),
        ("gfx942", 7, ("gfx942", 7, 1)),  # a mask of compute units
        ("gfx90a", 104, ("gfx90a", 104, 1)),
        ("gfx1100", 42, ("gfx1100", 84, 1)),  # HIP counts RDNA's compute units in pairs
        ("gfx1151", 20, ("gfx1151", 40, 1)),
        ("gfx1030", 36, ("gfx1030", 72, 1)),
        ("sm_90", 114, ("sm_90", 114, 1)),
        ("sm_80", 108, ("sm_80", 108, 1)),
    ],
)
def test_a_card_that_is_present_gives_its_own(architecture, multiprocessors, expected, monkeypatch):
    is_amd = architecture.startswith("gfx")
    major, minor = (0, 0) if is_amd else divmod(int(architecture[3:]), 10)
    card = types.SimpleNamespace(
        gcnArchName=architecture, major=major, minor=minor, multi_processor_count=multiprocessors
    )
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.version, "hip", "7.2" if is_amd else None)
    target = targets.of_device(torch.device("cuda"))
    assert counts(target) == expected and targets.of_key(target.key) == target


def launches_of(kernel, problem, target, monkeypatch):
    """The grid and the named arguments of each launch, where the launcher picks the tile."""
    skip_if_triton_is_too_old(kernel.refusal(problem, target))
    made = []
    monkeypatch.setattr(_triton, "launch", lambda _, grid, *xs, **named: made.append((grid, named)))
    with _triton.cross_compiling(target):
        kernel.apply(problem, (), target, ())
    return made


def four_bit(mode=None):
    return Linear4bit(meta_tensor(16, 8192), (mxfp4_weight(1024, 8192, META),), (None,), mode)


@pytest.mark.parametrize(
    ("kernel", "name", "make"),
    [
        (TritonAttention(), "gfx942", lambda: random_attention(META, 2, (32, 8), (1, 8192), 128)),
        (GluonAttention(), "gfx1100", lambda: random_attention(META, 2, (32, 8), (1, 8192), 128)),
        (HopperAttention(), "sm_90", lambda: random_attention(META, 2, (8, 8), (2048, 2048), 64)),
        (InPlaceLinear(), "gfx942", lambda: random_linear(META, 16, [4096], 4096)),
        (DepthwiseConv(), "gfx942", lambda: random_conv(META, (4, 96, 56, 56), 96)),
        (TritonLinear4bit(), "gfx942", four_bit),
        (TritonW4A4(), "gfx950", lambda: four_bit("even")),
        (
            GluonQuantizer(),
            "gfx1250",
            lambda: Mxfp4Quant(meta_tensor(2048, 4096), 4096, torch.half),
        ),
    ],
    ids=lambda x: getattr(x, "name", ""),
)
def test_a_smaller_card_gets_fewer_workgroups(kernel, name, make, monkeypatch):
    usual = targets.named(name)
    small = dataclasses.replace(usual, compute_units=20, chiplets=1)
    many, few = (
        sum(torch.Size(grid).numel() for grid, _ in launches_of(kernel, make(), x, monkeypatch))
        for x in (usual, small)
    )
    assert few < many


def test_the_cards_chiplets_reach_the_kernel(monkeypatch):
    (_, named), _ = launches_of(
        TritonLinear4bit(), four_bit(), targets.named("mi308x"), monkeypatch
    )
    assert named["CHIPLETS"] == 4


def test_a_decision_names_the_architecture_and_not_the_card():
    check(nn.Linear(64, 32).bfloat16(), normal(3, 64), emulate="mi308x", providers=["triton"])
    assert [(x.kernel, x.target) for x in rocmfx.report().decisions] == [
        ("triton.linear", "gfx942")
    ]


@pytest.mark.parametrize(
    ("sibling", "like"),
    [
        ("gfx1101", "gfx1100"),
        ("gfx1102", "gfx1100"),
        ("gfx1150", "gfx1151"),
        ("gfx1200", "gfx1201"),
    ],
)
def test_a_sibling_gets_its_familys_kernels_and_tiles(sibling, like):
    target = targets.named(sibling)
    resized = dataclasses.replace(targets.named(like), compute_units=target.compute_units)
    ours, theirs = (
        [(x.name, tile) for x, _, tile in gate.cases(t, True)] for t in (target, resized)
    )
    assert ours == theirs and dataclasses.replace(target, name=like) == resized


def test_a_target_pickled_with_fewer_fields_gains_the_rest():
    old, usual = object.__new__(targets.Target), targets.named("gfx950")
    fields = "name", "vendor", "lanes", "shared_bytes", "compute_units", "chiplets"
    vars(old).update({name: getattr(usual, name) for name in fields})
    assert not old.fp4_matrix and pickle.loads(pickle.dumps(old)) == usual
