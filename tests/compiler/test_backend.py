"""The backend as users meet it: through Inductor, and through its cache."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch._inductor import config as inductor_config
from torch._inductor.utils import run_and_get_code
from transformers import StaticCache

import fusewright as fw
from fusewright.compat.transformers import CACHE_ARGUMENT
from fusewright.compiler import fingerprint
from fusewright.target import named_target
from tests.support.environment import DEVICE
from tests.support.graphs import FP8, TRITON, assert_matches_eager, llama_norm, outcomes, per_token
from tests.support.models import tiny_model, tokens
from tests.support.numerics import randn, relative_error
from tests.support.providers import Custom


def block(x, residual, weight):
    total = x + residual
    return per_token(llama_norm(total, weight)), total


def operands():
    return randn(3, 64), randn(3, 64), randn(64)


def test_two_configurations_do_not_affect_each_other():
    backends = (
        fw.Backend(TRITON),
        fw.Backend(fw.Config(providers=("reference",), fuse_quant=False, fuse_norm_quant=False)),
    )
    before, inputs = inductor_config.get_config_copy(), operands()
    for backend in (*backends, *backends):
        assert_matches_eager(torch.compile(block, backend=backend, mode="default")(*inputs), block(*inputs))
    first, second = ([(site.provider, "+".join(site.parts)) for site in b.report.sites] for b in backends)
    assert (first, second) == ([("triton", "add+rms_norm+quant")], [("reference", "add+rms_norm")])
    assert inductor_config.get_config_copy() == before


def test_a_decode_step_is_our_ops_alone_and_updates_its_cache_in_place():
    models = tiny_model(num_hidden_layers=1), fw.optimize(tiny_model(num_hidden_layers=1), TRITON)
    plain, ours = ({CACHE_ARGUMENT: StaticCache(model.config, 20)} for model in models)
    for model, cache in zip(models, (plain, ours), strict=True):
        type(model).forward(model, tokens(), **cache)
    output, (code,) = run_and_get_code(models[1], tokens(1, 1), **ours)
    assert relative_error(output.logits, models[0](tokens(1, 1), **plain).logits) < 0.03
    assert relative_error(*(cache[CACHE_ARGUMENT].layers[0].keys for cache in (ours, plain))) < 0.01
    steps = code[code.index("def call") : code.index("def benchmark") if "def benchmark" in code else None]
    assert steps.count("= torch.ops.fusewright.") == 6
    assert "extern_kernels.mm" not in steps
    assert not [line for line in steps.splitlines() if "= empty_strided" in line and ", 20, 16)" in line]


def test_inductor_never_prints_the_chain_of_ops_behind_a_new_one(monkeypatch):
    """That takes exponential time in a deep model."""

    def fn(x, weight):
        return llama_norm(x, weight)

    printed, provider = [], Custom("never seen before")
    monkeypatch.setattr("torch._inductor.exc.OperatorIssue.operator_str", lambda *args: printed.append(args))
    torch.compile(fn, backend=fw.Backend(fw.Config(providers=(provider,))))(randn(3, 64), randn(64))
    assert provider.calls > 1
    assert printed == []


def test_a_host_may_own_the_configuration():
    fusion_pass, inputs = fw.FusionPass(TRITON), operands()
    compiled = torch.compile(block, options={"post_grad_custom_pre_pass": fusion_pass})
    assert_matches_eager(compiled(*inputs), block(*inputs))
    assert outcomes(fusion_pass.report.sites) == [("fused", "add+rms_norm+quant")]


def test_a_pass_that_the_user_installed_still_runs():
    seen, backend = [], fw.Backend(TRITON)
    torch.compile(
        block, backend=backend, options={"post_grad_custom_pre_pass": lambda graph: seen.append(1)}
    )(*operands())
    assert (seen, len(backend.report.sites)) == ([1], 1)


def test_a_cpu_delegates_and_a_named_target_is_planned_unchecked():
    if DEVICE.type == "cpu":
        (site,) = fw.explain(block, *operands()).sites
        assert (site.status, site.reason.code) == ("delegated", "no_provider")
    (site,) = fw.explain(block, *operands(), config={"target": "mi355x"}).sites
    assert (site.status, site.provider, site.check) == ("fused", "triton", "unchecked")
    if torch.float8_e4m3fn == FP8:
        (site,) = fw.explain(block, *operands(), config={"target": "a100"}).sites
        assert "a100 has no FP8" in site.dropped_parts[0].reason.message


def broken(x, residual, weight):
    y = llama_norm(x, weight)
    torch._dynamo.graph_break()
    return per_token(y + residual)


@pytest.mark.usefixtures("without_cpp")
@pytest.mark.parametrize(
    ("fn", "settings", "message"),
    [
        (block, {"require": "quant", "fuse_norm_quant": False}, "fuse_norm_quant is off"),
        (block, {"require": "all_reduce", "fuse_allreduce_rms": True}, "none was found"),
        (broken, {"require": "pad"}, "none was found"),
        (broken, {"require": "rms_norm,quant"}, None),
    ],
)
def test_require_holds_over_a_whole_call(fn, settings, message):
    config = fw.Config(providers=("triton",), **settings)
    for run in (
        torch.compile(fn, backend=fw.Backend(config)),
        lambda *args: fw.explain(fn, *args, config=config),
    ):
        if message is None:
            run(*operands())
        else:
            with pytest.raises(fw.FusionError, match=message):
                run(*operands())


def test_a_switch_that_matches_nothing_and_a_graph_break_are_noted():
    report = fw.explain(broken, *operands(), config={"fuse_allreduce_rms": True})
    assert [note.code for note in report.notes] == ["graph_break", "no_match"]
    assert "test_backend.py" in report.notes[0].message
    assert len(report.graphs) == 2


def test_the_key_follows_the_gpu_the_providers_and_the_settings(monkeypatch):
    configs = [
        fw.Config(),
        fw.Config(1),
        fw.Config(fuse_rope=False),
        TRITON,
        fw.Config(target="mi300x"),
        fw.Config(require="add"),
    ]
    keys = [fw.FusionPass(config).uuid() for config in configs]
    assert keys[0] == fw.FusionPass().uuid()
    monkeypatch.setattr(fingerprint, "targets_in_use", lambda: [named_target("b200")])
    assert len({*keys, fw.FusionPass().uuid()}) == len(configs) + 1


SCRIPT = """
import json, sys, torch

