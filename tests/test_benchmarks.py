"""The scripts behind docs/benchmarks.md."""

import itertools
import json
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

import fusewright as fw
from benchmarks import (
    chart,
    checkpoint,
    engine,
    engines,
    headline,
    long_contexts,
    plugin_agreement,
    plugin_kernels,
    publish,
    servers,
    side_by_side,
    speculation,
    startup,
    tables,
)
from benchmarks.side_by_side import Case, run_cases
from fusewright.errors import BenchmarkError
from fusewright.hf.loading import load_model
from tests.support.drafts import uncompiled
from tests.support.environment import DEVICE
from tests.support.graphs import FAST_KERNELS
from tests.support.models import tiny_config, tiny_model, tokens

CASES = publish.stored_cases(tables.RESULTS)
DECLARED = {case.name: case for cases in headline.PARTS.values() for case in cases}


@pytest.fixture
def gpu(monkeypatch):
    """Takes a function from a case to its result, which stands in for the case's process."""
    properties = SimpleNamespace(total_memory=2**36, name="GPU")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    return lambda result: monkeypatch.setattr(
        side_by_side, "run_cases", lambda cases, *_: ((case, result(case)) for case in reversed(cases))
    )


def test_the_chart_shows_the_stored_figures():
    assert publish.CHART.read_text() == chart.roofline_chart(CASES)
    assert publish.ENGINE_CHART.read_text() == chart.engines_chart(
        json.loads(tables.ENGINE_RESULTS.read_text())
    )


def test_the_page_shows_the_stored_figures_of_one_gpu():
    text, cases = publish.PAGE.read_text(), CASES
    assert tables.with_tables(text, cases) == text
    assert tables.with_tables(text, cases | {"30b-decode-1": cases["14b-decode-1"]}) != text
    assert len({case["card"] for case in cases.values()}) == 1


def test_each_stored_figure_came_from_today_s_command_within_its_memory():
    for name, stored in CASES.items():
        assert stored["command"] == f"fusewright bench {DECLARED[name].command}"
        peak = max(row.get("peak_bytes_with_compile") or 0 for row in stored["rows"])
        assert peak <= DECLARED[name].gib * 2**30, name


def test_a_run_stores_what_it_measured_and_keeps_the_rest(gpu, tmp_path, monkeypatch):
    output = tmp_path / "results.json"
    output.write_text(json.dumps({"format": 1, "cases": CASES}))
    results = {
        "rows": {"rows": [{"name": "fusewright", "report": {}}]},
        "30b-even": {"error": "time ran out"},
    }
    gpu(lambda case: results[case.name])
    monkeypatch.setattr(sys, "argv", ["headline", *results, "--output", str(output), "--commit", "abc"])
    with pytest.raises(SystemExit, match=r"^30b-even: time ran out\n"):
        headline.main()
    name = "rows"
    measured = {"command": CASES[name]["command"], "commit": "abc", "rows": [{"name": "fusewright"}]}
    assert json.loads(output.read_text())["cases"] == CASES | {name: measured}


@pytest.mark.parametrize(("gib", "companions"), [(80, [0, 1]), (15, [0, 0])])
def test_cases_share_the_gpu_if_they_fit(monkeypatch, gib, companions):
    running, seen = [], []

    def start(case, folder):
        seen.append(len(running))
        running.append(case)
        (folder / f"{case.name}.pid").touch()
        return SimpleNamespace(pid=case.name, returncode=1, poll=lambda: 1)

    monkeypatch.setattr(side_by_side, "_start", start)
    monkeypatch.setattr(side_by_side, "_end", lambda _: None)
    monkeypatch.setattr(side_by_side, "_signal_others", lambda *_: None)
    monkeypatch.setattr(side_by_side.os, "sched_getaffinity", lambda _: range(16))
    for case, _ in run_cases([DECLARED["rows"], DECLARED["30b-even"]], gib, 60):
        running.remove(case)
    assert seen == companions


def test_cases_that_do_not_end_in_time_are_named():
    cases = [Case("running", "kernels", 1), Case("waiting", "kernels", 1)]
    assert list(run_cases(cases, 1, 0.1)) == [(case, {"error": "time ran out"}) for case in cases]


