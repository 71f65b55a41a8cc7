"""The runner's steps give what the model gives on its own. In fp32, and on a CPU with simulated graphs."""

import functools
import gc
import random
import threading
import weakref

import pytest
import torch
from transformers import (
    MaxLengthCriteria,
    PrefixConstrainedLogitsProcessor,
    StaticCache,
    TextStreamer,
    TopKLogitsWarper,
)

import fusewright as fw
from fusewright.compat import dynamo
from fusewright.compat.transformers import CACHE_ARGUMENT
from fusewright.hf.forward import CompiledForward
from fusewright.models.modules import foreign_code
from fusewright.runtime import cuda_graphs, shapes
from fusewright.tools.bench.model import quantize_with_torchao
from tests.support.environment import DEVICE
from tests.support.graphs import FAST_KERNELS
from tests.support.marks import slow
from tests.support.models import deep_model, left_padded, tiny_model, tokens
from tests.support.numerics import relative_error
from tests.support.reports import notes
from tests.support.words import word_tokenizer

STEPS = 6


@pytest.fixture(autouse=True)
def fresh_inference_state(without_cpp):
    """Unlike the usual fixture it keeps compiled code, so that the tests can share one model."""
    with torch.no_grad():
        yield


def pair(**changes):
    stock, model = (tiny_model("qwen3", torch.float32, num_hidden_layers=1, **changes) for _ in range(2))
    return stock, fw.optimize(model, FAST_KERNELS)


@pytest.fixture(scope="module")
def shared():
    return pair()


@pytest.fixture
def models(shared, graphs):
    shared[1].generate._idle.clear()
    return shared


@pytest.fixture
def guarded(monkeypatch):
    """The token count of each step that went through Dynamo."""
    counts, step = [], CompiledForward.step

    def counted(self, inputs, *args, **kwargs):
        counts.append(inputs["input_ids"].shape[1])
        return step(self, inputs, *args, **kwargs)

    monkeypatch.setattr(CompiledForward, "step", counted)
    return counts


def logits(model, steps=STEPS, **inputs):
    output = model.generate(**inputs, max_new_tokens=steps, return_dict_in_generate=True, output_logits=True)
    return torch.stack(output.logits)


def assert_same(models, **inputs):
    assert relative_error(*(logits(model, **inputs) for model in reversed(models))) < 1e-4


def test_buckets_waste_little_and_are_few():
    sizes = range(1, shapes.MAX_STEP_TOKENS + 1)
    assert all(n <= shapes.query_bucket(n) < (2 * n if n <= 1024 else 1.125 * n) for n in sizes)
    assert all(shapes.first_capacity(batch, n, 1) > shapes.query_bucket(n) for n in sizes for batch in (1, 2))
    prefill, decode = (
        {shapes.query_bucket(n) for n in sizes},
        {shapes.first_capacity(1, n, 256) for n in sizes},
    )
    assert (shapes.first_capacity(256, 130, 100), shapes.first_capacity(1, 131_000, 300)) == (320, 132_096)
    assert len(prefill) == 47
    assert len(prefill) + len(decode) <= cuda_graphs.MAX_GRAPHS


@pytest.mark.parametrize(
    "prompt", [lambda n: {"input_ids": tokens(1, n)}, lambda n: left_padded(3, n)], ids=["one", "padded"]
)
def test_prompts_of_one_bucket_share_a_graph(prompt, models, graphs, guarded):
    for length in (9, 16):
        assert_same(models, **prompt(length))
    guarded.clear()
    before = graphs.copy()
    for length in (11, 16, 9):
        assert_same(models, **prompt(length))
    assert graphs - before == {"replays": 3 * STEPS}
    assert (guarded, graphs["alive"]) == ([16, 1] * 3, 2)
    assert notes(models[1]) == ""


