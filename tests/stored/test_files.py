"""The files of stored graphs: plain data, which is ignored unless it is whole."""

import json
import math

import pytest
import torch
from torch import nn

import rocmfx
from rocmfx.kernels.registry import OPERATIONS
from rocmfx.stored import files, plain
from tests.support import check, normal


def with_row(content, change):
    rows = content["rewritten"]["graph"]
    index = next(i for i, row in enumerate(rows) if row[0] == "call_function")
    rows[index] = change(*rows[index])


def test_a_damaged_file_is_ignored_and_replaced(starts, layer):
    x = normal(3, 64)
    assert not starts.is_warm(check, layer, x)
    (path,) = starts.files
    good = path.read_text()
    assert json.loads(good.splitlines()[0])["version"] == 1
    for bad in (
        "",
        good[: len(good) // 2],
        good.replace("gfx942", "gfx950"),
        good.replace('"version": 1', '"version": 2'),
        good.replace(path.stem, "0" * 40),
    ):
        path.write_text(bad)
        with pytest.warns(UserWarning, match="cannot be used"):
            assert not starts.is_warm(check, layer, x)
        assert path.read_text() == good


def test_text_in_a_file_is_never_run(starts, layer):
    x = normal(3, 64)
    assert not starts.is_warm(check, layer, x)
    (path,) = starts.files
    for edit in (
        lambda c: with_row(c, lambda op, name, *rest: [op, "x = 1 / 0; y", *rest]),
        lambda c: with_row(c, lambda op, name, target, *rest: [op, name, "builtins.print", *rest]),
        lambda c: with_row(c, lambda *row: [*row[:-1], {"x=1 / 0, y": 1}]),
        lambda c: c["rewritten"]["wiring"]["imports"].append("this"),
        lambda c: c["readings"].append(["record", "rocmfx.stored.files", "Path", {}]),
    ):
        edit(content := files.read(path))
        files.write(path, content)
        with pytest.warns(UserWarning, match="cannot be used"):
            assert not starts.is_warm(check, layer, x)


def test_a_models_names_stay_text(starts, layer):
    name = "a'\")\n1 / 0 #"
    model = nn.Sequential()
    model.add_module("layer", layer)
    holder = nn.ModuleDict({name: model})
    with rocmfx._torch.dynamo.naming_from([holder]):
        assert starts.repeats(check, model, normal(3, 64))
    assert rocmfx.report().decisions[0].module == f"{name}.layer"


def test_a_folder_that_cannot_be_written_costs_one_warning(starts, layer, tmp_path):
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="cannot be written") as warned:
        check(layer, normal(3, 64), cache_dir=tmp_path / "file")
    assert len(warned) == 1


def again(value):
    return plain.decode(json.loads(json.dumps(plain.encode(value))))


def test_values_come_back_exactly():
    values = [1, 1.0, True, -0.0, math.inf, math.nan, 2**70, 1j, "tuple", ("list", [None]), {1: ()}]
    values += [torch.bfloat16, torch.channels_last, torch.strided, torch.device("cuda", 1)]
    assert repr(again(values)) == repr(values)
    for tensor in (normal(3, 2).T, torch.tensor(math.nan), torch.empty(0, 2), torch.tensor([True])):
        torch.testing.assert_close(again(tensor), tensor, equal_nan=True, check_stride=True)


def test_every_kernel_comes_back():
    for kernel in (kernel for operation in OPERATIONS for kernel in operation.kernels):
        assert (type(again(kernel)), vars(again(kernel))) == (type(kernel), vars(kernel))