def block(x, residual, weight):
    return torch.nn.functional.rms_norm(x + residual, (64,), weight)

inputs = torch.ones(3, 64), torch.ones(3, 64), torch.ones(64)
if sys.argv[1] == "name":
    assert torch.allclose(torch.compile(block, backend="fusewright")(*inputs), inputs[0])
import fusewright as fw

results = []
for settings in json.loads(sys.argv[2]):
    backend, error = fw.Backend(fw.Config(providers=("reference",), **settings)), None
    try:
        assert torch.allclose(torch.compile(block, backend=backend)(*inputs), inputs[0])
    except fw.FusionError as caught:
        error = str(caught)
    results.append([backend.report.to_dict(), error])
print(json.dumps(results))
"""


def test_the_report_and_require_survive_a_cache_hit_in_a_new_process(tmp_path):
    source = shutil.copytree(Path(fw.__file__).parent, tmp_path / "fusewright")
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}

    def run(*configs, first="object"):
        command = [sys.executable, script, first, json.dumps(configs)]
        return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)

    def was_cached(result):
        return result[0]["graphs"][0]["cached"]

    configs = {"require": "add"}, {"require": "quant"}
    cold, warm = run(*configs, first="name"), run(*configs, {"require": "add", "fuse_quant": False})
    assert [list(map(was_cached, results)) for results in (cold, warm)] == [
        [False, False],
        [True, True, False],
    ]
    assert warm[0][0]["sites"] == cold[0][0]["sites"]
    assert [site["check"] for site in warm[0][0]["sites"]] == ["passed"]
    assert (warm[0][1], warm[1][1]) == (None, cold[1][1])
    assert "'quant' is required" in warm[1][1]
    with (source / "ops" / "row" / "kernel.py").open("a") as kernel:
        kernel.write("# edited\n")
    assert not was_cached(run(configs[0])[0])
