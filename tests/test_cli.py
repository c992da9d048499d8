import json
import os
import subprocess
import sys
import textwrap

import pytest
import torch

from rocmfx import bench
from rocmfx.bench import plots
from rocmfx.checks import subprocesses, verify
from rocmfx.cli import decoding, doctor, hub_models, main
from rocmfx.cli.loading import Request
from rocmfx.reporting.decisions import Decision, Report

LLAMA = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": 2}
OPT = {"model_type": "opt", "architectures": ["OPTForCausalLM"], "num_hidden_layers": 1}
OPT |= {"num_attention_heads": 2, "ffn_dim": 64}
FLUX = {"_class_name": "FluxTransformer2DModel", "num_layers": 1, "num_single_layers": 1}
no_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="this is what happens with no GPU")


def folder_with(tmp_path, config, name="config.json"):
    (path := tmp_path / "my modèl" / name).parent.mkdir(parents=True)
    path.write_text(config if isinstance(config, str) else json.dumps(config), encoding="utf-8")
    return f"hf:{tmp_path / 'my modèl'}"


@pytest.fixture
def script(tmp_path):
    code = """
        import functools
        import torch
        print("chatter")
        two = functools.cache(lambda: 2)
        def build():
            return torch.nn.Linear(1024, 1024), (torch.randn(4, 1024),)
        def misfit():
            return torch.nn.Linear(8, 8), (torch.randn(4, 9),)
        def frozen():
            return torch.nn.Linear(8, 8).requires_grad_(False), (torch.randn(4, 8),)
        def remembering():
            return (lambda x: x * two()), (torch.randn(4),)
        def no_inputs():
            return torch.nn.Linear(8, 8)
    """
    (tmp_path / "mine.py").write_text(textwrap.dedent(code))
    return str(tmp_path / "mine.py")


def command(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "rocmfx", *arguments], capture_output=True, text=True
    )


def kernels_of(capsys, *arguments):
    assert main(["explain", *arguments, "--json"]) == 0
    return {x["kernel"] for x in json.loads(capsys.readouterr().out)["decisions"]}


def test_explain_needs_only_a_configuration(tmp_path, capsys):
    model = folder_with(tmp_path, LLAMA)
    assert "aiter.hipb_mm" in kernels_of(capsys, model, "--target", "MI300X", "--length", "128")
    assert (
        main(["explain", model, "--target", "mi300x", "--dtype", "fp32", "-o", "attention=off"])
        == 0
    )
    text = capsys.readouterr().out
    assert "model.layers.*.mlp.down_proj" in text and "llama/modeling_llama.py:" in text
    assert "cast the model to bf16" in text and "the attention pass is turned off" in text


def test_explain_finds_a_pipelines_transformer(tmp_path, capsys):
    model = folder_with(tmp_path, FLUX, "transformer/config.json")
    assert "aiter.gemm_a16w16_asm" in kernels_of(capsys, model, "--target", "mi355x")


def test_explain_makes_inputs_for_qwen_image(tmp_path, capsys):
    model = folder_with(tmp_path, {"_class_name": "QwenImageTransformer2DModel", "num_layers": 1})
    assert "aiter.flash_attn_func" in kernels_of(capsys, model, "--target", "mi300x")


