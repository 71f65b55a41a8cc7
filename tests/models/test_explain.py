"""Plans from a configuration alone."""

import inspect
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

import fusewright as fw
from fusewright.compat.fake import Weightless
from fusewright.errors import ModelError
from fusewright.graph.provenance import calling_frame
from fusewright.hf.configs import load_config
from fusewright.hf.loading import load_model
from fusewright.reporting.site import Saving, Site
from fusewright.target import detect_target
from fusewright.tools.explain.repeats import _covering, skip_repeats
from tests.support.checkpoints import write_fp8
from tests.support.environment import DEVICE
from tests.support.graphs import llama_norm
from tests.support.models import FAMILIES, sites_with, tiny_config, tiny_model, tokens

H100 = {"target": "h100"}
SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"


def outline(report):
    sites = [site for site in report.sites if site.graph != "sample"]  # a plan has no call to take it from
    return {site.id: (site.status, site.parts, site.provider, site.source) for site in sites}


def real_report(model, config, quantize=None):
    ids = tokens()
    fw.optimize(model, config, quantize).generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=2)
    return fw.report(model)


# `getrusage` would count this process's peak too, and those of its earlier children.
WITH_PEAK = """import atexit, sys
from fusewright.cli.main import main
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
main()"""


def explained_by_command(*arguments):
    printed = subprocess.check_output([sys.executable, "-c", WITH_PEAK, "explain", "--json", *arguments])
    return fw.Report.from_dict(json.loads(printed))


def skeleton(**changes):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(tiny_config("llama", **changes), dtype=torch.bfloat16).eval()


def line_of(function, words):
    lines, first = inspect.getsourcelines(function)
    return f"{Path(__file__).name}:{first + next(i for i, line in enumerate(lines) if words in line)}"


@pytest.mark.usefixtures("without_cpp")
@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        ("qwen3_moe", None),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (("qwen3", None), ("qwen3", "fp8"), ("deepseek_v3", "fp8"), ("gpt_oss", None))
        ),
    ],
)
def test_the_plan_is_what_a_run_with_weights_does(family, quantize):
    layers = {"num_hidden_layers": 1} if family.startswith("qwen") else {}
    plan = fw.explain_model(tiny_config(family, **layers), H100 | {"providers": "reference"}, quantize)
    real = real_report(tiny_model(family, **layers), {"providers": "reference"}, quantize)
    assert outline(plan) == outline(real)
    assert {site.check for site in plan.sites} == {"unchecked"}
    assert {site.check for site in real.sites if site.status == "fused"} == {"passed"}
    assert plan.notes == []
    assert all(site.source.startswith("modeling_") for site in plan.sites if site.graph != "prepare")


def test_a_rotation_has_the_model_s_line_and_not_that_of_the_kernels_package():
    model = tiny_model("llama", num_hidden_layers=1)
    fw.prepare(model, {"providers": "reference"})
    (site,) = sites_with(fw.explain(model, tokens(), use_cache=False, config=H100), "rope")
    assert site.source.startswith("modeling_llama.py:")


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", [None, "fp8"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_the_plan_made_on_a_cpu_is_the_real_run_on_this_gpu(family, quantize, tmp_path, monkeypatch):
    gpu = detect_target(DEVICE).name
    if gpu not in ("h100", "h200"):
        pytest.skip("needs an H100 or H200")
    tiny_config(family, num_hidden_layers=4).save_pretrained(tmp_path)
    real = real_report(tiny_model(family, num_hidden_layers=4), None, quantize)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    plan = explained_by_command(tmp_path, "--target", gpu, *(["--quantize", quantize] if quantize else []))
    assert outline(plan) == outline(real)


@pytest.mark.usefixtures("without_cpp")
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["fine-grained", "dynamic", "static"])
def test_an_fp8_checkpoint_is_planned_as_it_is_stored(kind, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
    write_fp8(tiny_model("llama", **sizes).cpu(), kind, tmp_path)
    plan = fw.explain_model(tmp_path / "config.json", H100 | {"providers": "reference"})
    assert len(sites_with(plan, "fp8")) == 7
    assumed = [note.message for note in plan.notes if note.code == "assumed"]
    assert any("equal static input scales" in message for message in assumed) == (kind == "static")
    assert outline(plan) == outline(
        real_report(load_model(str(tmp_path), DEVICE), {"providers": "reference"})
    )


@pytest.mark.parametrize(
    ("kinds", "traced"),
    [
        ("aaaaaa", [0, 5]),
        ("aaabbbbb", [0, 1, 3, 7]),
        ("abababab", [0, 1, 2, 7]),
        ("aaabaaab", [0, 1, 3, 4, 7]),
        ("abc", [0, 1, 2]),
    ],
)
def test_each_pair_of_neighbours_is_traced(kinds, traced):
    assert _covering(kinds) == traced


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_repeated_layers_get_the_sites_that_tracing_them_gives(family):
    kinds = {"layer_types": FAMILIES[family]["layer_types"] * 3} if "layer_types" in FAMILIES[family] else {}
    config = tiny_config(family, num_hidden_layers=6 if kinds or family == "llama4_text" else 4, **kinds)
    few, every = (fw.explain_model(config, H100, all_layers=flag) for flag in (False, True))
    assert outline(few) == outline(every)
    assert {s.id: (s.saved, s.region) for s in few.sites} == {s.id: (s.saved, s.region) for s in every.sites}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ("deepseek-r1", ["--tp", "8", "--target", "mi355x", "--quantize", "fp8"]),
        ("gpt-oss-120b", ["--target", "h200"]),
        ("qwen3-14b", ["--target", "h100"]),
    ],
)
def test_a_full_size_model_is_explained_in_little_memory(shape, options, capfd):
    report = explained_by_command(path := SHAPES / f"{shape}.json", *options)
    assert int(re.search(r"VmHWM:\s+(\d+) kB", capfd.readouterr().err)[1]) < 4 * 2**20
    layers = range(json.loads(path.read_text())["num_hidden_layers"])
    norms = {f"model.layers.{i}.{name}_layernorm" for i in layers for name in ("input", "post_attention")}
    plan = load_config(str(path)).base_model_tp_plan or {}
    part = "all_reduce" if "--tp" in options and "layers.*.self_attn.o_proj" in plan else "rms_norm"
    for graph in ("prefill", "decode"):
        assert norms <= {site.module for site in sites_with(report, part, graph) if site.status == "fused"}


