import json
import sys
from dataclasses import replace

import pytest
import torch

from fusewright.cli.main import main
from fusewright.ops import OPS
from fusewright.ops.row.spec import Norm, RowSpec
from fusewright.providers.aiter import AiterProvider
from fusewright.providers.triton import TritonProvider
from fusewright.reporting.site import Reason
from fusewright.tools.doctor.examine import all_examples, examine
from tests.support.aiter import MODULES, StandIn, forget_installation
from tests.support.environment import DEVICE
from tests.support.kernels import ALL_KERNELS, launched_kernels
from tests.support.targets import TARGETS

pytestmark = pytest.mark.usefixtures("without_cpp")


@pytest.fixture
def doctor(monkeypatch, capsys):
    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["fusewright", "doctor", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return call


@pytest.fixture
def without_triton(monkeypatch):
    """As on a CPU without the interpreter."""
    monkeypatch.setattr(TritonProvider, "unavailable", lambda *_: Reason("unavailable", "no GPU here"))


@pytest.fixture
def aiter(monkeypatch, tmp_path, without_triton):
    stand_in, declines = StandIn(monkeypatch, tmp_path), AiterProvider.declines
    monkeypatch.setattr(
        AiterProvider, "declines", lambda own, call: declines(own, replace(call, target=stand_in.target))
    )
    yield stand_in
    forget_installation()


def only(monkeypatch, *names):
    monkeypatch.setattr(
        "fusewright.tools.doctor.examine.all_examples",
        lambda *args, full: {name: all_examples(*args, full=full)[name] for name in ("add + norm", *names)},
    )


def with_status(found, status):
    return [(check["provider"], check["name"]) for check in found["checks"] if check["status"] == status]


def test_every_triton_kernel_runs_and_passes(doctor):
    """On a GPU this is the command as its user runs it."""
    with launched_kernels() as launched:
        code, out, _ = doctor("--json")
    found = json.loads(out)
    assert (code, found["format"], found["passed"]) == (0, 1, True), with_status(found, "failed")
    one_core = {"join_kernel", "short_kernel"} if DEVICE.type == "cpu" else set()  # which splits no keys
    unused = {"slots_kernel"} | one_core  # that one runs before AITER's experts
    unused |= set() if TARGETS[0].vendor == "nvidia" else {"mma_kernel", "fragments_kernel"}
    assert launched >= ALL_KERNELS - unused - ({"wide_kernel"} if TARGETS[0].arch != "sm_90" else set())
    assert found["versions"]["torch"] == torch.__version__
    assert [own["name"] for own in found["providers"]] == ["aiter", "triton", "reference"]
    timed = [check for check in found["checks"] if check["status"] == "passed" and check["seconds"]]
    assert len(timed) > 20
    exact = {check["name"] for check in timed if check["error"] == 0}
    assert exact == {"sample"}  # its results are tokens
    assert all(check["error"] < 0.1 and check["seconds"] > 0 for check in timed)


def test_the_cases_hold_every_op():
    cases = all_examples(torch.device("cpu"), torch.float8_e4m3fn, full=False)
    assert {example()[0].op for example in cases.values()} == set(OPS)


def test_a_cpu_passes_and_is_told_why_it_has_no_kernels(doctor, without_triton):
    code, out, _ = doctor("--device", "cpu")
    assert code == 0, out
    assert all(words in out for words in ("AITER needs an AMD GPU", "no GPU here", "torch.compile", " us"))
    assert "declined" not in out


def test_a_wrong_kernel_fails_the_command_and_the_rest_still_run(doctor, monkeypatch):

    def wrong(spec, *operands):
        return right(RowSpec(spec.dtype, Norm(1e-5)) if spec.parts == ("rms_norm",) else spec, *operands)

    only(monkeypatch, "norm", "route, softmax", "norm + rope")
    right = OPS["row"].launch
    monkeypatch.setitem(vars(OPS["row"]), "launch", wrong)
    monkeypatch.setitem(vars(OPS["route"]), "launch", lambda *_: 1 / 0)
    code, out, _ = doctor()
    assert code == 1
    assert [line.split("FAILED: ")[1][:24] for line in out.splitlines() if "FAILED" in line] == [
        "out has a wrong value in",
        "it raised 'division by z",
    ]
    assert "3 passed, 2 failed" in out


def test_a_definition_that_is_wrong_here_is_not_taken_as_the_truth(monkeypatch, without_triton):
    only(monkeypatch)
    right = Norm.reference
    monkeypatch.setattr(Norm, "reference", lambda norm, x, w: right(norm, x, w) * (1 + x.itemsize / 64))
    found = examine(torch.device("cpu"))
    assert not found["passed"]
    assert "torch's own out is off" in found["checks"][0]["reason"]


@pytest.mark.skipif(DEVICE.type != "cpu", reason="the stand-in cannot be captured in a CUDA graph")
def test_every_entry_point_of_aiter_runs(aiter):
    found = examine(DEVICE)
    assert found["passed"], with_status(found, "failed")
    functions = {own.__name__ for members in MODULES.values() for own in members if not isinstance(own, type)}
    assert set(aiter.calls) == functions
    assert ("aiter", "all-reduce + add + norm, one shot") in with_status(found, "declined")


def test_a_device_that_is_not_there_is_a_clear_error(doctor):
    code, _, error = doctor("--device", "cuda:99")
    assert (code, error.startswith("error: cannot use device 'cuda:99'")) == (2, True)
