import inspect
import json

import torch
from transformers.models.llama.modeling_llama import LlamaMLP

import fusewright as fw
from tests.support.models import tiny_config


def with_a_second_consumer(self, x):
    out = self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))
    return out + torch.tanh(x)


def test_one_more_consumer_of_a_norm_fails_the_check_at_its_line(fusewright, tmp_path, monkeypatch):
    tiny_config("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    check = ("check", tmp_path, "--against", baseline := tmp_path / "fusions.json")
    assert fusewright(*check, "--update", "--target", "h200", "--config", "fuse_attention=false")[0] == 0
    stored = baseline.read_bytes()
    assert fw.Report.from_dict(json.loads(stored)).target == "h200"

    monkeypatch.setattr(LlamaMLP, "forward", with_a_second_consumer)
    code, out, _ = fusewright(*check)
    line = inspect.getsourcelines(with_a_second_consumer)[1] + 2
    heading, place, *facts = out.splitlines()
    assert code == 1 and heading.startswith("1 of the sites")
    assert place.startswith("decode/model.layers.0.post_attention_layernorm/0 (modeling_llama.py:")
    assert facts == [
        "    was: fused add + rms_norm + linear (triton)",
        "    now: fused add + rms_norm (triton)",
        f"    why: its output is now read by aten.tanh at test_check.py:{line}",
    ]
    assert baseline.read_bytes() == stored


def test_a_bad_baseline_is_told_from_a_loss(fusewright, tmp_path):
    (baseline := tmp_path / "fusions.json").write_text('{"format": 7}')
    code, out, err = fusewright("check", tmp_path, "--against", baseline)
    assert (code, out) == (2, "") and "has format 7" in err
