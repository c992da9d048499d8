"""The project's benchmark suite, with a CPU and a made-up clock in the place of a GPU."""

import gc
import json
import os
import signal
import time
import weakref
from functools import partial

import pytest
import torch

from rocmfx import bench
from rocmfx.backend import Backend
from rocmfx.bench import launches, replays
from rocmfx.bench.suite import (
    attention,
    decoding,
    experts,
    generating,
    gpu,
    grouped_conv,
    linear,
    linear_8bit,
    mxfp4,
    never_slower,
    runner,
    steps,
    training,
    workers,
)
from rocmfx.bench.suite.record import Goal, Outcome, Record, gain_over, time_over
from rocmfx.checks import timing
from rocmfx.cli import main
from rocmfx.reporting.decisions import Report
from tests.worker_jobs import counting_ticks, dying_in_a_turn, ticking

SMALL_FLUX = {
    **{"num_layers": 0, "num_single_layers": 1, "num_attention_heads": 2, "attention_head_dim": 16},
    **{"axes_dims_rope": (4, 6, 6), "joint_attention_dim": 32, "pooled_projection_dim": 32},
}
TINY = {
    **{"num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 32, "head_dim": 8},
    **{"num_attention_heads": 2, "num_key_value_heads": 1, "vocab_size": 48},
}
WITHOUT_INDUCTOR = Backend(lambda graph, *unused: graph.forward)


@pytest.fixture
def no_gpu_needed(monkeypatch):
    """Rows run on the CPU, graphs go no further than rocmfx, and every call takes 10 us."""

    def time_in_turns(calls, close=0):
        return [(call(), timing.Timing(10.0, 0.0, 1.0))[1] for call in calls]

    monkeypatch.setattr(timing, "time_in_turns", time_in_turns)
    monkeypatch.setattr(timing, "time_briefly", lambda call: time_in_turns([call])[0])
    monkeypatch.setattr(timing, "time_calls", lambda calls: time_in_turns(calls[:1])[0])
    monkeypatch.setattr(timing, "host_us_in_turns", lambda calls: [1.0] * len(calls))
    monkeypatch.setattr(replays, "time_replayed", lambda calls: time_in_turns(calls[:1])[0])
    monkeypatch.setattr(timing, "cold_copies", lambda nbytes, device: 2)
    for name in (
        "synchronize",
        "reset_peak_memory_stats",
        "memory_allocated",
        "max_memory_allocated",
    ):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (2**36, 2**36))
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(gpu, "DEVICE", torch.device("cpu"))
    monkeypatch.setattr(launches, "DEVICE_TYPE", "CPU")
    monkeypatch.setattr(bench, "machine", lambda: "a CPU")
    monkeypatch.setattr("rocmfx.bench.comparison.backend", WITHOUT_INDUCTOR)
    monkeypatch.setattr(torch, "compile", partial(_without_inductor, torch.compile))


def _without_inductor(compile, model, backend="inductor", mode=None, **settings):
    if backend == "inductor":
        return compile(model, backend="eager", **settings | {"options": None})
    return compile(model, backend=WITHOUT_INDUCTOR if backend == "rocmfx" else backend, **settings)


def targets_read_from(label, row):
    """What a row gives, and the figure of each target that is its alone."""
    record = runner.run({"": {label: row}}, runner.suite()[1], [], jobs=None)
    assert record.is_whole, record.outcomes[label].traceback
    goals = json.loads(record.to_json())["targets"]
    return record.outcomes[label].found, {x["name"]: x["figure"] for x in goals}


def comparison(label, inductor=10.0, ours=5.0, errors=(1e-3, 1e-3), **beside):
    results = {
        name: bench.Result(took, 0.1, error, 2**20, 1.0)
        for name, took, error in zip(("inductor", "rocmfx"), (inductor, ours), errors)
    }
    return bench.Comparison(label, {"eager": results["inductor"], **results}, Report(), beside)


def test_labels_are_distinct_and_targets_name_rows_that_exist():
    groups, goals = runner.suite()
    labels = [label for rows in groups.values() for label in rows]
    assert len(set(labels)) == len(labels) and len({x.name for x in goals}) == len(goals)
    assert {label for goal in goals for label in goal.labels} <= set(labels)