@pytest.mark.parametrize(
    "prompt", [lambda: {"input_ids": tokens(1, 53)}, lambda: left_padded(3, 49)], ids=["one", "padded"]
)
def test_a_long_prompt_goes_in_chunks(prompt, models, guarded, monkeypatch):
    monkeypatch.setattr("fusewright.runtime.runner.chunk_size", lambda batch, causal=False: 16)
    assert_same(models, **prompt())
    assert guarded[:2] == [16, 16] and max(guarded) == 16
    for _ in range(2):
        assert_same(models, **prompt())


def test_a_long_prompt_without_padding_starts_with_one_step_that_needs_no_mask(models, guarded, monkeypatch):
    monkeypatch.setattr(shapes, "MAX_STEP_TOKENS", 16)
    monkeypatch.setattr("fusewright.runtime.runner.MAX_STEP_TOKENS", 16)
    monkeypatch.setattr(shapes, "MAX_CAUSAL_TOKENS", 64)
    for length, steps in ((53, [53]), (85, [64, 16, 8])):
        guarded.clear()
        assert_same(models, input_ids=tokens(1, length), steps=1)
        assert guarded == steps


def test_a_cache_that_grows_is_followed(models, monkeypatch):
    monkeypatch.setattr(shapes, "_CAPACITY_STEP", 4)
    monkeypatch.setattr(shapes, "_FIRST_NEW_TOKENS", 4)
    for _ in range(3):
        assert_same(models, input_ids=tokens(1, 7), steps=24)
    assert models[1].generate._idle[0][1].cache.capacity == 32


def test_nan_from_one_call_does_not_reach_the_next(models):
    assert_same(models, input_ids=tokens(1, 40))
    for tensor in models[1].generate._idle[0][1].cache.layers[0].state:
        tensor.fill_(torch.nan)
    assert_same(models, **left_padded(2, 9))


def test_the_number_of_graphs_is_bounded(models, graphs, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_GRAPHS", 3)
    for length in (64, 64, 32, 32, 16, 16, 8, 8, 64):
        assert_same(models, input_ids=tokens(1, length), steps=3)
        assert graphs["alive"] <= 3
    assert graphs["captures"] > 4


@pytest.mark.parametrize("calls", [20, slow(200)])
def test_prompts_of_random_lengths_compile_nothing_and_keep_memory_flat(calls, models, graphs):
    model, lengths = models[1], random.Random(0).choices(range(1, 600), k=calls)
    for bucket in sorted(set(map(shapes.query_bucket, lengths)), reverse=True) * 2:
        model.generate(tokens(1, bucket), max_new_tokens=3)

    def state():
        gc.collect()
        memory = (
            (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) if DEVICE.type == "cuda" else ()
        )
        return len(fw.report(model).graphs), graphs["captures"], memory

    before = state()
    for length in lengths:
        model.generate(tokens(1, length), max_new_tokens=3)
    assert state() == before


@pytest.mark.parametrize(("is_rank", "early"), [(False, 1), (True, 0)])
def test_a_graph_is_launched_before_the_guards_unless_ranks_must_keep_in_step(
    is_rank, early, graphs, monkeypatch
):
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: is_rank)
    steps, x, before_guards = cuda_graphs.StepGraphs(DEVICE, pytest.fail), torch.ones(4, device=DEVICE), []

    def double(x):
        return [x * 2]

    def call(inputs, launch):
        before_guards.append(graphs["replays"])
        return launch(double, [inputs["x"]])[0].sum().item()

    assert [
        steps.run(shapes.StepShape(1, 1, 1), {"x": x * n}, call, pure=True, undo=bool) for n in (1, 2, 3)
    ] == [
        8,
        16,
        24,
    ]
    assert (before_guards, graphs["replays"]) == ([0, 0, early], 1)


def flip_head(model):
    model.lm_head.weight.data = model.lm_head.weight.flip(0)


def double_scores(model):
    model.model.layers[0].self_attn.scaling *= 2


@pytest.mark.parametrize("change", [flip_head, slow(double_scores)])
def test_a_change_between_calls_is_noticed(change, graphs):
    models = pair()
    for _ in range(3):
        assert_same(models, input_ids=tokens())
    assert graphs["alive"] == 2
    for model in models:
        change(model)
    for _ in range(3):
        assert_same(models, input_ids=tokens())


