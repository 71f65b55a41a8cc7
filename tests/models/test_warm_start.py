"""A new model in this process stands for the next process, since the two share nothing but the folder."""

import contextlib
import gc
import json
import logging
import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import pytest
import torch
import triton
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import ContinuousBatchingConfig, GenerationConfig
from transformers.models.llama import modeling_llama
from transformers.utils.output_capturing import _CAN_RECORD_REGISTRY

import fusewright as fw
from fusewright.compat.batching import IS_KNOWN_ENGINE
from fusewright.disk_cache import DiskCache
from fusewright.files import cache_folder, write_atomically
from fusewright.hf import verdicts
from fusewright.ops.dispatch import without_providers
from fusewright.target import named_target
from tests.support.drafts import vary_drafts
from tests.support.environment import DEVICE
from tests.support.graphs import FAST_KERNELS
from tests.support.marks import slow
from tests.support.models import (
    FAMILIES,
    MODERN,
    deep_model,
    generated_logits,
    left_padded,
    tiny_model,
    tokens,
)
from tests.support.numerics import relative_error

# As on a CPU, where a model then has one check, and an uncompiled call runs the same attention.
OWN_ATTENTION = {"fuse_attention": False}


@pytest.fixture
def uncompiled(monkeypatch):
    """Dynamo's graph is stored and run as it is. It holds all the constants that a stale one would."""
    monkeypatch.setattr("fusewright.compat.inductor.compile_graph", lambda module, *_: module.forward)


@pytest.fixture
def work(monkeypatch, caplog):
    """Gives how many graphs were compiled and checks run since it was last asked."""
    caplog.set_level(logging.INFO, "fusewright")
    monkeypatch.setattr(verdicts, "compare", compare := mock.Mock(wraps=verdicts.compare))

    def since():
        graphs = sum(record.message.startswith("Compiling") for record in caplog.records)
        counts = graphs, compare.call_count
        caplog.clear(), compare.reset_mock()
        return counts

    return since


def llama(dtype=torch.float32, **changes):
    return tiny_model("llama", dtype, num_hidden_layers=1, **changes)


def start(model=None, config=None, quantize=None):
    """Its logits, once they are seen to be those of the same model uncompiled."""
    model = fw.optimize(model or llama(), OWN_ATTENTION | (config or {}), quantize)
    logits = model(tokens()).logits
    with model.forward.uncompiled(), without_providers():
        assert relative_error(logits, model(tokens()).logits) < 1e-5
    start.notes = [note.message for note in fw.report(model).notes if note.code == "not_stored"]
    return logits


@pytest.fixture(scope="module")
def first_start():
    return {}


@pytest.fixture
def before(first_start, uncompiled, work):
    """The logits of a start whose entries are in the cache. Only the first test has to compile for that."""
    with torch.compiler.config.patch(cache_key_tag=""):
        llama()  # Dynamo guards Transformers' list of the classes that this process has built
        if first_start.get("classes") != list(_CAN_RECORD_REGISTRY):
            first_start["classes"] = list(_CAN_RECORD_REGISTRY)
            first_start["logits"] = start()
            first_start["files"] = {path.name: path.read_bytes() for path in cache_folder().glob("*/*")}
        (folder := cache_folder() / "compiled").mkdir(0o700, exist_ok=True)
        for name, content in first_start["files"].items():
            write_atomically(folder / name, content, private=True)
        work()
        yield first_start["logits"]


def entries():
    return [path for path in (cache_folder() / "compiled").iterdir() if path.suffix != ".json"]


def test_the_next_start_traces_and_checks_nothing(uncompiled, work, tmp_path):
    first = start()
    assert work() == (1, 1) and start.notes == []
    with torch._dynamo.config.patch(debug_dir_root=str(tmp_path), recompile_limit=63):  # as in another folder
        assert torch.equal(start(), first) and work() == (0, 0)


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


def with_attribute(model):
    model.model.layers[0].self_attn.scaling = 3.0
    return model


