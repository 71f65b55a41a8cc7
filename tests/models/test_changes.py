"""A model that is changed, or shared between threads, gives what the unoptimized model would."""

import contextlib
import copy
import functools
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import torch
from torch import nn

import fusewright as fw
from fusewright.compat.dynamo import call_compiled
from fusewright.hf.experts.adapters import expert_modules
from tests.support.environment import DEVICE
from tests.support.graphs import FAST_KERNELS
from tests.support.interrupts import count_lines, interrupted_at
from tests.support.marks import slow
from tests.support.models import generated_logits, left_padded, tiny_model, tokens
from tests.support.numerics import relative_error
from tests.support.reports import notes

pytestmark = pytest.mark.usefixtures("without_cpp", "graphs")
STEPS = 6


def pair(family="llama", **changes):
    stock, model = (tiny_model(family, torch.float32, num_hidden_layers=1, **changes) for _ in range(2))
    return stock, fw.optimize(model, FAST_KERNELS)


def run(model, inputs=None):
    """With no processor of ours, so that its steps are replayed without the guards."""
    settings = {"max_new_tokens": STEPS, "return_dict_in_generate": True, "output_logits": True}
    return torch.stack(model.generate(**inputs or {"input_ids": tokens()}, **settings).logits)


def error(models):
    return relative_error(*map(run, models))


def counting(seen):
    return lambda _, __, out: (seen.append(1), out * -2)[1]


def counting_in_a_default(seen):
    return lambda _, __, out, seen=seen: (seen.append(1), out * -2)[1]


@pytest.mark.parametrize("make_hook", [slow(counting), slow(counting_in_a_default)])
def test_a_hook_runs_from_when_it_is_added_until_it_is_removed(make_hook):
    models, calls = pair(), ([], [])
    before = run(models[1])
    hooks = [
        model.model.layers[0].mlp.register_forward_hook(make_hook(seen))
        for model, seen in zip(models, calls, strict=True)
    ]
    assert error(models) < 1e-4
    assert len(calls[0]) == len(calls[1]) == STEPS
    for hook in hooks:
        hook.remove()
    graphs = len(fw.report(models[1]).graphs)
    assert torch.equal(run(models[1]), before)
    assert len(fw.report(models[1]).graphs) == graphs


def resize(model):
    torch.manual_seed(0)
    model.resize_token_embeddings(103)


def transpose(model):
    weight = model.model.layers[0].self_attn.o_proj.weight
    weight.data = weight.data.t()


def add_layer(model):
    layer = copy.deepcopy(model.model.layers[0])
    layer.self_attn.layer_idx = 1
    model.model.layers.append(layer)
    model.config.num_hidden_layers = 2


def replace_forward(model):
    mlp = model.model.layers[0].mlp
    mlp.forward = lambda x: type(mlp).forward(mlp, x) * -2


def wrap_root(model):
    inner = model.forward
    model.forward = functools.wraps(inner)(lambda *args, **kwargs: inner(*args, **kwargs))


@pytest.mark.parametrize(
    "change",
    [
        resize,
        transpose,
        slow(add_layer),
        slow(replace_forward),
        slow(lambda model: setattr(model.config, "sliding_window", 4)),
        slow(wrap_root),
        slow(lambda model: setattr(model.model, "norm", nn.Tanh())),
        slow(lambda model: model.set_attn_implementation("eager")),
        slow(lambda model: model.model.norm.register_forward_pre_hook(lambda _, args: (args[0].flip(-1),))),
    ],
)
def test_a_change_after_the_first_call_is_followed(change):
    models = pair(tie_word_embeddings=True)
    run(models[1])
    for model in models:
        change(model)
    assert error(models) < 1e-4


def test_a_new_layer_is_checked_before_it_runs():
    models = pair()
    for model in models:
        attention = model.model.layers[0].self_attn

        class NeedsItsLength(type(attention)):
            def forward(self, *args, attention_mask, **kwargs):
                out, weights = super().forward(*args, attention_mask=attention_mask, **kwargs)
                return out * (1 if attention_mask is None or attention_mask.shape[-1] < 200 else 2), weights

        model.model.layers[0].self_attn = copy.copy(attention)
        model.model.layers[0].self_attn.__class__ = NeedsItsLength
    with pytest.warns(fw.FusionWarning, match="Transformers' loop"), models[1].forward.uncompiled():
        assert error(models) < 1e-4


def test_two_threads_first_calls_leave_torch_s_settings_alone():
    stock, model = pair()
    start, stances, interval = threading.Barrier(2), set(), sys.getswitchinterval()

    def first_call(length):
        start.wait(60)
        return run(model, {"input_ids": tokens(1, length)})

    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(2) as pool:
            calls = {length: pool.submit(first_call, length) for length in (1, 7)}
            while wait(calls.values(), 0.002).not_done:
                stances.add(torch._dynamo.eval_frame._stance.stance)
    finally:
        sys.setswitchinterval(interval)
    for length, call in calls.items():
        assert relative_error(call.result(), run(stock, {"input_ids": tokens(1, length)})) < 1e-4
    assert stances | {torch._dynamo.eval_frame._stance.stance} == {"default"}
    assert notes(model) == ""


@pytest.mark.parametrize("family", [slow("qwen3_moe")])
def test_a_model_runs_while_another_thread_compiles_another(family):
    (stock, model), (other_stock, other) = pair(), pair(family)
    expected = run(stock)
    run(model)
    with ThreadPoolExecutor(1) as pool:
        compiling = pool.submit(run, other)
        while not compiling.done():
            assert relative_error(run(model), expected) < 1e-4
    assert relative_error(compiling.result(), run(other_stock)) < 1e-4


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="torch knows which thread traces")
def test_a_call_waits_for_another_thread_s_fx_trace():
    def tracing(x):
        began.set()
        time.sleep(0.5)
        return x

    def compile_something():
        with torch._dynamo.convert_frame.compile_lock:
            torch.fx.symbolic_trace(tracing)

    compiled, began = torch.compile(torch.neg, backend="eager"), threading.Event()
    compiled(x := torch.ones(2))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(compile_something)
        assert began.wait(10)
        with pytest.raises(RuntimeError, match="symbolically trace"):
            compiled(x)
        assert torch.equal(call_compiled(compiled, x), -x)


