"""The supported families keep their fusions. After a gain: `UPDATE_BASELINES=1 pytest -m "" -k baselines`.

Write them with the oldest Transformers that is supported, whose tensor-parallel plans shard the least.
"""

import os
from pathlib import Path

import pytest

import fusewright as fw
from tests.support.models import FAMILIES, tiny_config

FOLDER = Path(__file__).parents[1] / "baselines"
OPTIONS = {"qwen3_moe": {"target": "mi355x", "quantize": "fp8", "tp": 2}}
LIKE_OTHERS = (
    "qwen2",
    "gemma2",
    "granite",
    "granitemoe",
    "mixtral",
    "phi3",
    "gemma3_text",
    "olmo2",
    "llama",
    "llama4_text",
)


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[pytest.mark.slow] * (name in LIKE_OTHERS)) for name in FAMILIES]
)
def test_no_fusion_is_lost(family):
    one_layer = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    if "layer_types" in FAMILIES[family]:
        one_layer["layer_types"] = FAMILIES[family]["layer_types"][:1]
    options = OPTIONS.get(family, {"target": "h100"}) | {"update": bool(os.environ.get("UPDATE_BASELINES"))}
    report = fw.assert_fusions(tiny_config(family, **one_layer), FOLDER / f"{family}.json", **options)
    assert {site.module.partition(".")[0] for site in report.sites} <= {"model", "lm_head"}