def with_hook(model):
    model.model.norm.register_forward_hook(lambda _, __, out: 2 * out)
    return model


def patch(owner, name, change):
    return lambda: mock.patch.object(owner, name, change(getattr(owner, name)))


NOTHING = contextlib.nullcontext
# What is patched, and the arguments of `start`.
NEW_RESULT = {
    "a layer's code": (patch(modeling_llama.LlamaMLP, "forward", doubled), dict),
    "a function that it calls": (patch(modeling_llama, "rotate_half", doubled), dict),
    "a layer of torch": (patch(torch.nn.Embedding, "forward", doubled), dict),
    "a function of torch": (patch(torch.nn.functional, "silu", lambda _: torch.nn.functional.relu), dict),
    "the configuration": (NOTHING, lambda: {"model": llama(rms_norm_eps=0.5)}),
    "an attribute": (NOTHING, lambda: {"model": with_attribute(llama())}),
    "a hook": (NOTHING, lambda: {"model": with_hook(llama())}),
    "the dtype": (NOTHING, lambda: {"model": llama(torch.bfloat16)}),
    "the weight format": (NOTHING, lambda: {"quantize": "fp8"}),
}
SAME_RESULT = {
    "our source": (lambda: mock.patch("fusewright.compiler.fingerprint._source_digest", lambda: "new"), dict),
    "our settings": (NOTHING, lambda: {"config": {"fuse_act": False}}),
    "the GPU": (
        lambda: mock.patch("fusewright.compiler.fingerprint.targets_in_use", lambda: [named_target("b200")]),
        dict,
    ),
    "torch": (patch(torch, "__version__", lambda own: type(own)(f"{own}.1")), dict),
    "transformers": (lambda: mock.patch.dict(vars(sys.modules["transformers"]), __version__="5.99"), dict),
    "triton": (patch(triton, "__version__", lambda own: f"{own}.1"), dict),
    "Inductor's settings": (lambda: torch._inductor.config.patch(emulate_precision_casts=True), dict),
    "Dynamo's settings": (lambda: torch._dynamo.config.patch(capture_scalar_outputs=True), dict),
}
NOT_CHECKED = ("a hook", "a function of torch", "Inductor's settings", "Dynamo's settings")


@pytest.mark.parametrize("part", NEW_RESULT | SAME_RESULT)
def test_a_change_of_one_part_of_the_key_compiles_anew(part, before, work):
    patched, arguments = (NEW_RESULT | SAME_RESULT)[part]
    with patched():
        after = start(**arguments())
    graphs, checks = work()
    assert graphs == 1 and torch.equal(after.float(), before) == (part in SAME_RESULT)
    assert checks == (part not in NOT_CHECKED)
    assert torch.equal(start(), before) and work() == (0, 0)


def test_other_weights_share_the_graph_but_not_the_verdict(before, work):
    model = llama()
    model.lm_head.weight *= 2
    assert torch.equal(start(model), 2 * before) and work() == (0, 1)


@pytest.mark.parametrize("part", ["an attribute", "a function"])
def test_a_loaded_call_notices_what_a_traced_one_does(part, before, work, monkeypatch):
    model, _ = fw.optimize(llama(), OWN_ATTENTION), work()
    assert torch.equal(model(tokens()).logits, before)
    assert model(tokens(1, 11)).logits.shape[1] == 11 and work()[0] == 0
    if part == "an attribute":
        with_attribute(model)
    else:
        monkeypatch.setattr(modeling_llama, "rotate_half", torch.zeros_like)
    after = model(tokens()).logits
    assert work()[0] == 1 and not torch.equal(after, before)
    changed = with_attribute(llama()) if part == "an attribute" else llama()
    assert torch.equal(after, start(changed, {"compile_cache_mib": 0}))


