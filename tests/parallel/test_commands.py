"""`fusewright run` and `bench allreduce` on several ranks."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import fusewright as fw
from fusewright import timing
from fusewright.cli.ranks import on_ranks as command_ranks
from fusewright.errors import ConfigError
from fusewright.ops.all_reduce.launch import Peers, workspace_bytes
from fusewright.ops.all_reduce.spec import AllReduceSpec
from fusewright.target import detect_target
from fusewright.tools.bench import all_reduce
from tests.cli.test_commands import one_layer
from tests.support.environment import DEVICE
from tests.support.graphs import assert_matches_eager
from tests.support.ranks import PEER, on_ranks
from tests.support.words import word_tokenizer


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a GPU for each rank")
def test_run_starts_its_ranks_and_only_the_first_prints(tmp_path):
    one_layer().save_pretrained(tmp_path)
    word_tokenizer().save_pretrained(tmp_path)
    expected = one_layer().generate(torch.tensor([[5, 6]], device=DEVICE), max_new_tokens=4)[0, 2:]
    command = [sys.executable, "-m", "fusewright", "run", tmp_path, "--prompt", "w5 w6", "--tp", "2"]
    options = ["--max-new-tokens", "4", "--verbose", "--report", tmp_path / "report.json"]
    options += ["--config", "providers=reference"] * (DEVICE.type == "cpu")
    done = subprocess.run([*command, *options], capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[0] == word_tokenizer().decode(expected)
    assert (done.stdout.count("tokens per second"), done.stderr.count("Wrote")) == (1, 1)
    assert "all_reduce + add + rms_norm" in done.stdout
    fw.Report.from_dict(json.loads((tmp_path / "report.json").read_text())).require("all_reduce")


def test_tp_hands_over_to_torchrun(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    monkeypatch.setattr(sys, "argv", ["fusewright", "run", "model", "--tp", "2"])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(os, "execv", execv := mock.Mock(side_effect=SystemExit))
    with pytest.raises(SystemExit), command_ranks(2, 1):
        pass
    assert execv.call_args.args[1][-7:] == ["--nproc-per-node=2", "-m", "fusewright", *sys.argv[1:]]
    with pytest.raises(ConfigError, match="4 ranks need as many GPUs, but torch sees 2"), command_ranks(4, 1):
        pass
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(ConfigError, match="torchrun has started 4"), command_ranks(2, 1):
        pass


@pytest.mark.slow
@on_ranks(2)
def test_the_benchmark_reports_the_slowest_rank_and_whether_the_peer_kernel_ran():
    """gloo cannot be captured, so the clock is a stand-in."""
    config = fw.Config(providers=PEER.providers, allreduce_max_bytes=128)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(timing, "captured", lambda work: work)
        patch.setattr(timing, "seconds", lambda work: 1e-4 * (1 + dist.get_rank()))
        rows = list(all_reduce.across_gpus(DEVICE, 64, (1, 2), ["default"], config))
    assert [(row["peer_kernel"], round(row["fusewright_us"], 3)) for row in rows] == [(True, 2), (False, 2)]


def test_both_sides_of_the_emulation_compute_the_same():
    memory = torch.zeros(workspace_bytes(2), dtype=torch.uint8, device=DEVICE)
    sides = all_reduce._Sides(AllReduceSpec(all_reduce._ROW, "one", 1), detect_target(DEVICE), 0)
    given = Peers.at([memory.data_ptr()], 0, 2, DEVICE), *all_reduce._inputs(3, 96, 0, DEVICE)
    for side in (sides.fused, sides.separate):
        assert_matches_eager(side(*given), all_reduce._ROW.reference(*given[1:], None, None))


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 8])
def test_ranks_as_streams_give_right_results(ranks):
    """The benchmark raises if either side is wrong."""
    assert [row["tokens"] for row in all_reduce.emulated(DEVICE, 7168, (1, 128), ranks)] == [1, 128]