def test_an_engine_is_timed_on_new_prompts_of_the_workload_s_lengths(monkeypatch):
    monkeypatch.setitem(engine.WORKLOADS, "3x20", ([20] * 3, 1))
    generate, calls = engine.in_transformers(tiny_model(num_hidden_layers=1)), []
    row = engine.measure(lambda prompts, new: (calls.append(prompts), generate(prompts, new)), "3x20", 96)
    assert row.keys() == {"workload", "first_token_ms"}
    assert {tuple(map(len, prompts)) for prompts in calls} == {(20, 20, 20)}
    assert len({str(prompts) for prompts in calls}) == len(calls)


def test_a_model_is_stored_and_drawn_once_all_its_engines_have_run(gpu, tmp_path, monkeypatch):
    def result(case):
        place = ["fusewright", "vllm", "stock"].index(case.command.split()[0]) + 1
        rows = [{"workload": "512", "first_token_ms": 10 * place, "step_ms": place}]
        return {"error": "it failed"} if case.name == "0.6b-vllm" else {"rows": rows}

    gpu(result)
    output, drawn = tmp_path / "engines.json", tmp_path / "engines.svg"
    earlier = [
        {"model": model, "engine": "fusewright", "rows": [{"workload": "512", "step_ms": 9}]}
        for model in ("Qwen3-14B FP8", "Qwen3-0.6B bf16")
    ]
    output.write_text(json.dumps({"format": 1, "gpu": "GPU", "runs": earlier}))
    monkeypatch.setattr(sys, "argv", ["engines", "14b", "0.6b", f"--output={output}", f"--chart={drawn}"])
    with pytest.raises(SystemExit, match=r"^0\.6b-vllm: it failed"):
        engines.main()
    *measured, kept = json.loads(output.read_text())["runs"]
    steps = [(run["engine"], run["rows"][0]["step_ms"]) for run in measured]
    assert steps == [("fusewright", 1), ("vllm", 2), ("stock", 3)] and kept == earlier[1]
    widths = [bar.get("width") for bar in ElementTree.parse(drawn).iterfind("{*}rect[@x]")]
    assert widths == ["67", "67", "133", "133", "200", "200"]


@pytest.mark.parametrize(
    ("model", "name"), [("14b-block", "fusewright"), ("14b-w4", "stock"), ("14b", "vllm-marlin")]
)
def test_an_engine_is_not_timed_in_another_precision_than_its_label(model, name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["engines", model, "--engine", name])
    with pytest.raises(SystemExit):
        engines.main()
    assert f"{name} cannot be timed on {engines.MODELS[model].label}" in capsys.readouterr().err


def test_without_a_model_an_engine_is_timed_on_those_that_suit_it(monkeypatch):
    chosen = []
    monkeypatch.setattr(sys, "argv", ["engines", "--engine", "vllm-marlin"])
    monkeypatch.setattr(engines, "run_comparisons", lambda comparisons, _: chosen.extend(comparisons))
    engines.main()
    assert [case.name for own in chosen for case in own.cases] == ["14b-w4-vllm-marlin"]


def test_vllm_samples_only_if_asked():
    assert engines.case_for("0.6b", "vllm", ()).command.endswith("bf16 64 512 8192")
    assert engines.case_for("0.6b", "vllm", ["512-sampled"]).command.endswith("bf16 512-sampled")


@pytest.mark.parametrize(
    ("stored", "comparison", "result"),
    [
        ("SERVER_RESULTS", partial(servers.comparison, "14b", servers.SERVERS, Path()), "runs"),
        ("PLUGIN_RESULTS", plugin_kernels.comparison, "layers"),
    ],
)
def test_a_comparison_is_stored_as_its_table_reads_it(stored, comparison, result, gpu, tmp_path):
    earlier, output = json.loads(getattr(tables, stored).read_text()), tmp_path / "results.json"
    gpu(lambda case: earlier[result][case.name])
    side_by_side.run_comparisons([comparison(output)])
    written = json.loads(output.read_text())
    assert json.dumps(written) == json.dumps(earlier | {"gpu": "GPU"})


@pytest.mark.parametrize(("family", "precision"), [("qwen3", "w4a16"), ("gpt_oss", "mxfp4")])
def test_a_random_checkpoint_loads_at_its_own_size(family, precision, tmp_path):
    config = tiny_config(family, hidden_size=128, intermediate_size=128, head_dim=32)
    size = checkpoint.write_packed(config, precision, tmp_path, DEVICE)
    model = load_model(str(tmp_path), DEVICE)
    assert 0.99 * size < sum(tensor.nbytes for tensor in model.state_dict().values()) <= size
    assert 0.1 < model(tokens()).logits.std() < 1


