"""The script that a failed check leaves in the dump."""

import runpy

import pytest
import torch

import fusewright as fw
from fusewright.compat.distributed import summed_over
from fusewright.compat.fake_ranks import fake_ranks
from fusewright.ops.all_reduce.spec import AllReduceSpec
from fusewright.ops.attn.spec import RopeAttentionSpec
from fusewright.ops.row.spec import RowSpec
from tests.support.environment import DEVICE
from tests.support.graphs import llama_norm, per_token
from tests.support.models import tiny_model, tokens
from tests.support.providers import Custom, run_reference


def until_mended(kind):
    def run(spec, x, *others):
        outputs = run_reference(spec, x, *others)
        return outputs if provider.mended else [(out.float() * 1.25).to(out.dtype) for out in outputs]

    provider = Custom("wrong", run, kind=kind)
    provider.mended = False
    return provider


def assert_reproduces(message, folder, provider, capsys):
    script = folder / "failed_check_1.py"
    for provider.mended in (False, True):
        with pytest.raises(SystemExit) as stop:
            runpy.run_path(str(script))
        printed = capsys.readouterr().out.strip()
        assert (stop.value.code, f"{printed}; {script} reproduces it" in message) == (
            not provider.mended,
        ) * 2
    assert len(script.read_text().splitlines()) < 100


def ones(*sizes):
    return torch.ones(sizes, dtype=torch.bfloat16, device=DEVICE)


def test_a_row_with_symbolic_sizes(tmp_path, capsys):
    def block(x, residual, weight):
        return per_token(llama_norm((x + residual).flatten(0, 1), weight))

    provider, x = until_mended(RowSpec), ones(2, 9, 80)[..., :64]
    torch._dynamo.maybe_mark_dynamic(x, 1)
    with pytest.warns(fw.FusionWarning):
        (site,) = fw.explain(
            block, x, x.clone(), ones(64), config={"providers": [provider], "dump": tmp_path}
        ).sites
    assert_reproduces(site.reason.message, tmp_path, provider, capsys)


def test_an_all_reduce(tmp_path, capsys):
    provider = until_mended(AllReduceSpec)
    with fake_ranks(4), pytest.raises(fw.FusionError) as failure:
        group = torch.distributed.new_group().group_name
        config = {"providers": [provider], "dump": tmp_path}
        fw.explain(lambda x, w: llama_norm(summed_over(group, x), w), ones(3, 64), ones(64), config=config)
    assert_reproduces(str(failure.value), tmp_path, provider, capsys)


@pytest.mark.slow
@pytest.mark.usefixtures("without_cpp")
def test_an_op_that_updates_the_cache(tmp_path, capsys):
    provider = until_mended(RopeAttentionSpec)
    model = fw.optimize(tiny_model(num_hidden_layers=1), {"providers": [provider], "dump": tmp_path})
    with pytest.warns(fw.FusionWarning) as warned:
        model.generate(tokens(), max_new_tokens=2)
    assert_reproduces(" ".join(str(item.message) for item in warned), tmp_path, provider, capsys)