def test_heads_that_the_ranks_cannot_share():
    with pytest.raises(ModelError, match="3 ranks cannot share"):
        fw.explain_model(tiny_config(), H100, tp=3)
    assert not torch.distributed.is_initialized()


class WatchedInOneLayer(LlamaMLP):
    def forward(self, x):
        out = super().forward(x)
        return out + x.sum() if self.index == 4 else out


@pytest.mark.slow
def test_a_layer_that_differs_only_in_its_code_is_traced():
    model = skeleton(num_hidden_layers=12)
    for index, layer in enumerate(model.model.layers):
        layer.mlp.__class__, layer.mlp.index = WatchedInOneLayer, index
    report = fw.explain_model(model, H100 | {"fuse_attention": False})
    norms = {
        s.module: s.parts for s in sites_with(report, "rms_norm", "decode") if "post_attention" in s.module
    }
    assert norms == {
        f"model.layers.{index}.post_attention_layernorm": ("add", "rms_norm", *["linear"] * (index != 4))
        for index in range(12)
    }
    assert ["[0, 1, 4, 11]" in note.message for note in report.notes] == [True]


def test_sites_are_repeated_for_the_layers_that_run_the_same_ops():
    model, mode = skeleton(num_hidden_layers=12), Weightless()
    for index, layer in enumerate(model.model.layers):
        layer.mlp.__class__, layer.mlp.index = WatchedInOneLayer, index
    mode.fill(model)
    repeats = skip_repeats(model, mode, lambda: model(tokens().cpu()))
    assert list(repeats.stand_ins.values()) == [0, 1, 1, 1, 4, 11, 1, 1, 1, 1, 1, 11]
    assert list(repeats.closers.values()) == [0, 0, 0, 1, 4, 0, 0, 0, 0, 0, 0, 11]
    paths = ["model.layers.11.self_attn", "model.layers.11.mlp", "model.norm"]
    sites = [Site(id=f"decode/{path}/0", module=path, status="fused", parts=("pad",)) for path in paths]
    assert [(site.id, site.module) for site in repeats.spread(sites)] == [
        (f"decode/{path}/0", path) for path in ("model.layers.5.self_attn", *paths)
    ]


class ReadsAValue(torch.nn.Linear):
    def forward(self, x):
        if x.isnan().any():
            raise ValueError
        return super().forward(x)


class PicksRows(LlamaMLP):
    def forward(self, x):
        return super().forward(x) + x.nonzero().sum()


def test_a_value_read_from_a_fake_tensor_is_zero_and_is_noted():
    layer, mode = ReadsAValue(4, 4, device="meta"), Weightless()
    mode.fill(layer)
    layer(layer.weight)
    assert list(mode.guessed) == [line_of(ReadsAValue, "isnan")]


@pytest.mark.slow
def test_a_graph_break_is_listed_with_its_line():
    model = skeleton(num_hidden_layers=1)
    model.lm_head.__class__ = ReadsAValue
    report, line = fw.explain_model(model, H100), line_of(ReadsAValue, "isnan")
    assert {note.code for note in report.notes if line in note.message} == {"graph_break", "assumed"}
    assert "remedy: remove the break" in str(report)
    assert len(sites_with(report, "merge")) == 5


def test_a_size_that_depends_on_the_weights_gets_a_message():
    model = skeleton(num_hidden_layers=3)
    model.model.layers[0].mlp.__class__ = PicksRows
    with pytest.raises(ModelError, match=f"at {line_of(PicksRows, 'nonzero')} needs real values"):
        fw.explain_model(model, H100)


def test_savings_count_the_ops_and_what_passes_between_them():
    x, weight = torch.ones(8, 64, dtype=torch.bfloat16), torch.ones(64, dtype=torch.bfloat16)
    (site,) = fw.explain(llama_norm, x, weight, config=H100).sites
    wide, narrow, column = 8 * 64 * 4, 8 * 64 * 2, 8 * 4
    # cast (read twice), pow, mean, add, rsqrt, mul, cast; each is written once and read once. Then mul.
    assert site.saved == Saving(7, 3 * wide + 2 * (wide + 3 * column + wide + narrow))
    assert "aten.rsqrt" in site.listing.before and "rsqrt" not in site.listing.after


def test_a_package_installed_beside_ours_counts_as_the_user_s_code():
    node = torch.fx.Graph().placeholder("x")
    beside = Path(fw.__file__).parents[1] / "transformers" / "modeling_llama.py"
    node.meta["stack_trace"] = f'File "{beside}", line 7, in forward'
    assert calling_frame(node) == ("modeling_llama.py:7", "forward")
