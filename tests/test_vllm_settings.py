"""The vLLM plug-in's switch, which is read before vLLM is touched. The rest is in vllm_plugin/."""

from pathlib import Path

import pytest

from fusewright.errors import ConfigError
from fusewright.integrations.vllm.settings import SWITCH, Settings


def read(monkeypatch, text):
    monkeypatch.setenv(SWITCH, text)
    return Settings.from_environment()


@pytest.mark.parametrize(
    ("text", "on"), [("", False), ("0", False), ("False", False), ("1", True), (" on ", True)]
)
def test_on_and_off(text, on, monkeypatch):
    assert read(monkeypatch, text) == (Settings({}) if on else None)


def test_settings_are_a_configuration_with_two_more_keys(monkeypatch):
    settings = read(monkeypatch, '{"kernels": "moe, norm", "report": "r.json", "fuse-norm-quant": true}')
    assert (settings.kernels, settings.report) == (("norm", "moe"), Path.cwd() / "r.json")
    config = settings.config(level=1, fuse_norm_quant=False, fuse_act_quant=False)
    assert (config.level, config.fuse_norm_quant, config.fuse_act_quant) == (1, True, False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("yes", "not JSON, key=value or a readable file"),
        ("kernel=moe", "did you mean 'kernels'"),
        ("kernels=norms", "did you mean 'norm'"),
        ("kernels=3", "a name or a list"),
        ("report=.", "a file's path"),
        ("report=true", "a file's path"),
        ("level=7", "level must be"),
    ],
)
def test_bad_settings_name_the_switch(text, message, monkeypatch):
    with pytest.raises(ConfigError, match=f"{SWITCH}: .*{message}"):
        read(monkeypatch, text)
