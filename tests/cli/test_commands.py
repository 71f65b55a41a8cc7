import io
import json
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

import fusewright as fw
from fusewright.hf.forward import CompiledForward
from fusewright.hf.swaps import OWN_LOOP
from fusewright.models.weights import WeightBytes
from fusewright.ops.experts import tuner as moe_tuner
from fusewright.reporting.site import Code, Reason
from fusewright.runtime.calls import ShapedForward
from fusewright.runtime.runner import ModelRunner
from fusewright.tools.bench.peers import quantize_with_torchao
from tests.support.drafts import vary_drafts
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
    speed, *rest = out.splitlines()[2:]
    assert re.fullmatch(r"7 tokens in [\d.]+ s: the first after \d+ ms, then [\d.]+ tokens per second", speed)
    assert [line.partition(":")[0] for line in rest] == ["Memory", "Roofline", "Fused"]
    assert "Loading" in err and "Tracing decode" in err and "Compiling decode" in err
    graphs = [graph.name for graph in fw.Report.from_dict(json.loads(stored.read_text())).graphs]
    assert graphs == (["decode"] if DEVICE.type == "cpu" else ["prefill", "sample", "decode"])


def test_run_warms_up_on_the_fast_path(fusewright, folder, graphs):
    options = ["--max-new-tokens", 8, "--config", "providers=reference"]
    code, out, _ = fusewright("run", folder, "--prompt", "w5 w6", *options)
    assert code == 0 and "Slower" not in out


def test_run_names_what_costs_speed_and_prints_the_report_if_asked(fusewright, folder):
    options = ["--config", "providers=reference", "--config", "fuse_act=false", "--verbose"]
    with mock.patch("fusewright.hf.swaps._loop_fault", return_value=Reason(Code.UNCHECKED, "no memory")):
        code, out, _ = fusewright("run", folder, "--prompt", "w5 w6", "--max-new-tokens", 2, *options)
    slower = [line for line in out.splitlines() if line.startswith("Slower: ")]
    assert code == 0 and f"Slower: {OWN_LOOP}: no memory; free some memory, and compile again" in slower
    assert not any("fuse_act" in line for line in slower)
    assert "\nprefill" in out and "add + rms_norm" in out


@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("llama", True), ("mixtral", False)])
def test_the_roofline_counts_the_weights_that_a_token_reads(family, tied):
    model = fw.prepare(tiny_model(family, num_hidden_layers=1, tie_word_embeddings=tied))
    attention, mlp, norms, head = 2 * 64 * (64 + 32), 3 * 64 * 96, 3 * 64, 96 * 64
    routed = 2 * mlp + 4 * 64 if family == "mixtral" else mlp
    assert WeightBytes.of_decoder(model).per_token == 2 * (attention + routed + norms + head)


@pytest.mark.parametrize("weights", ["int4", "fp8", "torchao"])
def test_the_roofline_counts_quantized_weights_as_they_are_stored(weights):
    model = tiny_model("llama", num_hidden_layers=1)
    if weights == "torchao":
        quantize_with_torchao(model)
    else:
        fw.prepare(model, quantize=weights)
    values, rows, plain = 2 * 64 * (64 + 32) + 3 * 64 * 96, 2 * (64 + 32) + 2 * 96 + 64, 3 * 64 + 96 * 64
    stored = values // 2 + 2 * values // 32 if weights == "int4" else values + 4 * rows
    assert WeightBytes.of_decoder(model).per_token == stored + 2 * plain


@pytest.mark.slow
def test_a_command_shows_no_other_library_s_imports(folder):
    command = [sys.executable, "-m", "fusewright", "run", folder, "--prompt", "w5", "--max-new-tokens", "2"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    own = ("Loading", "Compiling", "  Tracing", "  Compiling")
    assert [line for line in done.stderr.splitlines() if line and not line.startswith(own)] == []


TEMPLATES = {
    "none": None,
    "turns": "{% for m in messages %}w3 {{ m.content }} w4 {% endfor %}w3",
    "rewritten": "{% for m in messages %}w3 {{ m.content if m.role == 'user' else 'w9' }} w4 {% endfor %}w3",
}


@pytest.mark.parametrize("template", TEMPLATES)
def test_run_without_a_prompt_is_a_chat_that_prefills_only_what_is_new(
    fusewright, folder, template, monkeypatch
):
    tokenizer, stock, prefilled, run = word_tokenizer(), one_layer(), [], ModelRunner.run
    tokenizer.chat_template = TEMPLATES[template]
    tokenizer.save_pretrained(folder)
    monkeypatch.setattr("sys.stdin", io.StringIO("w5 w6 w7 w8\r\n\nw10 w11\n"))
    monkeypatch.setattr(CompiledForward, "_run", ShapedForward._run)
    monkeypatch.setattr(
        ModelRunner,
        "run",
        lambda self, inputs: prefilled.append(inputs["input_ids"].shape[1]) or run(self, inputs),
    )
    code, out, _ = fusewright("run", folder, "--max-new-tokens", 5, "--dtype", "float32")
    messages, answers = [], []
    for text in ("w5 w6 w7 w8", "w10 w11"):
        messages.append({"role": "user", "content": text})
        whole = " ".join(message["content"] for message in messages)
        whole = tokenizer.apply_chat_template(messages, tokenize=False) if tokenizer.chat_template else whole
        ids = tokenizer(whole, return_tensors="pt").input_ids.to(DEVICE)
        answers.append(tokenizer.decode(stock.float().generate(ids, max_new_tokens=5)[0, -5:]))
        messages.append({"role": "assistant", "content": answers[-1]})
    assert code == 0 and out.splitlines()[:4:3] == answers and out.count("tokens per second") == 2
    assert prefilled[-5] == {"none": 3, "turns": 7, "rewritten": 7}[template]


@pytest.mark.parametrize("draft", ["lookup", "model"])
def test_run_with_drafts_prints_their_acceptance_rate(fusewright, folder, draft, monkeypatch):
    vary_drafts(monkeypatch)
    monkeypatch.setattr(CompiledForward, "_run", ShapedForward._run)
    expected = one_layer().float().generate(torch.tensor([[5, 6]], device=DEVICE), max_new_tokens=30)[0, 2:]
    options = ["--max-new-tokens", 30, "--dtype", "float32", "--draft", folder if draft == "model" else draft]
    code, out, _ = fusewright("run", folder, "--prompt", "w5 w6", *options)
    assert code == 0 and out.splitlines()[0] == word_tokenizer().decode(expected)
    rate, drafted = re.search(r"tokens per second; (\d+)% of (\d+) drafted tokens accepted", out).groups()
    assert int(drafted) > 10 and (int(rate) > 50) == (draft == "model")


def test_a_draft_model_with_another_vocabulary_is_refused(fusewright, folder):
    tiny_config(vocab_size=128).save_pretrained(folder / "draft")
    code, _, err = fusewright("run", folder, "--prompt", "w5", "--draft", folder / "draft")
    assert code == 1 and "has a vocabulary of 128, but" in err and "Loading" not in err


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


@pytest.mark.parametrize("command", ["model", "startup", "batching"])
def test_int4_is_not_compared_with_a_peer_in_fp8(fusewright, folder, command):
    code, _, error = fusewright("bench", command, folder, "--quantize", "int4")
    assert code == 2 and "no int4 to compare with" in error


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