@pytest.mark.parametrize(
    ("label", "row"),
    [
        ("QKV M=1", partial(linear.projections, 1, [64, 32, 32], 64)),
        ("watching 224 weights", partial(linear.watching, 4)),
        ("decoding, batch 01", partial(attention.decode, 1, 16)),
        ("add, RMSNorm, quantise", partial(mxfp4.add_norm_quantise, (4, 64))),
        ("W4A16 M=1 N=14336 K=4096", partial(mxfp4.w4a16, 1, 32, 64)),
        (
            "3 Flux blocks, 4096 + 512 tokens, default",
            partial(linear_8bit.flux, SMALL_FLUX, 2, 3, "default"),
        ),
    ],
)
def test_a_row_gives_what_its_targets_read(label, row, no_gpu_needed):
    _, figures = targets_read_from(label, row)
    assert figures and all(figure > 0 for figure in figures.values())


def test_what_an_earlier_call_left_does_not_come_off_the_peak(no_gpu_needed, monkeypatch):
    live, peaks = weakref.WeakSet(), []

    @torch.compiler.disable
    def leave_a_cycle():
        gc.collect()
        live.add(left := torch.nn.Identity())
        left.cycle = [left]
        peaks.append(len(live))

    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: len(live))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: peaks[-1])
    found = bench.compare("cycles", lambda x: (leave_a_cycle(), x + 1)[1], [torch.ones(2)])
    assert [x.peak_bytes for x in found.results.values()] == [1, 1, 1]


def test_a_decoding_step_gives_what_its_targets_read(no_gpu_needed, monkeypatch):
    monkeypatch.setattr(gpu, "moving_us", float)
    row = partial(decoding.step, decoding.LLAMA_1B | TINY, 2, held=4, quantises=True)
    found, figures = targets_read_from("8 Llama-8B layers, batch 1", row)
    assert len(figures) == 3 and all(figure > 0 for figure in figures.values())
    for goal in (x for x in decoding.GOALS if "Steps: " in x.name or "host time" in x.name):
        assert goal.figure(found) == 1
    weights, cached = 32 * (48 + 2 * 16 + 2 * 8 + 3 * 32 + 3), 2 * 2 * 4 * 8
    assert found.beside_us[steps.LIMIT] == 2 * (weights + cached), "a tied embedding is read"
    assert found.results[decoding.UNFUSED].error == found.results["eager"].error < 0.1
    profile = found.to_dict()["launches"][steps.TUNED]
    assert {x["name"]: x["count"] for x in profile}["aten::linear"] == 8
    assert "rocmfx, launches a layer" in str(found) and runner._spoils(Outcome(found))


def test_an_adapter_is_timed_beside_the_same_step_without_it(no_gpu_needed):
    row = partial(decoding.adapted, steps.LLAMA_8B | TINY, 8, held=4)
    found, figures = targets_read_from("8 Llama-8B layers, LoRA of rank 8", row)
    products = {k: sum(x.name == "aten::linear" for x in v) for k, v in found.launches.items()}
    assert (products["rocmfx"], products[decoding.NO_ADAPTER]) == (3 * 7 + 1, 7 + 1)
    assert list(figures.values()) == [0] and 0 < found.results["rocmfx"].error < 0.1


def test_every_way_to_generate_is_compiled_once_and_gives_the_same_text(no_gpu_needed, monkeypatch):
    texts, rate = [], generating._tokens_a_second
    monkeypatch.setattr(generating, "_ROUNDS", 1)
    monkeypatch.setattr(generating, "_tokens_a_second", lambda x: (texts.append(x()), rate(x))[1])
    monkeypatch.setattr("transformers.CompileConfig._compile_all_devices", True)
    row = partial(generating.rates, steps.QWEN3_SMALL | TINY, held=3, new=4)
    found, figures = targets_read_from(*decoding.GENERATING, row)
    assert len(found) == 4 and figures["generate(): gain"] > 0
    assert texts[0].shape == (1, 4) and all(torch.equal(texts[0], x) for x in texts)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("emc" + "lallln" * 4 + "lv", 6),
        ("emc" + "lalll" * 3 + "lallvl" + "l", 5),
        ("epppp" + "lalll" * 4 + "l", 6),
        ("e" + "".join(f"l{own}alll" for own in "1234") + "l", 6),
    ],
    ids=["plain", "a stray between", "hoisted", "named apart"],
)
def test_launches_a_layer_leave_out_only_those_made_once(names, expected):
    assert launches.a_layer([launches.Launch(name, 1.0) for name in names], 4) == expected


