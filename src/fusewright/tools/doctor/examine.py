"""Runs every case on every provider that this machine has."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fusewright.compat.dispatch import tree_leaves
from fusewright.compiler.backend import Backend
from fusewright.compiler.check.direct import Expected, fault_in
from fusewright.config import BUILT_IN_PROVIDERS
from fusewright.dtypes import FP8_DTYPES, relative_error
from fusewright.errors import cause_of, first_line, is_out_of_memory
from fusewright.ops import OPS
from fusewright.ops.inputs import Example, Examples, Noise
from fusewright.ops.row.spec import Norm, RowSpec
from fusewright.ops.spec import Call, Spec
from fusewright.providers.base import Provider
from fusewright.providers.resolve import resolve_provider
from fusewright.target import detect_target
from fusewright.timing import per_call
from fusewright.tools.doctor.machine import describe_machine

FORMAT = 1
_TIMED_CALLS = 10
_ROUNDED, _QUANTIZED = 2**-6, 0.1  # how far a definition may be from fp64, without and with FP8 steps

Result = dict[str, Any]


def examine(device: torch.device, announce: Callable[[str], object] = lambda _: None) -> dict[str, Any]:
    """The stored format. `announce` gets each step's name first, since a bad kernel may end the process."""
    target, providers = detect_target(device), [resolve_provider(name) for name in BUILT_IN_PROVIDERS]
    absent = {provider.name: provider.unavailable(device) for provider in providers}
    *libraries, definitions = (provider for provider in providers if absent[provider.name] is None)
    cases = all_examples(device, getattr(torch, target.fp8_dtype or "float8_e4m3fn"), full=target.is_gpu)
    steps = [
        (name, provider.name, partial(_run_case, provider, example))
        for provider in libraries or [definitions]
        for name, example in cases.items()
    ]
    results = []
    with torch.no_grad(), torch.cuda.device(device if target.is_gpu else -1):
        for name, provider, step in [*steps, ("torch.compile", "default", partial(_compile, device))]:
            announce(f"{provider}: {name}")
            results.append({"name": name, "provider": provider} | _attempted(step))
    return {
        "format": FORMAT,
        **describe_machine(device),
        "providers": [
            {"name": name, "available": not reason, "reason": reason and reason.message}
            for name, reason in absent.items()
        ],
        "checks": results,
        "passed": all(result["status"] in ("passed", "declined") for result in results),
    }


def all_examples(device: torch.device, fp8: torch.dtype, *, full: bool) -> dict[str, Example]:
    """Together they reach every kernel of every built-in provider. Each starts from the same seed."""

    def seeded(example: Example) -> Any:
        make.noise = Noise(0)
        return example()

    make = Examples(device, fp8, full=full)
    found = [op.examples(make) for op in OPS.values() if op.examples]
    return {name: partial(seeded, example) for own in found for name, example in own.items()}


def _result(status: str, reason: str | None = None, **facts: Any) -> Result:
    return {"status": status, "reason": reason, "shape": None, "error": None, "seconds": None} | facts


def _attempted(step: Callable[[], Result]) -> Result:
    try:
        return step()
    except Exception as error:  # a driver, a compiler or a kernel may fail in any way
        cause = cause_of(error)
        return _result(
            "unchecked" if is_out_of_memory(cause) else "failed", f"it raised {first_line(cause)!r}"
        )


def _run_case(provider: Provider, example: Example) -> Result:
    spec, operands = example()
    call, shape = Call(spec, operands, detect_target(operands[0].device)), list(operands[0].shape)
    if reason := provider.declines(call):
        return _result("declined", reason.message)
    rehearses = spec.op == "all_reduce"
    if rehearses and provider.name == "aiter":
        return _result(
            "declined", "its all-reduce needs several ranks, on which fusewright.ops.connect tests it"
        )
    op, expected = provider.emit(call), Expected.of(spec, operands)
    if fault := _wrong_definition(spec, expected) or fault_in(op, spec, operands, expected):
        return _result("failed", fault, shape=shape)
    run = partial(op, *operands, spec.encode())
    began = time.perf_counter()
    outputs = tree_leaves(run())
    taken = time.perf_counter() - began
    if call.target.is_gpu and not rehearses:
        taken = per_call(lambda _: run(), range(_TIMED_CALLS))
    error = max(map(relative_error, outputs, expected.exact))
    return _result("passed", shape=shape, error=error, seconds=None if rehearses else taken)


def _wrong_definition(spec: Spec, expected: Expected) -> str | None:
    """A kernel is judged by the definition's error, so that must be small itself."""
    quantizes = "quant" in spec.parts or getattr(spec, "format", None) == "w8a8"
    quantizes |= any(tensor.dtype in FP8_DTYPES for tensor in expected.defined)
    for name, defined, exact in zip(spec.outputs, *expected, strict=True):
        if not (error := relative_error(defined, exact)) <= (_QUANTIZED if quantizes else _ROUNDED):
            return f"torch's own {name} is off by {error:.2g} of its fp64 result"
    return None


def _compile(device: torch.device) -> Result:
    """One norm, all the way through the pass and Inductor."""
    spec, backend = RowSpec(torch.bfloat16, Norm(1e-6, sum_rounding=torch.bfloat16)), Backend()
    _, operands = all_examples(device, torch.float8_e4m3fn, full=False)["add + norm"]()
    (actual,) = torch.compile(lambda *given: spec.reference(*given), backend=backend, dynamic=False)(
        *operands
    )
    error, wanted = relative_error(actual, spec.reference(*operands)[0]), ("delegated", "fused")
    sites = backend.report.sites
    if [site.status for site in sites] != [wanted[detect_target(device).is_gpu]]:
        return _result("failed", str(sites[0].reason) if sites else "the pass did not find the norm")
    if not error <= _ROUNDED:
        return _result("failed", f"the compiled norm is off by {error:.2g}")
    return _result("passed", shape=list(actual.shape), error=error)
