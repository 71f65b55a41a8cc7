import subprocess
import sys

import torch

import fusewright as fw
from tests.support.graphs import FAST_KERNELS
from tests.support.models import tiny_model, tokens

WITHOUT_ANY = """
import types, torch
from fusewright.compat import private
private.pkgutil = types.SimpleNamespace(resolve_name=lambda path: __import__("has_moved"))
import fusewright as fw
from fusewright.compat import inductor
from tests.support.graphs import FAST_KERNELS, run_node_by_node
from tests.support.models import tiny_model, tokens

inductor.compile_graph = run_node_by_node
stock, model = (tiny_model("mixtral", torch.float32, num_hidden_layers=1) for _ in range(2))
fw.optimize(model, FAST_KERNELS)
assert torch.equal(*(own.generate(tokens(), max_new_tokens=1) for own in (stock, model)))
fused = {part for site in fw.report(model).sites if not site.reason for part in site.parts}
assert {"attention", "moe"} <= fused
print(fw.report(model))
"""


def test_without_any_private_import_a_model_is_still_optimized():
    done = subprocess.run([sys.executable, "-c", WITHOUT_ANY], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "without CUDA graphs (slower): this Transformers has no generation.utils.MULTI" in done.stdout


def test_a_step_of_generate_that_has_moved_leaves_the_loop_to_transformers(without_cpp, monkeypatch):
    monkeypatch.setattr("fusewright.compat.transformers._STEPS", ("_prefill", "_has_moved"))
    stock, model = (tiny_model("llama", torch.float32, num_hidden_layers=1) for _ in range(2))
    fw.optimize(model, FAST_KERNELS)
    assert torch.equal(*(own.generate(tokens(), max_new_tokens=1) for own in (stock, model)))
    assert "this Transformers has no _has_moved" in str(fw.report(model))
