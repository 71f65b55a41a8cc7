import importlib.util
import json

import pytest

import fusewright as fw
from tests.support.models import tiny_model, tokens
from tests.support.words import word_tokenizer

pytestmark = pytest.mark.usefixtures("without_cpp")

ONLY_ROWS = ("--config", '{"fuse_attention": false, "fuse_linear": false}')  # for a shorter compile
TASK = """
task: counting
dataset_path: json
dataset_kwargs: {{data_files: {{test: {data}}}, cache_dir: {cache}}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{{{text}}}}"
doc_to_choice: [w3, w4]
doc_to_target: label
metric_list: [{{metric: acc}}]
"""


@pytest.fixture
def verify(fusewright, tmp_path):
    tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    rows = [{"text": word_tokenizer().decode(row), "label": int(row[0] % 2)} for row in tokens(8, 8)]
    (tmp_path / "text.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = ("--text", tmp_path / "text.jsonl", "--config", "providers=reference")
    return lambda *arguments: fusewright("verify", tmp_path, *settings, *arguments)


def test_fp8_is_judged_against_fp8_without_fusions(verify):
    code, out, _ = verify("--quantize", "fp8", "--json", "--decode-steps", 16, *ONLY_ROWS)
    result = json.loads(out)
    assert (code, result["format"], result["passed"], result["tokens"]) == (0, 1, True, [47, 16])
    kl = {name: own["decode_kl"] for name, own in result["scores"].items()}
    assert 10 * kl["unmodified"] < kl["optimised"] < result["limits"][1] == 3 * kl["unfused FP8"]


@pytest.mark.slow
def test_a_failure_exits_with_1(verify, monkeypatch):
    monkeypatch.setattr("fusewright.verify.verdict._MARGIN", 0)
    code, out, _ = verify("-O0", "--config", "fuse_norm=true")
    assert code == 1 and "FAILED: it also fails with every fusion off" in out


def test_tasks_say_what_to_install(verify, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *_: None if name == "lm_eval" else find(name, *_)
    )
    code, out, err = verify("--tasks", "gsm8k")
    assert (code, out) == (2, "") and '".[eval]"' in err


@pytest.mark.slow
def test_tasks_are_scored_side_by_side(verify, tmp_path):
    pytest.importorskip("lm_eval")
    tokenizer = word_tokenizer()
    tokenizer.eos_token = "w2"  # lm-eval needs one
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "counting.yaml").write_text(
        TASK.format(data=tmp_path / "text.jsonl", cache=tmp_path / "cache")
    )
    assert "did you mean 'counting'" in verify("--tasks", "countign", "--task-folder", tmp_path)[2]
    code, out, err = verify("--tasks", "counting", "--task-folder", tmp_path, "--json")
    assert out, err
    scores = {label: own["counting acc"] for label, own in json.loads(out)["tasks"].items()}
    assert code == 0 and scores["unmodified"] == scores["optimised"]
    share = scores["optimised"]["value"]
    assert scores["optimised"]["standard_error"] == pytest.approx((share * (1 - share) / 7) ** 0.5)


@pytest.mark.slow
def test_int4_and_its_checkpoint_pass(verify, tmp_path):
    code, out, _ = verify("--quantize", "int4", "--json", *ONLY_ROWS)
    assert (code, "unfused int4" in json.loads(out)["scores"]) == (0, True)
    fw.prepare(tiny_model("llama", num_hidden_layers=1), quantize="int4").save_pretrained(tmp_path)
    code, out, _ = verify("--json", *ONLY_ROWS)
    assert code == 0
    assert 0 < json.loads(out)["scores"]["unmodified"]["decode_kl"] < 1e-3