def test_explain_decodes_reads_a_byte_order_mark_and_names_what_it_leaves_out(tmp_path, capsys):
    config = LLAMA | {"num_hidden_layers": 1, "quantization_config": {"quant_method": "awq"}}
    model = folder_with(tmp_path, "\ufeff" + json.dumps(config))
    assert main(["explain", model, "--phase", "decode", "--length", "300", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    (attention,) = (x for x in report["decisions"] if x["pass_name"] == "attention")
    assert attention["flops"] == 2 * 2 * 300 * 4096 and attention["weight_bytes"] == 0
    assert report["weight_bytes"] == 2 * 4096 * (4 * 4096 + 3 * 11008 + 32000)
    assert "quantization_config (awq) is not modelled" in report["notes"][-1]


@pytest.mark.parametrize("config", [LLAMA, OPT], ids=["llama", "opt"])
def test_the_step_that_bench_decodes_is_one_graph_and_repeats_the_last_token(config, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 32}
    whole = hub_models.from_hub(folder_with(tmp_path, config | sizes)[3:], Request(2, 9))
    expected = whole.model.eval()(**whole.kwargs).logits[:, -1:]
    step = decoding.one_step(whole)
    for call in (step.model, torch.compile(step.model, backend="eager", fullgraph=True)):
        with torch.no_grad():
            torch.testing.assert_close(call(*step.args), expected)


def test_an_encoder_decoders_step_repeats_too_and_can_be_widened(tmp_path):
    config = {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"], "num_layers": 1}
    config |= {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_heads": 2, "vocab_size": 32}
    whole = hub_models.from_hub(folder_with(tmp_path, config)[3:], Request(2, 9))
    whole.model.eval().bfloat16()
    step = decoding.one_step(whole)
    step.model.float()
    for _ in range(2):
        expected = whole.model(**whole.kwargs).logits[:, -1:]
        torch.testing.assert_close(step.model(*step.args), expected)


def test_explain_trains(tmp_path, capsys):
    model = folder_with(tmp_path, LLAMA | {"num_hidden_layers": 1})
    arguments = "--phase", "train", "--target", "mi300x", "-o", "select=force", "--json"
    assert main(["explain", model, *arguments, "-o", "providers=triton"]) == 0
    taken = [x for x in json.loads(capsys.readouterr().out)["decisions"] if x["applied"]]
    assert [x["backward_kernel"] for x in taken] == ["triton.attention_backward"]


def test_an_encoder_cannot_decode(tmp_path, capsys):
    model = folder_with(tmp_path, {"model_type": "bert", "num_hidden_layers": 1})
    assert_one_line(capsys, ["explain", model, "--phase", "decode"], "takes only a decoder")


def test_explain_takes_timm_models(capsys):
    assert "triton.grouped_conv" in kernels_of(capsys, "timm:regnetx_002", "-o", "select=force")


def test_explain_takes_a_function_whose_prints_stay_out_of_the_json(script, capsys):
    assert kernels_of(capsys, f"{script}:build", "--target", "gfx942") == {None}
    assert kernels_of(capsys, f"{script}:build", "--target", "gfx942", "--dtype", "bf16") == {
        "aiter.hipb_mm"
    }


def test_explain_keeps_dynamos_warnings_to_itself(script, recwarn):
    assert main(["explain", f"{script}:remembering"]) == 0
    assert not [x for x in recwarn if "Dynamo detected" in str(x.message)]


def assert_one_line(capsys, arguments, message):
    assert main(arguments) == 2
    output = capsys.readouterr()
    (line,) = (x for x in output.err.splitlines() if x != "chatter")
    assert output.out == "" and line.startswith("rocmfx: ") and message in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("explain llama", "give hf:NAME_OR_FOLDER, timm:NAME or FILE.py:FUNCTION"),
        ("explain timm:resnet5O", "Did you mean 'resnet5"),
        ("explain timm:resnet18 --target mi3000x", "Did you mean 'mi300x'"),
        ("explain timm:resnet18 --dtype bf61", "Did you mean 'bf16'"),
        ("explain timm:resnet18 -o atention=0", "Did you mean 'attention'"),
        ("explain timm:resnet18 -o attention", "takes NAME=VALUE"),
        ("explain nowhere.py:build", "there is no file nowhere.py"),
        ("explain SCRIPT:biuld", "Did you mean 'build'"),
        ("explain SCRIPT:no_inputs", "must return (model, args)"),
        ("explain SCRIPT:misfit", "[4, 9]"),
        ("explain timm:resnet18 --phase decode", "takes only a decoder of text from hf:"),
        ("explain SCRIPT:frozen --phase train", "needs a weight or an input that requires"),
        ("bench --phase decode", "give a MODEL for --phase"),
        ("kernels --target h100", "not an AMD target"),
        pytest.param("bench timm:resnet18", "bench needs a GPU", marks=no_gpu),
    ],
)
def test_bad_arguments_get_one_line(arguments, message, script, capsys):
    assert_one_line(capsys, [x.replace("SCRIPT", script) for x in arguments.split()], message)


@pytest.mark.parametrize(
    ("config", "name", "message"),
    [
        ('{"model_type": "llama",', "config.json", "is not valid JSON"),
        ("[]", "config.json", "must hold a JSON object"),
        ({"model_type": "nonesuch"}, "config.json", "no model can be built"),
        (LLAMA | {"hidden_size": "wide"}, "config.json", "no model can be built"),
        (LLAMA, "other.json", "no config.json was found"),
        ({"_class_name": "Nonesuch"}, "config.json", "diffusers has no Nonesuch"),
        (
            {"model_type": "x", "auto_map": {"AutoConfig": "x.X"}},
            "config.json",
            "--trust-remote-code",
        ),
    ],
)
def test_bad_configurations_get_one_line(config, name, message, tmp_path, capsys):
    assert_one_line(capsys, ["explain", folder_with(tmp_path, config, name)], message)


def test_remote_code_does_not_run_unasked(tmp_path, capsys):
    classes = {"AutoConfig": "remote.Config", "AutoModel": "remote.Model"}
    model = folder_with(tmp_path, LLAMA | {"architectures": ["Model"], "auto_map": classes})
    (tmp_path / "my modèl" / "remote.py").write_text("raise SystemExit('remote code ran')")
    assert kernels_of(capsys, model)


def test_a_missing_library_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert_one_line(capsys, ["explain", "timm:resnet18"], "pip install timm")


def test_help_does_not_import_torch():
    code = "import sys; sys.modules['torch'] = None; from rocmfx.cli import main; main(['--help'])"
    assert "explain" in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_doctor_says_what_is_missing_and_the_mend():
    done = command("doctor")
    facts = dict(line.split(maxsplit=1) for line in done.stdout.splitlines())
    assert done.returncode == 0 and facts["torch"].startswith(torch.__version__)
    assert facts["aiter"].startswith("found") or "AITER_USE_SYSTEM_TRITON=1" in facts["aiter"]


@pytest.mark.parametrize(("version", "is_tested"), [("2.9.1", True), ("10.0.0a0+git1", False)])
def test_doctor_says_when_torch_is_newer_than_any_tested(monkeypatch, version, is_tested):
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(subprocesses, "run_each", lambda jobs, *limits: enumerate(map(str, jobs)))
    assert ("tested only up to" in dict(doctor.facts())["torch"]) != is_tested


def test_check_passes_on_this_gpu_or_with_none():
    done = command("check")
    assert done.returncode == 0, done.stdout + done.stderr
    for name in ("linear", "attention", "grouped_conv", "mxfp4_quant", "linear_4bit"):
        assert f"| `triton.{name}` | passed" in done.stdout


@no_gpu
def test_check_survives_a_kernel_that_crashes(monkeypatch, capsys):
    def fate(name, *args, **kwargs):
        return [0.0] if name != "triton.linear" else os._exit(9)

    monkeypatch.setattr(verify, "verify", fate)
    assert main(["check"]) == 1
    text = capsys.readouterr().out
    assert "`triton.linear` | **FAILED**: the process exited with status 9" in text
    assert "`triton.attention` | passed" in text and "\n1 of " in text
    assert text.count("AITER_USE_SYSTEM_TRITON") <= 1


@no_gpu
def test_check_leaves_aiter_to_its_forks(aiter_with, tmp_path):
    """In a new process, as a fork of one that has run a backward pass cannot run another."""
    code = """
import os
from rocmfx.checks import verify
from rocmfx.cli import main
kernels = [x for x in verify.all_kernels() if x[1].provider == "aiter"]
verify.all_kernels = lambda: iter(kernels)
print(os.getpid(), flush=True)
raise SystemExit(main(["check", "--target", "gfx950"]))
"""
    log, settings = aiter_with(), {"GPU_ARCHS": "gfx950", "PYTHONPATH": str(tmp_path / "site")}
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | settings, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout.count("| passed")) == (0, 10), done.stdout + done.stderr
    users = {pid for pid, _ in log.events()}
    assert users and int(done.stdout.split()[0]) not in users


def test_each_passs_share_of_the_gain_and_the_plot(tmp_path):
    times = {
        "eager": 200,
        "inductor": 100,
        "rocmfx": 60,
        "without linear": 70,
        "without attention": 90,
    }
    results = {name: bench.Result(time, 1, 1e-3, 2**20, 5) for name, time in times.items()}
    report = Report([Decision(x, "", True, f"triton.{x}", "") for x in ("linear", "attention")])
    comparison = bench.Comparison("a $model$ <b>", results, report)
    assert comparison.to_dict()["gain_by_pass"] == {"linear": 0.25, "attention": 0.75}
    plots.contenders([comparison], "a GPU", tmp_path / "plot.svg")
    assert "1.67x" in (tmp_path / "plot.svg").read_text()


@pytest.mark.gpu
def test_bench_prints_only_json_and_writes_its_plot(script, tmp_path):
    flags = (
        "--dtype",
        "bf16",
        "--mode",
        "reduce-overhead",
        "--json",
        "--plot",
        str(tmp_path / "a.png"),
    )
    done = command("bench", f"{script}:build", *flags)
    assert done.returncode == 0, done.stderr
    (row,) = json.loads(done.stdout)["rows"]
    assert row["results"]["rocmfx"]["error"] < 0.01 and (tmp_path / "a.png").stat().st_size