@pytest.mark.parametrize("shape", [experts.QWEN3_30B, experts.GPT_OSS_20B])
def test_a_step_of_experts_is_held_to_the_bytes_that_it_reads(shape, no_gpu_needed, monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 16, "moe_intermediate_size": 16, "head_dim": 8}
    small = shape | sizes | {"num_hidden_layers": 1, "sliding_window": 4}
    monkeypatch.setattr(gpu, "moving_us", float)
    even, skewed = (experts.step(small, 3, "batched_mm", x, "", held=6) for x in (False, True))
    assert even.beside_us[steps.LIMIT] > skewed.beside_us[steps.LIMIT] > 0
    assert even.results["rocmfx"].error == even.results["eager"].error


@pytest.mark.parametrize(("format", "goals"), [("FP8", 3), ("INT8", 2)])
def test_an_8_bit_step_is_held_to_its_codes(format, goals, no_gpu_needed, monkeypatch):
    pytest.importorskip("torchao")
    monkeypatch.setattr("torchao.quantization.quant_api._check_hardware_support", lambda *x: None)
    monkeypatch.setattr(gpu, "moving_us", float)
    sizes = {"hidden_size": 64, "intermediate_size": 32, "head_dim": 2, "vocab_size": 16}
    small = steps.LLAMA_8B | sizes | {"num_hidden_layers": 1}
    label = next(x for x in decoding.IN_8_BITS if format in x)
    row = partial(linear_8bit.step, small, format, 2, held=4)
    record = runner.run({"": {label: row}}, decoding.GOALS, [], jobs=None)
    assert record.is_whole, record.outcomes[label].traceback
    assert sum(x["figure"] > 0 for x in json.loads(record.to_json())["targets"]) == goals
    found, weights = record.comparisons[0], 64 * (2 * 64 + 2 * 16 + 3 * 32 + 16)
    assert weights < found.beside_us[steps.LIMIT] < 1.25 * weights
    assert 0 < found.results["rocmfx"].error < 0.1


@pytest.mark.parametrize("rank", [0, 4])
def test_a_training_row_compares_gradients_too(rank, no_gpu_needed):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8, "num_hidden_layers": 1}
    found = training.decoder(training.QWEN3_SMALL | sizes, (5, 3), rank, "")
    assert 1e-3 < found.results["rocmfx"].error == found.results["eager"].error < 0.1
    assert training.gain_on_gpu()(found) == 1


def test_block_scaled_rows_reach_the_pass_and_stand_beside_bf16(no_gpu_needed):
    found = linear_8bit.block_scaled(3, 128, 256, "")
    assert "fp32[3, 2]" in found.report.decisions[0].problem
    assert 0 < found.results["rocmfx"].error < 0.01
    assert all(goal.figure(found) == 1 for goal in linear_8bit.GOALS if "FP8 blocks" in goal.name)


def test_a_convolution_is_timed_beside_a_copy_with_autotuning_on(no_gpu_needed):
    found = grouped_conv.conv2d(grouped_conv.Layer(2, 8, 6, 4, 3), "nchw", "conv")
    assert found.beside_us == {"a copy": 10} and torch.backends.cudnn.benchmark
    assert 0 < found.results["rocmfx"].error < 0.01


def test_a_dynamic_row_says_if_it_was_compiled_again(no_gpu_needed):
    assert never_slower.dynamic_attention((8, 5, 3), (24, 9), "").notes == []
    assert "rocmfx compiled again" in never_slower.dynamic_attention((8,), (24, 9), "").notes[-1]


def test_targets_and_the_check_on_every_row():
    rows = [
        comparison("fast", ours=2.5, copy=2.0),
        comparison("slow", ours=10.3),
        comparison("wrong", errors=(1e-3, 2.1e-3)),
        comparison("level", ours=10.2, errors=(0.0, 0.0)),
    ]
    goals = [
        Goal("mean", 2.8, ["fast", "wrong"], mean=True),
        Goal("least", 2.8, ["fast", "wrong"]),
        Goal("floor", 1.2, ["fast"], time_over("copy"), at_most=True),
        Goal("no such peer", 1, ["fast"], gain_over("cudnn")),
        Goal("cut off", 1, ["fast", "late"]),
        Goal("not asked for", 1, ["other"]),
    ]
    groups = dict.fromkeys([*(row.label for row in rows), "late"], "group")
    record = Record("a GPU", groups, goals, outcomes={x.label: Outcome(x) for x in rows})
    content = json.loads(record.to_json())
    assert [(x["figure"], x["met"]) for x in content["targets"]] == [
        (pytest.approx(8**0.5), True),
        (2, False),
        (1.25, False),
        (None, None),
        (None, None),
    ]
    assert list(content["shortfalls"]) == ["slow", "wrong"] and content["unfinished"] == ["late"]
    assert "2 of 4 rows are at least 0.98x" in str(record) and not record.is_whole
    assert content["version"] == 1 and all(x["speedup"] and x["results"] for x in content["rows"])