def test_a_loaded_call_keeps_no_input_and_yields_to_torch_s_stance(before, work):
    model, ids, _ = fw.optimize(llama(), OWN_ATTENTION), tokens(), work()
    memory = StorageWeakRef(ids.untyped_storage())
    model(ids)
    del ids
    gc.collect()
    assert memory.expired() and work()[0] == 0 and fw.report(model).notes == []
    with torch.compiler.set_stance("force_eager"):
        model(tokens())
    assert "ran a call uncompiled" in str(fw.report(model))


def test_a_failed_check_is_remembered_with_its_warning(work):
    fault = verdicts.Reason("check_failed", "it is 9% off")
    verdicts.compare.return_value = fault
    for checks in (2, 0):
        with pytest.warns(fw.FusionWarning, match="it is 9% off"):
            fw.optimize(llama(), OWN_ATTENTION)
        assert work()[1] == checks


DAMAGE = {
    "half-written": lambda path: path.write_bytes(path.read_bytes()[:-100]),
    "a flipped bit": lambda path: path.write_bytes(path.read_bytes().replace(b"rsqrt", b"rsqru")),
    "another format": lambda path: path.write_bytes(path.read_bytes().replace(b"wright 1", b"wright 2", 1)),
    "writable by others": lambda path: path.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_an_entry_that_cannot_be_trusted_is_rebuilt(damage, before, work):
    DAMAGE[damage](*entries())
    for compiles in (1, 0):
        assert torch.equal(start(), before) and work()[0] == compiles


def test_an_entry_that_does_not_load_is_rebuilt_and_reported(before, work):
    with mock.patch("pickle.loads", side_effect=ImportError("it has moved")):
        assert torch.equal(start(), before) and work()[0] == 1
    assert start.notes == ["prefill is compiled again, since it did not load: it has moved"]


def test_an_entry_that_does_not_load_hides_no_other(before, work):
    for name in ("0", "z"):
        DiskCache(1).write(entries()[0].stem, name, b"no pickle")
    assert torch.equal(start(), before) and work() == (0, 0) and start.notes == []


def test_a_function_that_dynamo_does_not_look_into_is_not_stored(uncompiled):
    model = llama()
    hidden = torch.compiler.allow_in_graph(lambda x: 2 * x)
    model.model.norm.register_forward_hook(lambda _, __, out: hidden(out))
    start(model)
    assert entries() == [] and "is not kept for the next start: Unsupported call_function" in start.notes[0]


def test_a_read_only_folder_serves_what_it_has(before, work):
    refuse = mock.Mock(side_effect=OSError(30, "Read-only file system"))
    with mock.patch("os.utime", refuse), mock.patch("pathlib.Path.touch", refuse):
        assert torch.equal(start(), before) and work() == (0, 0)
        start(llama(rms_norm_eps=0.5))
    assert work() == (1, 1) and "Read-only file system" in start.notes[0]


@pytest.mark.parametrize("setting", [{"compile_cache_mib": 0}, {"dump": "dump"}])
def test_the_cache_can_be_off(setting, uncompiled, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start(config=setting)
    assert not (cache_folder() / "compiled").exists() and start.notes == []


def test_a_private_name_that_has_moved_turns_only_the_cache_off(uncompiled, monkeypatch):
    for name in ("compat.precompile", "hf.warm_start"):
        monkeypatch.delitem(sys.modules, f"fusewright.{name}", raising=False)
        monkeypatch.delattr(f"fusewright.{name}", raising=False)
    monkeypatch.delattr("torch._inductor.codecache.compiled_fx_graph_hash")
    start()
    assert "cannot import name 'compiled_fx_graph_hash'" in start.notes[0]


def as_stored(report):
    return replace(report, graphs=[replace(graph, cached=True) for graph in report.graphs])


def twice(build, work, quantize=None, config=FAST_KERNELS):
    results = []
    for _ in range(2):
        model = fw.optimize(build(), config, quantize)
        logits = [generated_logits(model, inputs) for inputs in ({"input_ids": tokens()}, left_padded())]
        results.append((logits, fw.report(model), work()))
    (cold, report, _), (warm, replayed, counts) = results
    assert [note for note in report.notes if note.code == "not_stored"] == []
    assert counts == (0, 0) and all(map(torch.equal, cold, warm))
    assert as_stored(replayed) == as_stored(report)


def test_functions_with_globals_of_their_own_start_warm(uncompiled, work):
    """A recurrent layer's `forward` has them, and so has a named tuple among the experts' operands."""
    prompt = torch.cat([tokens()] * 2)
    for counts in ((1, 3), (0, 0)):
        model = fw.optimize(tiny_model("qwen3_5_moe_text"), FAST_KERNELS)
        logits = model(prompt, use_cache=False).logits
        assert work() == counts
    assert relative_error(logits, model.forward.__uncompiled__(prompt, use_cache=False).logits) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES | MODERN)
def test_every_family_starts_warm(family, work):
    twice(lambda: tiny_model(family), work)


@pytest.mark.parametrize(
    ("family", "quantize"), [slow("qwen3", "fp8"), slow("qwen3_moe", "fp8"), slow("qwen3", "int4")]
)
def test_deep_quantized_models_start_warm_under_cuda_graphs(family, quantize, work, graphs):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32}
    twice(lambda: deep_model(family, 7, **sizes), work, quantize, replace(FAST_KERNELS, kv_cache_dtype="fp8"))


