import copy
import dataclasses
from pathlib import Path

import pytest
import torch
from torch import nn

from rocmfx import accuracy
from rocmfx.backend import Backend
from rocmfx.options import Options, read_options
from rocmfx.targets import named
from tests.support import applied, compiled, normal, refused


@pytest.mark.parametrize(
    ("name", "typed", "expected"),
    [
        *(("attention", x, False) for x in ("0", "off", "False", " NO ", False, 0)),
        *(("strict", x, True) for x in ("1", "on", "TRUE", "yes", True)),
        *(
            ("providers", x, ("aiter", "triton"))
            for x in (
                "aiter, triton",
                "Aiter triton",
                "[aiter,triton]",
                '["aiter", "triton"]',
                ["aiter", "TRITON"],
            )
        ),
        *(("emulate", x, named("gfx942")) for x in ("MI300X", "mi-300x", "gfx942:sramecc+:xnack-")),
        ("emulate", "gfx1100", named("gfx1100")),
        ("emulate", "none", None),
        ("select", "Force", "force"),
        ("mode", "reduce_overhead", "reduce-overhead"),
        ("quantize", "MXFP4-W4A4", "mxfp4_w4a4"),
        ("exclude", "lm_head, blocks.[01].*", ("lm_head", "blocks.[01].*")),
        ("exclude", "[01]", ("[01]",)),
        ("exclude", ["a,b"], ("a,b",)),
        *(
            ("max_packed_bytes", x, n)
            for x, n in [
                ("0", 0),
                (0, 0),
                ("off", 0),
                (None, None),
                ("2GiB", 2**31),
                ("1.5 MB", 1_500_000),
                (1e9, 10**9),
                ("1_000", 1000),
            ]
        ),
        *(("dump_dir", x, Path("/a b/é")) for x in ("/a b/é", '"/a b/é"', "'/a b/é' ")),
        ("dump_dir", "/it's", Path("/it's")),
        *(("exclude", x, ("a", "b.*")) for x in ('"a, b.*"', "'a', 'b.*'", """'["a", "b.*"]'""")),
        ("select", '""', None),
        *(
            ("inductor", x, {"max_autotune": False})
            for x in (
                "max_autotune=off",
                "max-autotune='No'",
                '"max_autotune=0"',
                {"max_autotune": "off"},
            )
        ),
        (
            "inductor",
            'max_autotune_gemm_backends="ATEN,TRITON", max_fusion_size="8"',
            {"max_autotune_gemm_backends": "ATEN,TRITON", "max_fusion_size": 8},
        ),
        *(
            ("inductor", x, {"max_autotune": True})
            for x in (
                '{"max_autotune": true}',
                "{'max_autotune': True}",
                "max_autotune=True",
                {"max-autotune": True},
            )
        ),
    ],
)
def test_values_are_read_as_people_type_them(name, typed, expected, monkeypatch):
    assert getattr(read_options({name: typed}), name) == expected
    if isinstance(typed, str):
        monkeypatch.setenv(f"ROCMFX_{name.upper()}", typed)
        assert getattr(read_options(), name) == expected


def test_options_win_over_the_environment(monkeypatch):
    monkeypatch.setenv("ROCMFX_LINEAR", "off")
    monkeypatch.setenv("ROCMFX_ATTENTION", "off")
    monkeypatch.setenv("ROCMFX_SELECT", "")
    options = read_options({"linear": True})
    assert (options.linear, options.attention, options.select) == (True, False, None)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"atention": False}, "unknown option 'atention'. Did you mean 'attention'"),
        ({"select": "mesure"}, "Did you mean 'measure'"),
        ({"linear": "flase"}, "Did you mean 'false'"),
        ({"providers": "aiter, tritn"}, "Did you mean 'triton'"),
        ({"emulate": "gfx924"}, "Did you mean 'gfx942'"),
        ({"emulate": "gfx943"}, "Did you mean 'gfx942'"),
        ({"emulate": "gfx1205"}, "Did you mean 'gfx1250'"),
        ({"mode": "reduce-overhed"}, "Did you mean 'reduce-overhead'"),
        ({"inductor": {"max_autotun": True}}, "Did you mean 'max_autotune'"),
        ({"inductor": "max_autotune=of"}, "Did you mean 'off'"),
        ({"inductor": "max_fusion_size=lots"}, "max_fusion_size takes a value of type int"),
        ({"inductor": 3}, "must be a dict"),
        ({"max_autotune": True}, "is an option of Inductor's. Pass it as"),
        ({"max_packed_bytes": "-1"}, "must be a size such as"),
        ({"exclude": [3]}, "must be a list of strings"),
        ({"dump_dir": True}, "must be the path of a folder"),
    ],
)
def test_a_bad_option_names_the_mend(options, message):
    with pytest.raises(ValueError, match=message):
        read_options(options)


def test_a_misspelt_variable_names_the_nearest(monkeypatch):
    monkeypatch.setenv("ROCMFX_DUMPDIR", "dumps")
    with pytest.raises(ValueError, match="Did you mean 'ROCMFX_DUMP_DIR'"):
        read_options()


def test_a_bad_option_stops_torch_compile():
    with pytest.raises(Exception, match="Did you mean 'attention'"):
        torch.compile(torch.sin, backend="rocmfx", options={"atention": 0})(torch.ones(2))


def is_quantised(run, layer):
    x = normal(4, 64)
    return accuracy.error(run(x), layer(x)) > 0.03


@pytest.mark.parametrize("order", [("mxfp4_w4a16", ""), ("", "mxfp4_w4a16")])
def test_each_model_keeps_the_variables_of_its_first_call(order, monkeypatch):
    backend, models = Backend(lambda graph, inputs, settings: graph.forward), []
    for value in order:
        monkeypatch.setenv("ROCMFX_QUANTIZE", value)
        for _ in range(2):  # the second shares the first's code
            layer = nn.Linear(64, 64, dtype=torch.bfloat16)
            models.append((torch.compile(layer, backend=backend), layer, bool(value)))
            assert is_quantised(*models[-1][:2]) == bool(value)
    assert all(is_quantised(run, layer) == expected for run, layer, expected in models)
    assert len(applied("linear_4bit")) == len(refused("linear")) == 1


def test_a_backend_forced_on_every_model_follows_the_variables(monkeypatch):
    backend = Backend(lambda graph, inputs, settings: graph.forward)
    for value in ("mxfp4_w4a16", ""):
        monkeypatch.setenv("ROCMFX_QUANTIZE", value)
        layer = nn.Linear(64, 64, dtype=torch.bfloat16)
        with torch.compiler.set_stance(force_backend=backend):
            assert is_quantised(torch.compile(layer), layer) == bool(value)


def test_a_mistaken_variable_can_be_put_right(monkeypatch):
    run = compiled(lambda x: x + 1)
    monkeypatch.setenv("ROCMFX_LINEAR", "flase")
    with pytest.raises(Exception, match="Did you mean 'false'"):
        run(torch.ones(1))
    monkeypatch.setenv("ROCMFX_LINEAR", "false")
    assert run(torch.ones(1)) == 2


def test_deep_copies_of_a_compiled_model_share_its_code():
    run = compiled(nn.Linear(64, 64, dtype=torch.bfloat16), fullgraph=True)
    for model in (copy.deepcopy(run), run, *(copy.deepcopy(run) for _ in range(10))):
        model(normal(4, 64))
    assert len(applied("linear")) == 1


def test_every_option_is_in_the_manual():
    manual = (Path(__file__).parents[1] / "docs" / "options.md").read_text()
    assert [x.name for x in dataclasses.fields(Options) if f"`{x.name}`" not in manual] == []
