import json
import shutil
import warnings
from pathlib import Path

import pytest
import torch

import fusewright as fw
from fusewright.ops.experts import launch as launcher
from fusewright.ops.experts import tuner as moe_tuner
from fusewright.ops.experts import tuning
from fusewright.ops.experts.launch_config import (
    MoeConfig,
    Problem,
    ProjectionConfig,
    choose_config,
    neighbors,
)
from fusewright.ops.experts.spec import MoeOperands, MoeSpec
from fusewright.ops.row.spec import ActAndMul
from fusewright.ops.weight import QuantWeight
from fusewright.target import detect_target, named_target
from tests.support.environment import DEVICE
from tests.support.experts import Layer

H100 = named_target("h100")
PROBLEM = Problem(32, 8, 128, 2048, 768, "float", 16, 16, 0, 0)
MOE_CONFIG = MoeConfig(32, ProjectionConfig(32, 128, 3, 4), ProjectionConfig(128, 64, 5, 8))


@pytest.fixture
def stored(monkeypatch):
    monkeypatch.setattr(tuning.triton, "__version__", "3.6.0")
    tuning._key.cache_clear()
    yield Path(shutil.copy(Path(__file__).with_name("tuning_format1.json"), tuning.tuning_file()))
    tuning._key.cache_clear()


def test_a_stored_file_opens_and_keeps_its_entries(stored):
    assert tuning.stored_config(PROBLEM, H100) == MOE_CONFIG
    other = PROBLEM._replace(tokens=64)
    assert tuning.stored_config(other, H100) is tuning.stored_config(PROBLEM, named_target("h200")) is None
    tuning.store_config(other, H100, MOE_CONFIG._replace(tokens=16))
    assert [tuning.stored_config(problem, H100).tokens for problem in (PROBLEM, other)] == [32, 16]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:80],
        lambda text: "[]",
        lambda text: text.replace('"columns": 32', '"columns": 33'),
        lambda text: text.replace('"stages": 3', '"stages": "3"'),
        lambda text: text.replace('"warps"', '"wraps"'),
    ],
)
def test_a_damaged_file_is_ignored_with_one_warning_and_then_set_aside(stored, damage):
    stored.write_text(text := damage(stored.read_text()))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [tuning.stored_config(PROBLEM, H100) for _ in range(2)] == [None, None]
    assert [warning.category for warning in caught] == [fw.FusionWarning]
    tuning.store_config(PROBLEM, H100, MOE_CONFIG)
    assert tuning.stored_config(PROBLEM, H100) == MOE_CONFIG
    assert stored.with_suffix(".damaged").read_text() == text


def test_a_later_format_is_never_overwritten(stored):
    stored.write_text('{"format": 2}')
    with pytest.warns(fw.FusionWarning, match="its format is 2"):
        assert tuning.stored_config(PROBLEM, H100) is None
    with pytest.raises(OSError, match="left as it is"):
        tuning.store_config(PROBLEM, H100, MOE_CONFIG)
    assert json.loads(stored.read_text()) == {"format": 2}


def test_tuning_takes_the_fastest_tiling_that_is_right_and_later_calls_use_it(monkeypatch):
    layer, target, used = Layer("float", 2, 64, 32), detect_target(DEVICE), []
    x, shares, ids = layer.inputs(3, 1)
    spec, call = (
        MoeSpec(x.dtype, ActAndMul()),
        MoeOperands(x, None, shares, ids, None, None, *map(QuantWeight, layer.weights)),
    )
    default = choose_config(launcher.problem_of(spec, call), target)
    widths = (32, 16, 8)
    fast, wrong, unbuildable = (default._replace(down=default.down._replace(block_n=n)) for n in widths)
    launch = launcher._Launch.run

    def run(self, out):
        if self._config == unbuildable:
            raise RuntimeError("failed to translate module to LLVM IR")
        used.append(self._config)
        launch(self, out)
        out.mul_(1.1 if self._config == wrong else 1)

    def clock(work):
        work()
        return {fast: 2.0, wrong: 1.0}.get(used[-1], 3.0)

    monkeypatch.setattr(launcher._Launch, "run", run)
    monkeypatch.setattr(
        moe_tuner, "neighbors", lambda config, _: [config._replace(block_n=n) for n in widths]
    )
    assert moe_tuner.tune(spec, target, [call], clock) == moe_tuner.Tuned(fast, 2.0, 3.0)
    used.clear()
    out = fw.ops.moe(x, *layer.weights, shares, ids, provider="triton")
    assert used == [fast]
    torch.testing.assert_close(out.double(), layer.exact(x, shares, ids), atol=0.05, rtol=0.05)


@pytest.mark.parametrize("warps", [1, 2, 4, 8])
def test_tuning_tries_only_warp_counts_that_triton_takes(warps):
    assert (
        {warps}
        < {config.warps for config in neighbors(ProjectionConfig(32, 128, 3, warps), 16)}
        <= {1, 2, 4, 8}
    )


def test_a_later_rank_s_experts_are_tuned_on_their_share_of_the_work():
    weights, table = QuantWeight(torch.empty(2, 2, 1)), torch.tensor([-1] * 6 + [0, 1])
    given = MoeOperands(
        torch.empty(0, 1), None, torch.empty(0, 4), torch.empty(0, 4), table, None, weights, weights
    )
    (call,) = moe_tuner.random_calls(given, 512)
    assert (call.local_ids() >= 0).float().mean().item() == pytest.approx(2 / 8, abs=0.03)