def test_every_engine_s_start_is_stored_and_gets_a_row(gpu, tmp_path, monkeypatch):
    def result(case):
        clock = itertools.count(10 * startup.CASES.index(case))
        monkeypatch.setattr(
            "fusewright.tools.bench.startup._in_a_new_process", lambda *_: [next(clock), next(clock)]
        )
        startup.work(tmp_path, *case.command.split())
        return json.loads((tmp_path / "result.json").read_text())

    gpu(result)
    output = tmp_path / "startup.json"
    monkeypatch.setattr(startup, "default_device", lambda: DEVICE)
    monkeypatch.setattr(tables, "STARTUP_RESULTS", output)
    monkeypatch.setattr(sys, "argv", ["startup", "--output", str(output)])
    startup.main()
    heading, *rows = tables.TABLES["start-up"](CASES)
    assert heading[2:] == ["First token: cold", "warm", "Decoding: cold", "warm"]
    assert rows[0] == ["Qwen3-0.6B bf16", "fusewright", "0.0", "2.0", "1.0", "3.0"]
    assert [row[:2] for row in rows[3:]] == [
        ["Qwen3-14B FP8", own] for own in ("fusewright", "stock", "vllm")
    ]


def test_a_start_alone_is_printed_and_leaves_the_stored_ones(gpu, tmp_path, monkeypatch, capsys):
    gpu(lambda case: {"command": case.command})
    output = tmp_path / "startup.json"
    monkeypatch.setattr(sys, "argv", ["startup", "--alone", "14b-vllm-start", "--output", str(output)])
    startup.main()
    assert json.loads(capsys.readouterr().out) == {"command": "vllm 14b"} and not output.exists()


def test_a_step_that_takes_no_time_is_refused(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(engine, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    with pytest.raises(BenchmarkError, match="not warm"):
        engine.measure(lambda _, new: clock.__setitem__(0, clock[0] + 1 / new), "512", 96)


def test_drafts_and_turns_are_timed_through_generate(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    model = fw.optimize(tiny_model(num_hidden_layers=1, vocab_size=1000), FAST_KERNELS)
    with uncompiled(model):
        assert speculation.step_ms(model, 4, 16) != 0
        assert model.generate.drafts.drafted == 3 * model.generate.drafts.steps
        assert len(speculation.turns_ms(model, 100, 2)) == 2
    assert fw.report(model).notes == [] and len(set(speculation.edit_prompts())) == 10


def test_a_long_workload_is_one_call_that_gives_its_step_and_its_cache(monkeypatch):
    for name in ("reset_peak_memory_stats", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda: 0)
    clock = itertools.accumulate([100, 1, 50, *[1] * 100])  # a slow step plays no part
    monkeypatch.setattr(long_contexts, "time", SimpleNamespace(perf_counter=lambda: next(clock)))
    monkeypatch.setitem(long_contexts.WORKLOADS, "2x70", [70] * 2)
    model = fw.optimize(tiny_model(num_hidden_layers=1), FAST_KERNELS)
    with uncompiled(model):
        row = long_contexts.measure(model, "2x70")
    per_token = 4 * model.config.num_key_value_heads * model.config.head_dim
    assert (row["step_ms"], row["bytes"]) == (1000, 2 * 192 * per_token)


@pytest.mark.slow
def test_a_server_is_started_on_a_random_checkpoint_and_put_under_load(tmp_path, monkeypatch):
    pytest.importorskip("tests.support.servers")
    config, folder = tiny_config(vocab_size=3300, max_position_embeddings=4096), tmp_path / "model"
    checkpoint.write_packed(config, "fp8", folder, DEVICE)
    checkpoint.write_tokenizer(config.vocab_size, folder)
    monkeypatch.setattr(servers, "LOADS", ((2, 3),))
    monkeypatch.setattr(servers, "_TOKENS", 10)
    servers.work(tmp_path, "fusewright", str(folder))
    result = json.loads((tmp_path / "result.json").read_text())
    assert [row["requests"] for row in result["rows"]] == [3] and len(set(result["likeliest"])) > 1


def test_two_answers_are_compared_until_they_part():
    first, second = (
        [[(5, -1.0), (6, -2.0), (7, -3.0)], [(1, -1.0)]],
        [[(5, -1.5), (9, -2.0), (7, -3.0)], [(1, -1.25)]],
    )
    assert plugin_agreement.common_gaps(first, second) == [0.5, 0.25]