@pytest.mark.slow
@pytest.mark.skipif(DEVICE.type == "cpu" and torch.__version__ < "2.13", reason="no row-wise FP8 on a CPU")
def test_a_weight_that_only_wraps_its_tensors_is_followed(graphs):
    pytest.importorskip("torchao")
    model, other = (tiny_model("llama", num_hidden_layers=1) for _ in range(2))
    other.model.layers[0].mlp.up_proj.weight.neg_()
    for own in (model, other):
        quantize_with_torchao(own)
        fw.optimize(own, FAST_KERNELS)
    for _ in range(3):
        logits(model, input_ids=tokens())
    assert graphs["alive"] == 2
    model.model.layers[0].mlp.up_proj.weight = other.model.layers[0].mlp.up_proj.weight
    assert torch.equal(logits(model, input_ids=tokens()), logits(other, input_ids=tokens()))


@pytest.mark.slow
def test_optimizing_again_frees_the_cache_and_the_graphs(graphs):
    model = fw.optimize(tiny_model("qwen3", torch.float32, num_hidden_layers=1))
    for _ in range(2):
        model.generate(tokens(), max_new_tokens=1)
    keys = weakref.ref(model.generate._idle[0][1].cache.layers[0].keys.untyped_storage())
    assert graphs["alive"] == 1
    fw.optimize(model)
    gc.collect()
    assert (keys(), graphs["alive"]) == (None, 0)


def test_a_processor_that_changes_the_model_is_followed(graphs):
    def run(model):
        def change(ids, scores):
            if ids.shape[1] == 12:
                flip_head(model)
            return scores

        return logits(model, 12, input_ids=tokens(1, 7), logits_processor=[change])

    models = pair()
    assert relative_error(*map(run, models)) < 1e-4
    assert graphs["replays"] == 7
    assert "checks the model again at every step, since tests.models.test_runner" in notes(models[1])


def test_a_hook_sees_no_padding_and_runs_at_every_step(graphs):
    models, seen = pair(), [{"tokens": torch.zeros((), device=DEVICE)} for _ in range(2)]

    def steering(own):
        def steer(_, __, out):
            own["tokens"].add_(out.shape[1])
            own["last"] = out
            return torch.cat([out[:, :-1], out[:, -1:] * -2], 1)

        return steer

    for model, own in zip(models, seen, strict=True):
        model.model.layers[0].mlp.register_forward_hook(steering(own))
    for _ in range(3):
        assert_same(models, input_ids=tokens(1, 7))
    torch.testing.assert_close(seen[1], seen[0], atol=1e-4, rtol=1e-4)
    assert graphs["replays"] == 3 * (STEPS - 1) - 2


def test_threads_have_a_runner_each(models):
    prompts, results = [tokens(1, length) for length in (5, 7, 9)], {}
    logits(models[1], input_ids=prompts[0])

    def run(prompt):
        results[prompt] = logits(models[1], 12, input_ids=prompt)

    threads = [threading.Thread(target=run, args=[prompt]) for prompt in prompts]
    for action in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            action(thread)
    for prompt in prompts:
        assert relative_error(results[prompt], logits(models[0], 12, input_ids=prompt)) < 1e-4


def test_a_loop_of_the_user_s_on_a_static_cache_gets_a_graph_that_goes_with_the_cache(models, graphs):
    def run(model):
        cache, steps = StaticCache(model.config, 20), tokens(1, 13).split([7] + [1] * 6, 1)
        results = [model(ids, **{CACHE_ARGUMENT: cache}).logits[:, -1] for ids in steps]
        return torch.cat(results)

    assert relative_error(*map(run, models)) < 1e-4
    gc.collect()
    assert graphs == {"captures": 1, "replays": 4, "alive": 0}


