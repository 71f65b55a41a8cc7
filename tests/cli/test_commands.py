import json
from unittest import mock

import pytest
import torch

import fusewright as fw
from fusewright.ops.experts import tuner as moe_tuner
from tests.support.environment import DEVICE
from tests.support.graphs import TRITON
from tests.support.models import tiny_config, tiny_model
from tests.support.words import word_tokenizer

pytestmark = pytest.mark.usefixtures("without_cpp")


def one_layer():
    return tiny_model("llama", torch.float32, num_hidden_layers=1)


@pytest.fixture
def folder(tmp_path):
    one_layer().save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    return tmp_path


def test_run_streams_the_unmodified_model_s_answer(fusewright, folder):
    expected = one_layer().generate(torch.tensor([[5, 6]], device=DEVICE), max_new_tokens=7)[0, 2:]
    stored = folder / "report.json"
    code, out, err = fusewright("run", folder, "--prompt", "w5 w6", "--max-new-tokens", 7, "--report", stored)
    assert code == 0
    assert out.splitlines()[0] == word_tokenizer().decode(expected)
    assert "7 tokens in" in out and "tokens per second" in out and "add + rms_norm" in out
    assert "Loading" in err and "Compiling" in err
    assert [graph.name for graph in fw.Report.from_dict(json.loads(stored.read_text())).graphs] == [
        "prefill",
        "decode",
    ]


def test_explain_from_a_configuration_alone(fusewright, tmp_path):
    tiny_config(num_hidden_layers=1).save_pretrained(tmp_path)
    settings = [
        "-O1",
        "--config",
        '{"custom_ops": []}',
        "--pass_config.fuse_act_quant=false",
        "-cc.pass-config.fuse-rope",
        "false",
    ]
    files = ["--html", tmp_path / "report.html", "--dump", tmp_path / "graphs"]
    code, out, err = fusewright(
        "explain",
        tmp_path / "config.json",
        "--target",
        "mi355x",
        "--quantize",
        "fp8",
        "--json",
        *settings,
        *files,
    )
    report = fw.Report.from_dict(json.loads(out))
    assert (code, report.target) == (0, "mi355x")
    assert report.config == {"level": 1, "target": "mi355x", "fuse_act_quant": False, "fuse_rope": False}
    assert {site.graph for site in report.sites if site.parts == ("add", "rms_norm", "quant")} == {
        "prefill",
        "decode",
    }
    assert "warning: custom_ops" in err
    assert "fusewright.row_triton" in (tmp_path / "report.html").read_text()
    dumped = {path.name: path.read_text() for path in (tmp_path / "graphs").iterdir()}
    assert {
        name: ("row_triton" in text, "# modeling_qwen3.py:" in text) for name, text in dumped.items()
    } == {
        f"{graph}_1.{when}.txt": (when == "after", True)
        for graph in ("prefill", "decode")
        for when in ("before", "after")
    }


def cut_off(folder):
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])


def with_config(**changes):
    def change(folder):
        (folder / "config.json").write_text(
            json.dumps(json.loads((folder / "config.json").read_text()) | changes)
        )

    return change


@pytest.mark.parametrize(
    ("damage", "arguments", "message"),
    [
        (cut_off, [], "damaged or cut off"),
        (lambda folder: (folder / "model.safetensors").unlink(), [], "holds no weights"),
        (lambda folder: (folder / "config.json").write_text("{"), [], "cannot load the configuration"),
        (with_config(num_hidden_layers=2), [], "lacks 9 weights"),
        (with_config(intermediate_size=128), [], "has shape [64, 96]"),
        (None, ["--config", '{"fuse_norm_qaunt": 1}'], "did you mean 'fuse_norm_quant'"),
        (None, ["--config", "require=pad"], "'pad' is required"),
        (None, ["--prompt", ""], "no tokens"),
    ],
)
def test_bad_input_gets_one_message(fusewright, folder, damage, arguments, message):
    if damage:
        damage(folder)
    code, out, err = fusewright("run", folder, "--prompt", "w5 w6", *arguments)
    (line,) = [line for line in err.splitlines() if line.startswith("error: ")]
    assert message in line
    assert code != 0 and out == "" and "Traceback" not in err


@pytest.mark.parametrize(
    ("name", "message"), [("./nowhere", "no model at"), ("nobody/nothing", "neither a folder nor")]
)
def test_no_such_model(fusewright, name, message, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    code, _, err = fusewright("explain", name)
    assert code == 1
    assert message in err


def test_a_model_that_the_ranks_cannot_share_is_refused_before_they_start(fusewright, folder, monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    monkeypatch.setattr("os.execv", lambda *_: pytest.fail("torchrun was started"))
    code, _, err = fusewright("run", folder, "--prompt", "w5 w6", "--tp", 3)
    assert code == 1 and err.endswith("error: num_attention_heads is 4, which 3 ranks cannot share equally\n")


def out_of_memory(*args, **kwargs):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


@pytest.mark.parametrize(
    ("where", "message"),
    [
        ("transformers.AutoModelForCausalLM.from_pretrained", "does not fit in memory"),
        ("fusewright.hf.generate.ModelRunner", "out of memory"),
    ],
)
def test_too_little_memory(fusewright, folder, monkeypatch, where, message):
    monkeypatch.setattr(where, out_of_memory)
    code, _, err = fusewright("run", folder, "--prompt", "w5 w6")
    (line,) = [line for line in err.splitlines() if line.startswith("error: ")]
    assert message in line
    assert code == 1 and "Traceback" not in err


def test_a_model_is_usable_after_running_out_of_memory(monkeypatch):
    model, ids = fw.optimize(one_layer(), TRITON), torch.ones(1, 3, dtype=torch.int64, device=DEVICE)
    with monkeypatch.context() as patch:
        patch.setattr("fusewright.ops.row.spec.RowSpec.allocate", out_of_memory)
        with pytest.raises(RuntimeError, match="out of memory"):
            model(ids)
    torch.testing.assert_close(model(ids).logits, one_layer()(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="has a GPU")
def test_benchmarks_say_that_they_need_a_gpu(fusewright):
    assert fusewright("bench", "kernels")[::2] == (1, "error: measuring needs a GPU, and torch sees none\n")


@pytest.mark.gpu
def test_tune_stores_settings_that_level_3_does_not_measure_again(fusewright, tmp_path, monkeypatch):
    tiny_config("mixtral").save_pretrained(tmp_path)
    monkeypatch.setattr("fusewright.ops.experts.tuner.neighbors", lambda *_: ())
    code, out, _ = fusewright("tune", tmp_path, "--tokens", 1, "--dtype", "bfloat16")
    assert code == 0 and out.startswith("1 tokens: ")
    with mock.patch.object(moe_tuner, "tune", wraps=moe_tuner.tune) as tune:
        fw.prepare(tiny_model("mixtral"), fw.Config(3))
    assert [len(call.args[2][0].x) for call in tune.call_args_list] == [8, 32, 128, 512, 2048]


@pytest.mark.gpu
def test_benchmarks_give_json(fusewright, tmp_path):
    tiny_config().save_pretrained(tmp_path)
    kernels = json.loads(fusewright("bench", "kernels", "--tokens", 256, "--peer", "default", "--json")[1])
    model = json.loads(
        fusewright("bench", "model", tmp_path, "--peer", "default", "--context", 32, "--json")[1]
    )
    assert (kernels["format"], len(kernels["rows"])) == (1, 3)
    assert [row["name"] for row in model["rows"]] == [
        "eager",
        "torch.compile, default",
        "fusewright",
        "memory floor",
    ]