@pytest.mark.gpu
def test_threads_with_a_stream_each():
    stock, model = pair()
    large, prompts = torch.randn(8192, 8192, device=DEVICE), [tokens(1, length) for length in (7, 9)]
    torch.cuda.synchronize()

    def lag(ids, scores):
        large @ large
        return scores

    def six_calls(prompt):
        with torch.cuda.stream(torch.cuda.Stream()):
            extras = [{"logits_processor": [lag]} if index % 2 else {} for index in range(6)]
            return [run(model, {"input_ids": prompt, **extra}).cpu() for extra in extras]

    with ThreadPoolExecutor(2) as pool:
        for prompt, results in zip(prompts, list(pool.map(six_calls, prompts)), strict=True):
            expected = run(stock, {"input_ids": prompt}).cpu()
            assert max(relative_error(result, expected) for result in results) < 1e-4


@pytest.mark.gpu
def test_another_thread_s_draws_are_its_own_during_captures():
    stock, model = pair()
    with ThreadPoolExecutor(1) as pool:
        inputs = [{"input_ids": tokens(batch)} for batch in (2, 3, 4, 5)]
        run(model, {"input_ids": tokens(6)})  # Dynamo puts the random state back after it compiles
        torch.manual_seed(5)
        calls, draws = pool.submit(lambda: [run(model, own) for own in inputs]), []
        while not calls.done():
            draws.append(torch.rand(1, device=DEVICE))
    assert relative_error(calls.result()[-1], run(stock, inputs[-1])) < 1e-4
    torch.manual_seed(5)
    assert torch.equal(torch.cat(draws), torch.cat([torch.rand(1, device=DEVICE) for _ in draws]))
    assert notes(model) == ""


def test_ctrl_c_anywhere_in_generate_leaves_the_next_call_right():
    stock, model = pair()
    expected = run(stock)
    run(model)
    lines = [line for line in count_lines(lambda: run(model)) if "compat/dynamo" not in line[0]]
    assert len(lines) > 100
    for line in lines[::3]:
        with contextlib.suppress(KeyboardInterrupt), interrupted_at(line):
            run(model)
        assert relative_error(run(model), expected) < 1e-4, line


@pytest.mark.parametrize(
    ("family", "quantize", "compiles"),
    [
        ("llama", None, True),
        ("llama", None, False),
        ("gpt_oss", "fp8", False),
        ("qwen3_moe", None, False),
        slow("qwen3_moe", None, True),
        slow("qwen3", "fp8", True),
    ],
)
def test_autocast(family, quantize, compiles):
    stock, model = (tiny_model(family, torch.float32, experts_implementation="eager") for _ in range(2))
    fw.optimize(model, FAST_KERNELS, quantize)
    with (
        torch.autocast(DEVICE.type, torch.bfloat16),
        contextlib.nullcontext() if compiles else model.forward.uncompiled(),
    ):
        expected, actual = (generated_logits(own, left_padded(4)) for own in (stock, model))
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < (0.15 if quantize else 0.02)
    assert notes(model) == ""


# With all experts chosen, FP8's rounding flips no route.
EVERY_EXPERT = {"num_hidden_layers": 1, "num_experts_per_tok": 4}


def dequantized(model, family):
    """The unoptimized model with the weights that `model` multiplies by."""
    state = model.state_dict()
    for name in [name for name in state if name.endswith("weight_scale")]:
        state[name.removesuffix("_scale")] = state[name.removesuffix("_scale")].float() * state.pop(name)
    plain = tiny_model(family, torch.float32, **EVERY_EXPERT, experts_implementation="eager")
    plain.load_state_dict(state)
    return plain


@pytest.mark.parametrize(
    ("family", "step"),
    [
        ("qwen2", fw.prepare),
        ("qwen3_moe", fw.prepare),
        ("qwen2", fw.optimize),
        slow("qwen3_moe", fw.optimize),
    ],
)
def test_gradients_through_fp8_are_those_of_the_dequantized_layers(family, step):
    model = step(tiny_model(family, torch.float32, **EVERY_EXPERT), FAST_KERNELS, "fp8")
    assert all(experts.down_proj.itemsize == 1 for *_, experts in expert_modules(model))
    models, names = (
        (model, dequantized(model, family)),
        (
            "model.embed_tokens.weight",
            "model.layers.0.input_layernorm.weight",
            "model.layers.0.post_attention_layernorm.weight",
        ),
    )
    with torch.enable_grad():
        for own in models:
            own(tokens(4), labels=tokens(4)).loss.backward()
    for name in names:
        assert relative_error(*(own.get_parameter(name).grad for own in models)) < 0.15, name


def test_a_quantized_layer_s_own_gradients_are_exact():
    layer = fw.prepare(nn.Linear(32, 16).to(DEVICE), quantize="fp8")
    layer.bias.requires_grad_()
    x, upstream = torch.randn(3, 32, device=DEVICE, requires_grad=True), torch.randn(3, 16, device=DEVICE)
    with torch.enable_grad():
        of_x, of_bias = torch.autograd.grad(layer(x), (x, layer.bias), upstream)
    torch.testing.assert_close(of_x, upstream @ (layer.weight.float() * layer.weight_scale))
    torch.testing.assert_close(of_bias, upstream.sum(0))
