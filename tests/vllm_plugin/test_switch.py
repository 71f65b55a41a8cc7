"""How the plug-in is turned on, and what it takes from vLLM's configuration."""

import logging
import os
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest

from fusewright.errors import ConfigError
from fusewright.integrations.vllm import register
from tests.vllm_plugin.support.engine import Witness, configure, model_config

# isort: split
import vllm
from vllm.config import replace

from fusewright.integrations.vllm import engine, hooks
from fusewright.integrations.vllm.engine import HOOK, pass_of
from fusewright.integrations.vllm.worker import engine_report

FLAGS = ("fuse_norm_quant", "fuse_act_quant", "fuse_act_padding", "fuse_allreduce_rms", "eliminate_noops")


def enabled(switch="1", **settings):
    config = pass_of(configure(switch, **settings)).config
    return {flag for flag in FLAGS if config.enabled(flag)}


def test_without_the_switch_vllm_loads_the_entry_point_and_nothing_else():
    script = """
import sys
from vllm.plugins import load_general_plugins
load_general_plugins()
print(*sorted(name for name in sys.modules if name.startswith("fusewright.integrations.vllm")))
print("fusewright.compiler" in sys.modules)
"""
    environment = {name: text for name, text in os.environ.items() if name != "FUSEWRIGHT_VLLM"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, timeout=300)
    loaded, compiler = done.stdout.decode().splitlines()[-2:]
    assert (loaded, compiler) == (
        "fusewright.integrations.vllm fusewright.integrations.vllm.settings",
        "False",
    )


def test_an_engine_made_without_the_switch_has_no_pass_beside_one_that_has():
    assert pass_of(configure("1")) is not None
    assert HOOK not in configure("0").compilation_config.inductor_compile_config


def test_without_a_hook_that_it_needs_it_says_so_and_stays_off(monkeypatch, caplog):
    monkeypatch.setenv("FUSEWRIGHT_VLLM", "1")
    monkeypatch.setattr(vllm, "__version__", "0.99.0")
    monkeypatch.delattr(hooks.WorkerWrapperBase, "init_device")
    monkeypatch.setattr(hooks, "_wrap_once", hooks._wrap_once.__wrapped__)
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    before = hooks.VllmConfig.__post_init__
    register()
    assert "stays off: vLLM 0.99.0 lacks a hook" in caplog.text and "init_device" in caplog.text
    assert hooks.VllmConfig.__post_init__ is before


def test_a_kernel_whose_hook_has_moved_is_off_alone(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "fusewright.integrations.vllm.linear", None)
    monkeypatch.setattr(hooks, "_offer", hooks._offer.__wrapped__)
    monkeypatch.setattr(logging.getLogger("vllm"), "propagate", True)
    assert pass_of(configure("kernels=fp8_linear")) is not None
    assert "kernel 'fp8_linear' is off for linear layers" in caplog.text


@pytest.mark.parametrize(
    ("switch", "disabled", "fused_by_vllm", "why"),
    [
        ("1", False, False, None),
        ("1", True, False, "disable_custom_all_reduce is set"),
        ("1", False, True, "its own fusion is on"),
        ("fuse_allreduce_rms=true", True, True, None),
    ],
)
def test_who_has_the_all_reduce(switch, disabled, fused_by_vllm, why, monkeypatch):
    config = configure(switch)
    config.parallel_config.tensor_parallel_size = 2
    config.parallel_config.disable_custom_all_reduce = disabled
    config.compilation_config.pass_config.fuse_allreduce_rms = fused_by_vllm
    monkeypatch.setattr(engine, "current_platform", SimpleNamespace(is_cuda=lambda: True))
    hooks._settle(config)
    assert pass_of(config).config.enabled("fuse_allreduce_rms") == (why is None)
    notes = [note.message for note in engine_report(config).notes if note.code == "own_all_reduce"]
    assert [why in note for note in notes] == ([True] if why else [])


@pytest.mark.parametrize(("variable", "providers"), [(None, None), ("1", None), ("0", ("triton",))])
def test_aiter_is_left_out_where_vllm_is_told_to(variable, providers, monkeypatch):
    monkeypatch.setattr(hooks, "current_platform", SimpleNamespace(is_rocm=lambda: True))
    if variable:
        monkeypatch.setenv("VLLM_ROCM_USE_AITER", variable)
    assert pass_of(configure("1")).config.providers == providers


def test_vllm_s_levels():
    assert enabled(level=0) == set()
    assert enabled(level=1) == set(FLAGS) - {"fuse_allreduce_rms"}
    assert enabled(level=2) == enabled(level=3) == set(FLAGS)


@pytest.mark.parametrize("flag", FLAGS)
def test_a_flag_wins_over_the_level_and_the_switch_over_the_flag(flag):
    assert enabled(pass_config={flag: False}) == set(FLAGS) - {flag}
    assert enabled({flag: True}, pass_config={flag: False}) == set(FLAGS)
    if flag != "eliminate_noops":  # which is true in vLLM unless it is set
        assert enabled(level=0, pass_config={flag: True}) == {flag, "eliminate_noops"}


def test_batch_invariance_keeps_out_what_depends_on_the_token_count(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    config = pass_of(configure("1")).config
    assert (config.fuse_allreduce_rms, config.fuse_linear, config.fuse_moe) == (False, False, False)


def test_a_copy_of_the_configuration_keeps_the_settings(monkeypatch):
    """By then vLLM has filled in its defaults, which must not be taken for the user's."""
    original = configure("1", options={"model_config": model_config()})
    monkeypatch.setenv("FUSEWRIGHT_VLLM", "1")
    for copy in (replace(original), pickle.loads(pickle.dumps(original))):
        assert pass_of(copy).config == pass_of(original).config
        assert pass_of(copy).config.enabled("fuse_norm_quant")


def cache_key(switch):
    config = configure(switch)
    return config.compute_hash() if hasattr(config, "compute_hash") else vllm.config.utils.hash_config(config)


def test_vllm_s_cache_key_covers_the_settings_and_the_source(monkeypatch, tmp_path):
    switches = [
        "0",
        "1",
        "providers=reference",
        "fuse_add_norm=false",
        "kernels=moe",
        "allreduce_max_bytes=8",
    ]
    keys = [cache_key(switch) for switch in switches]
    assert len(set(keys)) == len(switches)
    assert cache_key({"report": str(tmp_path / "report.json")}) == keys[1]
    monkeypatch.setattr("fusewright.compiler.fingerprint._source_digest", lambda: "edited")
    assert cache_key("1") not in keys


def test_another_pass_in_its_place_is_an_error():
    with pytest.raises(ValueError, match="move your pass"):
        configure("1", inductor_compile_config={HOOK: Witness()})


def test_a_bad_setting_stops_vllm_as_it_loads_its_plug_ins():
    with pytest.raises(ConfigError, match=r"FUSEWRIGHT_VLLM: unknown provider 'tritn'"):
        configure("providers=tritn")
