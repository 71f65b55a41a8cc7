"""Every architecture of the installed Transformers is right on the fast path, or on its own with a reason.

`UPDATE_ARCHITECTURES=1` writes each outcome into docs/architectures.md. Otherwise it must match that page.
"""

import contextlib
import functools
import os
import re
from pathlib import Path

import filelock
import pytest
import torch
import transformers

import fusewright as fw
from fusewright.compat.transformers import attention_implementation
from fusewright.hf.experts.adapters import expert_modules
from fusewright.hf.loading import load_model
from fusewright.models.record import record_of
from fusewright.ops.dispatch import without_providers
from fusewright.quant.linear import Fp8Linear
from fusewright.runtime import attention
from fusewright.runtime.sampling import Choice
from tests.support.architectures import ARCHITECTURES, WINDOW, tiny_architecture
from tests.support.environment import DEVICE
from tests.support.graphs import FAST_KERNELS
from tests.support.models import generated_logits, left_padded, tokens

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::fusewright.FusionWarning"),
    pytest.mark.usefixtures("without_cpp"),
]
PAGE = Path(__file__).parents[2] / "docs" / "architectures.md"
VERSION = re.compile(r"(?<=Transformers )\d+\.\d+\.\d+")


def logits(model, compiles=False):
    """One row for each step of each sequence."""
    runs = [generated_logits(model, left_padded(2, WINDOW + 3), 3)]
    if not compiles:
        runs += [generated_logits(model, {"input_ids": tokens(1, length)}, WINDOW + 2) for length in (1, 5)]
    return comparable(torch.cat([run.flatten(0, 1) for run in runs]))


def comparable(rows):
    return rows.where(rows > -1e30, 0)  # some models rule tokens out


def errors(actual, expected):
    return (actual - expected).norm(dim=1) / expected.norm(dim=1)


