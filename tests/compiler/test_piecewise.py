import pytest
import torch
import torch.nn.functional as F

import fusewright as fw
from fusewright.compat import inductor
from fusewright.compiler.piecewise import cut
from fusewright.hf.caller import _compiles_piecewise
from tests.support.environment import DEVICE
from tests.support.marks import slow
from tests.support.models import FAMILIES, deep_model, generated_logits, in_fp32, left_padded, tokens
from tests.support.numerics import relative_error

DEPTH = 5


@pytest.fixture
def compiled(without_cpp, monkeypatch):
    """The graphs that reach Inductor."""
    graphs, compile_graph = [], inductor.compile_graph
    monkeypatch.setattr(inductor, "compile_graph", lambda *a: (graphs.append(a[0]), compile_graph(*a))[1])
    return graphs


def piecewise(function):
    backend = fw.Backend()
    return backend, torch.compile(
        function,
        backend=lambda *graph: backend.compile("graph", *graph, {}, piecewise=True).code,
        fullgraph=True,
    )


def attend(x):
    return F.scaled_dot_product_attention(x, x, x)


def rows(length=3):
    return torch.randn(1, 1, length, 8, device=DEVICE)


def test_layers_with_other_constants_or_shapes_are_compiled_apart(compiled):
    def model(x, weights):
        x = x.sin()
        for index, weight in enumerate(weights):
            x = attend(x * weight * (0.5 if index == 4 else 1.0))
        return x + 1

    weights = [torch.randn(1 if index == 6 else 8, device=DEVICE) for index in range(10)]
    x = rows()
    torch.testing.assert_close(piecewise(model)[1](x, weights), model(x, weights))
    assert len(compiled) == 5


@pytest.mark.parametrize("read_first", [False, True])
def test_a_counter_moves_ahead_but_never_past_its_reader(compiled, read_first):
    def model(x, counters):
        for counter in counters:
            x = x * counter if read_first else x
            places = torch.arange(8, device=x.device) + counter
            counter.add_(1)
            x = attend(x.sin() * places)
        return x + 1

    ours, theirs = ([torch.tensor(index, device=DEVICE) for index in range(DEPTH)] for _ in range(2))
    function, x = piecewise(model)[1], rows()
    for _ in range(2):
        torch.testing.assert_close(function(x, ours), model(x, theirs))
    assert ours == theirs
    assert compiled[0].code.count(".add_(") == (1 if read_first else DEPTH)


def test_sizes_still_vary_and_a_size_of_one_piece_reaches_the_next(compiled):
    def model(x):
        count = (x.repeat(1, 1, 2, 1) + 1).shape[2]
        for _ in range(DEPTH):
            x = attend(x / count)
        return x + 1, x.shape[2] * 3

    function, first = piecewise(model)[1], rows()
    torch._dynamo.mark_dynamic(first, 2)
    for x in (first, rows(9)):
        torch.testing.assert_close(function(x), model(x))
    assert len(compiled) == 3


@pytest.mark.parametrize(
    ("settings", "cut"),
    [({}, False), ({"compile_layers_once": True}, True), ({"providers": "reference"}, True)],
)
def test_on_a_cpu_layers_are_cut_only_on_request(settings, cut):
    assert _compiles_piecewise(fw.Config(**settings), [torch.ones(1), 3]) == cut


def _under_autocast(x, _):
    with torch.autocast(x.device.type, torch.bfloat16):
        for _ in range(DEPTH):
            x = attend(x @ x.mT @ x)
    return x


def _with_gradients(x, _):
    with torch.enable_grad():
        for _ in range(DEPTH):
            x = attend(x)
    return x


def _writing_to_aliases(x, stores):
    for store in stores:
        x = attend(x + store[0].add_(1) + store[1])
    return x


def _writing_to_a_transpose(x, _):
    for _ in range(DEPTH):
        scores = (x.mT @ x).mT.tril_()
        x = attend(x) @ scores
    return x


def _all_different(x, _):
    for index in range(DEPTH):
        x = attend(x + index)
    return x


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (_under_autocast, "spans its layers"),
        (_with_gradients, "changes a setting"),
        (_writing_to_aliases, "share their memory"),
        (_writing_to_a_transpose, "written in place"),
        (_all_different, "its layers differ"),
    ],
)
def test_a_graph_that_cannot_be_cut_is_compiled_whole_and_says_why(compiled, model, why):
    def stores():
        return [(store[:], store[:]) for store in (torch.zeros(8, device=DEVICE) for _ in range(DEPTH))]

    backend, function = piecewise(model)
    x = rows() / 4
    torch.testing.assert_close(function(x, stores()), model(x, stores()))
    assert len(compiled) == 1
    assert [why in note.message for note in backend.report.notes] == [True]


KINDS = {"llama4_text": 7}  # of subgraph, since its masks, RoPE and experts each have a period of their own


@pytest.mark.parametrize(
    ("family", "depth", "steps", "quantize"),
    [("llama", DEPTH, 1, None), slow("qwen3", 6, 3, "fp8")]
    + [pytest.param(own, 2 * KINDS.get(own, 5), 3, None, marks=pytest.mark.slow) for own in FAMILIES],
)
def test_a_deep_model_has_the_sites_and_results_of_its_whole_graph(compiled, family, depth, steps, quantize):
    def run(once):
        config = fw.Config(providers="reference" if DEVICE.type == "cpu" else None, compile_layers_once=once)
        model = fw.optimize(deep_model(family, depth), config, quantize)
        compiled.clear()
        error = relative_error(generated_logits(model, inputs, steps), truth)
        return error, fw.report(model), len(compiled) / len(fw.report(model).graphs)

    inputs = left_padded(1 if steps == 1 else 2)  # one sequence has no padding
    truth = generated_logits(in_fp32(deep_model(family, depth)), inputs, steps)
    (error, report, graphs), (whole_error, whole_report, whole_graphs) = run(True), run(False)
    assert (whole_graphs, report.notes) == (1, whole_report.notes)
    assert 3 <= graphs <= KINDS.get(family, 5)
    assert {site.id: site for site in report.sites} == {site.id: site for site in whole_report.sites}
    assert error <= 1.5 * whole_error


@pytest.mark.parametrize("mode", [slow(torch.inference_mode), slow(torch.no_grad)])
def test_a_cache_hit_reports_every_layer(mode):
    reports = []
    for _ in range(2):
        with mode():
            model = fw.optimize(deep_model("llama"), "providers=reference" if DEVICE.type == "cpu" else None)
            model(tokens(), use_cache=False)
        reports.append(fw.report(model))
    assert [graph.cached for report in reports for graph in report.graphs] == [False, True]
    assert reports[0].sites == reports[1].sites
    assert f"model.layers.{DEPTH - 2}.input_layernorm" in {site.module for site in reports[1].sites}


def test_sizes_that_compiling_one_subgraph_finds_equal_still_reach_the_next():
    def layers(x, a, b):
        for other in [a] * 6 + [b] * 6:
            x = F.scaled_dot_product_attention(x, x, x) + other.shape[0]
        return x

    def backend(module, inputs):
        graph = cut(module)
        first, second = (item for item in inputs if isinstance(item, torch.SymInt))
        torch._check(first == second)
        return graph.joined({own: graph.extract(own, inputs)[0] for own in graph.originals.values()})

    x, a, b = torch.randn(1, 2, 3, 4), torch.ones(5), torch.ones(5)
    torch._dynamo.maybe_mark_dynamic(a, 0)
    torch._dynamo.maybe_mark_dynamic(b, 0)
    torch.testing.assert_close(torch.compile(layers, backend=backend)(x, a, b), layers(x, a, b))