@pytest.mark.slow
@pytest.mark.parametrize("way", ["drafts", "batches"])
def test_speculation_and_continuous_batching_start_warm(way, work, monkeypatch):
    if way == "batches" and not IS_KNOWN_ENGINE:
        pytest.skip("needs a newer Transformers")
    runs = []
    for _ in range(2):
        vary_drafts(monkeypatch, (3,))
        model = fw.optimize(llama(), FAST_KERNELS)
        if way == "drafts":
            answer = model.generate(
                tokens().repeat(1, 3), max_new_tokens=9, prompt_lookup_num_tokens=3
            ).tolist()
        else:
            settings = GenerationConfig(do_sample=False, max_new_tokens=4, eos_token_id=-1)
            sizes = ContinuousBatchingConfig(page_size=4, num_blocks=32, max_batch_tokens=16)
            answer = [
                own.generated_tokens
                for own in model.generate_batch(tokens(2).tolist(), settings, sizes).values()
            ]
        runs.append((answer, work(), fw.report(model)))
    (cold, _, report), (warm, counts, _) = runs
    assert report.notes == [] and {"verify", "paged_prefill"} & {graph.name for graph in report.graphs}
    assert cold == warm and counts == (0, 0)


PROGRAM = """
import json, sys, torch, fusewright as fw
from tests.support.graphs import FAST_KERNELS
from tests.support.models import tiny_model, tokens
if sys.argv[1] == "warm":
    import fusewright.hf.verdicts
    torch.compile = fusewright.hf.verdicts.compare = None
model = fw.optimize(tiny_model(num_hidden_layers=1), FAST_KERNELS)
logits = model.generate(tokens(), max_new_tokens=1, return_dict_in_generate=True, output_logits=True).logits
print(json.dumps([logits[0].tolist(), fw.report(model).to_dict()]))
"""


def test_a_second_process_runs_what_the_first_has_compiled():
    runs = []
    for seed, kind in enumerate(("cold", "warm")):
        environment = os.environ | {"PYTHONHASHSEED": str(seed)}
        done = subprocess.run([sys.executable, "-c", PROGRAM, kind], env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        logits, report = json.loads(done.stdout)
        runs.append((logits, fw.Report.from_dict(report)))
    (cold, report), (warm, replayed) = runs
    assert cold == warm and replayed == as_stored(report)
    assert (
        relative_error(
            torch.tensor(warm, device=DEVICE), tiny_model(num_hidden_layers=1)(tokens()).logits[:, -1]
        )
        < 0.05
    )
    assert sum(site.status == "fused" and site.graph == "prefill" for site in replayed.sites) > 8