def rounded(values, dim=-1):
    scale = values.abs().amax(dim, keepdim=True).clamp_min(1e-30) / 448
    return (values / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def with_fp8_rounding(stock, names):
    """Stock's own code, with the weights and inputs of these layers rounded as FP8 rounds them."""
    for name in names:
        module = stock.get_submodule(name)
        for weight in module.parameters(recurse=False):
            if weight.dim() == (2 if isinstance(module, torch.nn.Linear) else 3):
                weight.copy_(rounded(weight))
        module.register_forward_pre_hook(lambda _, args: (rounded(args[0]), *args[1:]))
    return stock


def optimized(build, expected, quantize, compiles):
    """The model, once it has given the right logits, and its FP8 layers."""
    model = fw.optimize(build(), FAST_KERNELS, quantize)
    packed = [path for path, module in model.named_modules() if isinstance(module, Fp8Linear)]
    packed += [path for path, *_, experts in expert_modules(model) if experts.down_proj.itemsize == 1]
    with contextlib.nullcontext() if compiles else model.forward.uncompiled(), without_providers():
        actual = errors(logits(model, compiles), expected)
    if not packed:
        assert actual.max() < 1e-4
    else:  # medians, since rounding flips some routes
        yardstick = errors(logits(with_fp8_rounding(build(), packed), compiles), expected)
        assert actual.isfinite().all()
        assert actual.median() <= 2 * yardstick.median() + 1e-4
    return model, packed


def outcome(model, quantized):
    record, swapped = record_of(model), attention_implementation(model) == attention.NAME
    why = [
        note.message
        for note in fw.report(model).notes
        if note.message.startswith(("attention", "generate", "prefill", "sliding", "recurrent"))
    ]
    assert any(message.startswith("attention") for message in why) != swapped, why
    reasons = [re.sub(r"^[^:]*?(: |, since )|[\d.]+% ", "", message).replace("|", "/") for message in why]
    is_whole = record.verdicts.keys() & {"prefill", "scans"}
    loop = "own" if "generate" in record.verdicts else "decode" if is_whole else "fast"
    paths = ["fused" if swapped else "own", loop]
    return [*paths, "yes" if quantized else "no", "; ".join(dict.fromkeys(reasons))]


def hold_to_the_page(name, cells, lock):
    row = f"| {name} | {' | '.join(cells)} |"
    with filelock.FileLock(lock):
        head, rule, body = PAGE.read_text().partition("|---|---|---|---|---|\n")
        rows = {line.split()[1]: line for line in body.splitlines()}
        if os.environ.get("UPDATE_ARCHITECTURES"):
            rows = {key: line for key, line in sorted((rows | {name: row}).items()) if key in ARCHITECTURES}
            PAGE.write_text(
                VERSION.sub(transformers.__version__, head) + rule + "\n".join([*rows.values(), ""])
            )
        elif VERSION.search(head)[0] == transformers.__version__:
            assert row == rows.get(name)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_swaps(name, tmp_path_factory):
    lock = tmp_path_factory.getbasetemp().parent / "architectures.lock"
    try:
        build, expected = tiny_architecture(name, logits)
    except Exception as error:
        hold_to_the_page(name, ["", "", "", "not tested: stock did not generate when built tiny"], lock)
        pytest.skip(f"stock raised {error!r}")
    (plain, _), (quantized, packed) = (optimized(build, expected, own, False) for own in (None, "fp8"))
    assert record_of(quantized).verdicts.keys() == record_of(plain).verdicts.keys()
    hold_to_the_page(name, outcome(plain, packed), lock)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_inputs_that_move_on_in_place(name, monkeypatch):
    """The other tests ask for logits, and so get Transformers' steps."""
    options = left_padded(2, WINDOW - 2) | {"max_new_tokens": 6, "do_sample": False, "eos_token_id": None}

    def stock_logits(model):
        output = model.generate(**options, return_dict_in_generate=True, output_logits=True)
        return comparable(torch.cat(output.logits))

    try:
        build, expected = tiny_architecture(name, stock_logits)
    except Exception as error:
        pytest.skip(f"stock raised {error!r}")
    model, rows, then = fw.optimize(build(), FAST_KERNELS), [], Choice.then
    monkeypatch.setattr(Choice, "then", lambda *given: rows.append(given[1].clone()) or then(*given))
    with model.forward.uncompiled(), without_providers():
        model.generate(**options)
    if not rows:
        pytest.skip("it keeps Transformers' loop or processors")
    assert errors(comparable(torch.cat(rows)), expected).max() < 1e-4


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("quantize", [None, "fp8"], ids=["plain", "quantized"])
def test_compiled(name, quantize):
    try:
        build, expected = tiny_architecture(name, functools.partial(logits, compiles=True))
    except Exception as error:
        pytest.skip(f"stock raised {error!r}")
    optimized(build, expected, quantize, True)


def prepared(model, quantize):
    return fw.prepare(model, {"providers": "reference", "fuse_attention": False}, quantize)


NOT_READ = pytest.mark.xfail(
    reason="Transformers' compressed-tensors loader raises on its conversions",
    raises=(RuntimeError, ValueError),
)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=NOT_READ) if name in ("ernie4_5_vl_moe", "qianfan_ocr") else name
        for name in ARCHITECTURES
    ],
)
def test_saved_in_fp8(name, tmp_path):
    def saved_and_loaded(model, folder):
        model.save_pretrained(folder)
        return type(model).from_pretrained(folder).to(DEVICE).state_dict()

    pytest.importorskip("compressed_tensors")
    try:
        build, state = tiny_architecture(name, lambda model: saved_and_loaded(model, tmp_path / "stock"))
        torch.testing.assert_close(state, build().state_dict(), rtol=0, atol=0)
    except Exception as error:
        pytest.skip(f"stock does not load what it saves: {error!r}")
    model = prepared(build(), "fp8")
    state = saved_and_loaded(model, tmp_path / "fp8")
    for key, tensor in model.state_dict().items():
        assert torch.equal(state[key].float().cpu(), tensor.float().cpu()), key


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.parametrize("quantize", ["fp8", "int4"])
def test_saved_and_read_by_our_loader(name, quantize, tmp_path):
    def reloaded(model):
        model.save_pretrained(tmp_path)
        return load_model(str(tmp_path), DEVICE)

    def first_logits(model):
        return comparable(generated_logits(model, {"input_ids": tokens(1, 5)}, 1)[0])

    try:
        build, expected = tiny_architecture(name, first_logits)
        assert errors(first_logits(reloaded(build())), expected).max() < 1e-4
    except Exception as error:
        pytest.skip(f"stock does not run what it saves: {error!r}")
    model = prepared(build(), quantize)
    assert errors(first_logits(prepared(reloaded(model), quantize)), first_logits(model)).max() < 1e-4
