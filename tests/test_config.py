import json
import subprocess
import sys

import pytest

import fusewright as fw
from fusewright.config import SWITCHES
from fusewright.errors import ConfigError
from fusewright.target import describe_gpu, named_target


def on(config):
    return {name for name in SWITCHES if config.enabled(name)}


def test_levels():
    assert on(fw.Config(0)) == {"compile_prefill"}
    assert on(fw.Config(1)) == set(SWITCHES) - {"fuse_allreduce_rms"}
    assert on(fw.Config()) == on(fw.Config(3)) == set(SWITCHES)


def test_an_explicit_switch_wins_over_the_level():
    assert not fw.Config(3, fuse_norm_quant=False).enabled("fuse_norm_quant")
    assert fw.Config(1, fuse_allreduce_rms=True).enabled("fuse_allreduce_rms")


@pytest.mark.parametrize(
    "text",
    [
        '{"fuse_allreduce_rms": false}',
        '{"pass_config": {"fuse_allreduce_rms": false}}',
        '{"pass-config": {"fuse-allreduce-rms": false}}',
        '{"pass_config": {"enable_fi_allreduce_fusion": false}}',
        '{"pass_config": {"enable-fi-allreduce-fusion": true, "fuse_allreduce_rms": false}}',
        "pass_config.fuse_allreduce_rms=false",
        "fuse-allreduce-rms=False",
    ],
)
def test_spellings_from_a_string_and_a_file(text, tmp_path):
    expected = fw.Config(fuse_allreduce_rms=False)
    assert fw.Config.parse(text) == expected
    if text.startswith("{"):
        (tmp_path / "a=b.json").write_text(text, encoding="utf-8-sig")
        assert (
            fw.Config.parse(str(tmp_path / "a=b.json")) == fw.Config.parse(tmp_path / "a=b.json") == expected
        )


def test_an_older_name_may_stand_for_two():
    config = fw.Config.parse('{"pass_config": {"enable_fusion": false, "enable_noop": true}}')
    assert config == fw.Config(fuse_norm_quant=False, fuse_act_quant=False, eliminate_noops=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"custom_ops": ["+rms_norm"]},
        {"cudagraph_capture_sizes": [1]},
        {"pass_config": {"enable-attn-fusion": True}},
    ],
)
def test_vllm_keys_with_no_meaning_here_warn(settings):
    with pytest.warns(fw.FusionWarning, match="no effect"):
        assert fw.Config.parse(json.dumps(settings)) == fw.Config()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"fuse_norm_qaunt": true}', "did you mean 'fuse_norm_quant'"),
        ('{"pass_confg": {}}', "did you mean 'pass_config'"),
        ('{"level": 4}', "0, 1, 2 or 3"),
        ('{"level": true}', "0, 1, 2 or 3"),
        ('{"level": NaN}', "0, 1, 2 or 3, not nan"),
        ('{"fuse_norm": "no"}', "true, false or null"),
        ('{"fuse_norm": true, "fuse-norm": false}', "set twice"),
        ('{"require": ["qunat"]}', "did you mean 'quant'"),
        ('{"providers": ["tritn"]}', "did you mean 'triton'"),
        ('{"target": "h1000"}', "did you mean 'h100'"),
        ('{"level": 1', "not valid JSON"),
        ("[1]", "JSON object"),
        ("no-such-file.json", "readable file"),
    ],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(ConfigError, match=message):
        fw.Config.parse(text)


def test_later_sources_win_and_the_stored_form_reads_back():
    config = fw.Config.parse('{"level": 1, "require": "quant,pad"}', "level=3", {"target": "gfx942"})
    assert config == fw.Config(3, require=("quant", "pad"), target="mi300x")
    assert fw.Config.parse(json.dumps(config.to_dict())) == config


@pytest.mark.parametrize(
    ("name", "gpu", "limit"),
    [
        ("mi300x", "AMD Instinct MI300X", 240),
        ("mi355x", "AMD Instinct MI355X", 448),
        ("a100", "NVIDIA A100-SXM4-80GB", None),
        ("h100", "NVIDIA H100 80GB HBM3", 448),
        ("h200", "NVIDIA H200", 448),
        ("b200", "NVIDIA B200", 448),
    ],
)
def test_a_detected_gpu_equals_its_named_target(name, gpu, limit):
    target = named_target(name)
    assert describe_gpu(gpu, target.arch, target.wave_size, target.shared_memory, target.cores) == target
    assert target.fp8_limit == limit


def test_importing_is_light_and_changes_no_torch_setting():
    script = """
import sys, fusewright as fw, fusewright.cli.main
fw.Config(), fw.Report
assert "torch" not in sys.modules
import torch, torch._inductor.config, transformers.modeling_utils
configs = torch._inductor.config, torch._dynamo.config
settings = lambda: [torch.is_grad_enabled(), *(config.get_config_copy() for config in configs)]
before = settings()
[getattr(fw, name) for name in fw.__all__]
assert settings() == before
"""
    subprocess.run([sys.executable, "-c", script], check=True)