@pytest.mark.slow
def test_a_step_that_cannot_be_captured_leaves_smaller_ones_their_graphs(graphs, monkeypatch):
    from fusewright.compat.capture import GraphPool

    def capture(pool, code, args, real=GraphPool.capture):
        if any(getattr(arg, "shape", None) == (1, 16) for arg in args):
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(pool, code, args)

    monkeypatch.setattr(GraphPool, "capture", capture)
    models = pair()
    for _ in range(3):
        assert_same(models, input_ids=tokens(1, 16))
    assert graphs["alive"] == 1
    assert notes(models[1]).startswith("steps of 16 or more tokens run without CUDA graphs: capturing raised")


@pytest.mark.slow
def test_a_graph_break_is_named_as_the_reason_for_no_graphs(graphs):
    models = pair(
        rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}, max_position_embeddings=24
    )
    assert_same(models, input_ids=tokens(1, 37))
    assert graphs["captures"] == 0
    assert "decode runs without CUDA graphs: a graph break splits the step" in notes(models[1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "depth", "quantize"),
    [("qwen3", 5, "fp8"), ("qwen3_moe", 5, None), ("gpt_oss", 10, None), ("llama4_text", 14, None)],
)
def test_replays_of_a_deep_model_give_the_same_bits(family, depth, quantize, graphs):
    model = fw.optimize(deep_model(family, depth), FAST_KERNELS, quantize)
    for inputs in ({"input_ids": tokens(1, 100)}, left_padded()):
        first, *later = (logits(model, **inputs) for _ in range(4))
        assert all(torch.equal(first, other) for other in later)
    assert (graphs["alive"], notes(model)) == (4, "")


def unchanged(_, item):
    return item


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe", "gpt_oss", "deepseek_v3"])
def test_an_optimized_model_and_transformers_callbacks_are_known_code(family):
    model = fw.optimize(tiny_model(family), "providers=reference", "fp8")
    callbacks = [TopKLogitsWarper(2), MaxLengthCriteria(9), TextStreamer(word_tokenizer())]
    assert (model.forward.foreign_code(), foreign_code(callbacks)) == (None, None)


class OwnStreamer(TextStreamer):
    pass


class OwnLayer(torch.nn.Identity):
    pass


def wrapped(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.mark.parametrize(
    "callback",
    [
        unchanged,
        functools.partial(unchanged),
        OwnStreamer(None),
        PrefixConstrainedLogitsProcessor(unchanged, 1),
    ],
    ids=["function", "partial", "subclass", "held by a known class"],
)
def test_a_callback_of_the_users_is_named(callback):
    assert foreign_code([callback]).startswith(__name__)


@pytest.mark.parametrize("way", ["hook", "pre-hook", "global hook", "layer", "forward", "class", "root"])
def test_code_of_the_users_in_the_model_is_named(way, monkeypatch, request):
    model = tiny_model()
    norm = model.model.norm
    {
        "hook": lambda: norm.register_forward_hook(lambda *_: None),
        "pre-hook": lambda: norm.register_forward_pre_hook(unchanged),
        "global hook": lambda: request.addfinalizer(
            torch.nn.modules.module.register_module_forward_pre_hook(unchanged).remove
        ),
        "layer": lambda: setattr(model.model, "norm", OwnLayer()),
        "forward": lambda: setattr(norm, "forward", wrapped(norm.forward)),
        "class": lambda: monkeypatch.setattr(type(norm), "forward", wrapped(type(norm).forward)),
        "root": lambda: setattr(model, "forward", wrapped(model.forward)),
    }[way]()
    assert fw.optimize(model, fw.Config(0)).forward.foreign_code().startswith(__name__)


def broken(x):
    x = x + 1
    torch._dynamo.graph_break()
    return x * 2


@pytest.mark.parametrize(("function", "expected"), [(torch.sin, {True}), (broken, {False})])
def test_no_graph_of_a_broken_call_counts_as_the_whole_step(function, expected):
    caller, found = dynamo.private_caller("step"), set()

    def backend(module, _):
        found.add(dynamo.is_whole_call(module, caller))
        return module

    torch.compile(caller, backend=backend)(function, (torch.ones(2),), {})
    assert found == expected
