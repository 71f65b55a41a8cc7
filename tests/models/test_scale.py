"""Ten times the usual sizes, and a long life."""

import gc
import random

import psutil
import pytest
import torch

import fusewright as fw
from tests.support.environment import DEVICE
from tests.support.marks import slow
from tests.support.models import generated_logits, in_fp32, left_padded, tiny_model, tokens

WIDE = {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.03, "max_position_embeddings": 40_960}


def median_error(logits, exact):
    """Over tokens, since routing ties flip in any bf16 run."""
    return ((logits - exact).norm(dim=-1) / exact.norm(dim=-1)).median()


def peak_bytes(work):
    gc.collect()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - before


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
@pytest.mark.parametrize(("usual", "large"), [((1, 4096), (1, 32_768)), ((32, 250), (256, 250))], ids=str)
def test_results_are_right_and_memory_grows_no_faster_than_the_tokens(family, usual, large):
    def run(model, size):
        return generated_logits(model, left_padded(*size), 5)

    model = tiny_model(family, **WIDE, num_key_value_heads=4)  # SDPA in fp32 then needs no square of scores
    exact, plain = run(in_fp32(model), large), run(model, large)
    fw.optimize(model)
    run(model, (min(usual[0], 2), 9))  # compiles
    small_peak, large_peak = (peak_bytes(lambda size=size: run(model, size)) for size in (usual, large))
    assert median_error(run(model, large), exact) <= 1.5 * median_error(plain, exact)
    assert large_peak <= 8 * small_peak
    assert [graph.name for graph in fw.report(model).graphs] == ["prefill", "decode"]


@pytest.mark.parametrize("steps", [slow(10_000)])
def test_memory_is_flat_and_nothing_recompiles_over_many_prompts(steps):
    model = fw.optimize(tiny_model(**WIDE), None if DEVICE.type == "cuda" else "providers=reference")
    chance, process = random.Random(0), psutil.Process()

    def held_after(count):
        for length in [
            *(chance.choice((5, 400, 3000)) + chance.randrange(90) for _ in range(count // 100)),
            9,
        ]:
            model.generate(tokens(1, length), do_sample=False, min_new_tokens=101, max_new_tokens=101)
        gc.collect()
        return process.memory_info().rss, torch.cuda.memory_allocated(), torch.cuda.memory_reserved()

    held_after(1)
    with torch.compiler.set_stance("fail_on_recompile"):
        before, after = held_after(steps // 2), held_after(steps)
    assert fw.report(model).notes == []
    assert all(late - early <= 0.02 * early for early, late in zip(before, after, strict=True)), (
        before,
        after,
    )