def test_an_interrupted_run_keeps_its_rows(no_gpu_needed, monkeypatch, tmp_path, capsys):
    rows = {
        "first": comparison,
        "optional": lambda label: __import__("not_installed"),
        "broken": lambda label: 1 / 0,
        "ended": lambda label: os.kill(os.getpid(), signal.SIGTERM) or time.sleep(9),
    }
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(runner, "suite", lambda: ({"": rows}, []))
    monkeypatch.setattr(runner, "run", partial(_in_this_process, runner.run))
    files = "--output", str(tmp_path / "a.json"), "--plot", str(tmp_path / "a.svg")
    assert main(["bench", "--json", *files]) == 1
    output = capsys.readouterr()
    content = json.loads(output.out)
    assert content == json.loads((tmp_path / "a.json").read_text())
    assert [x["label"] for x in content["rows"]] == ["first"] and content["unfinished"] == ["ended"]
    assert "Not run: optional: it needs not_installed" in output.err
    assert "ZeroDivisionError" in content["failures"][1]["traceback"]
    assert "2.00x" in (tmp_path / "a.svg").read_text()


def _in_this_process(run, groups, goals, only, jobs, output):
    return run(groups, goals, only, None, output)


def test_workers_stop_for_each_other_and_survive_a_crash(tmp_path):
    jobs = {
        "ticks": workers.Job(partial(ticking, tmp_path), gib=8),  # and then only 4
        "large": workers.Job(partial(os.path.exists, tmp_path / "done"), gib=7),
        "counts": workers.Job(partial(counting_ticks, tmp_path), gib=4),
        "dies": workers.Job(dying_in_a_turn, gib=10),
    }
    results = dict(workers.run_each(jobs, at_once=2, gib=10, spoils=lambda result: False))
    alone, together = results["counts"]
    assert alone == 0 < together
    assert results["large"] is True, "it began before there was room"
    assert results["dies"].reason == "the process was ended by SIGKILL"
    with pytest.raises(ProcessLookupError):
        os.kill(results["ticks"], 0)


def test_a_row_that_lacked_memory_comes_again_with_more(no_gpu_needed, monkeypatch):
    asked = []

    def run_each(jobs, at_once, gib, spoils):
        for label, job in jobs.items():
            asked.append((label, job.gib))
            yield label, job.run()

    def hungry(label):
        if asked[-1][1] < 60:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return comparison(label)

    monkeypatch.setattr(workers, "run_each", run_each)
    rows = {"long": runner.Costly(comparison, 1, 30), "large": runner.Costly(hungry, 50, 20)}
    assert runner.run({"": rows}, [], [], jobs=2).is_whole
    assert asked == [("large", 50), ("long", 1), ("large", 100)]


def test_a_comparison_says_what_memory_it_still_needs(no_gpu_needed, monkeypatch):
    told = []
    monkeypatch.setattr("rocmfx.bench.comparison.memory_watchers", [told.append])
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: 2**30)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 9 * 2**30)
    bench.compare("", lambda x: x + 1, [torch.ones(2)])
    assert told == [9 * 2**30]


@pytest.mark.gpu
def test_the_profiler_sees_the_launches_of_a_cuda_graph():
    found = decoding.step(steps.QWEN3_SMALL | {"num_hidden_layers": 4}, 1, "", held=64)
    ours, theirs = (found.figures[steps.launch_count(x).name] for x in ("rocmfx", "inductor"))
    assert 4 <= ours < theirs


@pytest.mark.gpu
def test_rows_are_timed_side_by_side(capsys):
    assert main(["bench", "--jobs", "2", "--json", "--only", "N=2048 K=2048"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert len(rows) == 2 and all(row["alone_seconds"] > 0 for row in rows)
