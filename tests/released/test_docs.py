"""The code blocks of 0.1.0's docs still run. A tiny model lies in a folder of each name that they use."""

import json
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
import typer

import fusewright as fw
from benchmarks import headline
from fusewright.cli.main import app, main
from fusewright.integrations.vllm.settings import Settings
from tests.support.environment import DEVICE
from tests.support.marks import slow
from tests.support.models import tiny_model, tokens
from tests.support.numerics import relative_error
from tests.support.ranks import on_ranks
from tests.support.words import word_tokenizer

BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", Path(__file__).with_name("blocks.md").read_text(), re.S | re.M)
PYTHON = list(dict.fromkeys(text for kind, text in BLOCKS if kind == "python"))
LINES = [
    line.removeprefix("$ ")
    for kind, text in BLOCKS
    if kind in ("sh", "console")
    for line in text.splitlines()
]
COMMANDS = [part for line in LINES for part in line.split(" && ") if part.startswith("fusewright ")]
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def block(word):
    (found,) = (text for text in PYTHON if word in text)
    return found


def arguments(command):
    return shlex.split(command, comments=True)[1:]


@pytest.fixture
def models(tmp_path, monkeypatch, without_cpp):
    for name in (SMOLLM, "Qwen/Qwen3-14B", "model", "MODEL"):
        tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path / name)
        word_tokenizer().save_pretrained(tmp_path / name)
    shutil.copytree(Path(headline.__file__).with_name("shapes"), tmp_path / "benchmarks/shapes")
    (tmp_path / "prompts.jsonl").write_text(json.dumps({"text": word_tokenizer().decode(tokens(1, 200)[0])}))
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("word", ["Config.parse", "fw.ops.moe", "fw.ops.Quant"])
def test_a_block_that_asserts_its_own_result(word):
    assert "assert " in block(word)
    exec(block(word), {})


@pytest.mark.parametrize("word", ['or quantize="fp8"', slow("# in place")])
def test_a_block_that_generates(word, models, capsys):
    exec(block(word), {})
    assert "add + rms_norm" in capsys.readouterr().out


@pytest.mark.slow
def test_the_block_that_guards_fusions(models):
    names = {"fw": fw}
    exec(block("assert_fusions"), names)
    with pytest.raises(ValueError, match=r"fusions\.json"):
        names["test_no_fusion_is_lost"]()
    fw.assert_fusions("./model", "fusions.json", update=True, target="h100")
    names["test_no_fusion_is_lost"]()


@pytest.fixture
def saved(tmp_path):
    tiny_model("llama", torch.float32, num_hidden_layers=1).save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.mark.slow
@on_ranks(2)
def test_the_blocks_on_two_ranks_instead_of_eight(saved):
    x, weight, residual = (torch.ones(4, 64, device=DEVICE), *torch.ones(2, 4, 64, device=DEVICE))
    names = {"fw": fw, "name": saved, "group": dist.group.WORLD, "config": None, "x": x, "residual": residual}
    names |= {"weight": weight[0], "AutoModelForCausalLM": transformers.AutoModelForCausalLM}
    names["DistributedConfig"] = transformers.distributed.DistributedConfig
    exec(block("tp_size=8").replace("tp_size=8", "tp_size=2") + block("fw.ops.connect"), names)
    assert relative_error(names["out"], x) < 1e-5
    expected = tiny_model("llama", torch.float32, num_hidden_layers=1)(tokens()).logits
    assert relative_error(names["model"](tokens()).logits, expected) < 1e-4


def test_the_stored_report():
    (text,) = (text for kind, text in BLOCKS if kind == "json")
    assert fw.Report.from_dict(json.loads(text)).to_dict() == json.loads(text)


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_takes_its_arguments(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "prompts.jsonl").touch()
    name, *rest = arguments(command.partition(" > ")[0])
    assert typer.main.get_command(app).commands[name].make_context(name, rest).params


@pytest.mark.slow
def test_the_commands_run(models, monkeypatch):
    """`tests/integrations/test_serve.py` runs the server with the documented client."""
    for command in (command for command in COMMANDS if not re.search(" serve |--tp", command)):
        monkeypatch.setattr(sys, "argv", ["fusewright", *arguments(command.partition(" > ")[0])])
        with pytest.raises(SystemExit) as stop:
            main()
        assert stop.value.code == 0, command


def test_the_benchmarks_parts_and_the_plug_in_s_settings(monkeypatch):
    parts = {
        word for line in LINES if "benchmarks.headline" in line for word in line.split(" --")[0].split()[3:]
    }
    assert parts == {"layers", "ops"} <= set(headline.PARTS)
    switches = [shlex.split(line)[0].partition("=") for line in LINES if line.startswith("FUSEWRIGHT_VLLM")]
    kernels = []
    for name, _, value in switches:
        monkeypatch.setenv(name, value)
        kernels.append(Settings.from_environment().offered)
    assert kernels == [(), ("norm", "fp8_linear", "moe")]
