"""Runs `fusewright bench` commands, or engines, in many processes on one GPU.

Compiling takes nearly all of a benchmark's time, and overlaps. While one process measures, all others are
stopped. Inductor's own tuning takes turns too, so that the peer is tuned as well as it would be alone.
"""

import contextlib
import importlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

FORMAT = 1  # of every file of stored results
_DRAIN = 0.15  # seconds for the kernels that stopped processes had already queued


@dataclass(frozen=True)
class Case:
    name: str
    command: str  # the arguments of `fusewright bench`, or of `module`
    gib: int  # of the GPU's memory, at its peak
    compilers: int = 1  # processes that build Inductor's kernels
    module: str | None = None  # whose `work` takes the command
    loading_gib: int = 0  # a higher peak, until it makes the file `loaded`


Results = dict[str, dict[str, Any]]  # by the case's name, in the cases' order


@dataclass(frozen=True)
class Comparison:
    """Cases whose figures stand beside each other, and so are stored together or not at all."""

    cases: Sequence[Case]
    store: Callable[[str, Results], None]  # is given the GPU's name


def run_cases(cases: Sequence[Case], gib: int, seconds: float) -> Iterator[tuple[Case, dict[str, Any]]]:
    """Each case's JSON as it ends, or else its `error`. Cases start in order, as memory allows."""
    waiting, running, deadline = list(cases), dict[Case, subprocess.Popen[str]](), time.monotonic() + seconds
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            while (waiting or running) and time.monotonic() < deadline:
                for case in list(waiting):
                    if not running or _fits_beside(case, running, gib, folder):
                        waiting.remove(case)
                        running[case] = _start(case, folder)
                time.sleep(0.5)
                for case in [case for case, process in running.items() if process.poll() is not None]:
                    process = running.pop(case)
                    _end(process)
                    (folder / f"{process.pid}.pid").unlink()
                    with FileLock(folder / "lock"):  # it may have died while it measured
                        _signal_others(folder, signal.SIGCONT)
                    output, failed = folder / case.name / "result.json", process.returncode != 0
                    yield case, {"error": "it failed"} if failed else json.loads(output.read_text())
        finally:
            for process in running.values():
                _end(process)
    yield from ((case, {"error": "time ran out"}) for case in (*running, *waiting))


def run_comparisons(comparisons: Sequence[Comparison], seconds: float = 3600) -> None:
    """Stores each as soon as its cases have ended. Exits if there is no GPU, or at the end if any failed."""
    import torch

    if not torch.cuda.is_available():
        sys.exit("measuring needs a GPU, and torch sees none")
    gpu, began = torch.cuda.get_device_properties(0), time.monotonic()
    owners = {case: comparison for comparison in comparisons for case in comparison.cases}
    results, failures = dict[Case, dict[str, Any]](), list[str]()
    for case, result in run_cases(list(owners), gpu.total_memory // 2**30, seconds):
        if "error" in result:
            failures.append(f"{case.name}: {result['error']}")
            continue
        print(f"{case.name}: done after {time.monotonic() - began:.0f} s", file=sys.stderr, flush=True)
        results[case], comparison = result, owners[case]
        if all(own in results for own in comparison.cases):
            comparison.store(gpu.name, {own.name: results[own] for own in comparison.cases})
    if failures:
        sys.exit("\n".join([*failures, "these, and what they are compared with, keep their stored figures"]))


def write_results(path: Path, **fields: Any) -> None:
    from fusewright.files import write_atomically

    write_atomically(path, json.dumps({"format": FORMAT} | fields, indent=1) + "\n")


def _end(process: subprocess.Popen[str]) -> None:
    """With the processes that it has started, which may hold memory on the GPU."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _fits_beside(case: Case, running: Collection[Case], gib: int, folder: Path) -> bool:
    together = [case, *running]
    claims = (
        one.gib if (folder / one.name / "loaded").exists() else max(one.gib, one.loading_gib)
        for one in together
    )
    return sum(claims) <= gib and len(together) <= len(os.sched_getaffinity(0))


def _start(case: Case, folder: Path) -> subprocess.Popen[str]:
    own = folder / case.name
    own.mkdir()
    settings = {
        "OMP_NUM_THREADS": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": str(case.compilers),
        "COLUMNS": "200",
    }
    command = [sys.executable, "-m", __name__, str(own), case.module or "bench", *shlex.split(case.command)]
    with FileLock(folder / "lock"):  # a process must not start beside a measurement
        process = subprocess.Popen(
            command,
            env=os.environ | settings,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        )
        (folder / f"{process.pid}.pid").touch()
    threading.Thread(target=_relay, args=(case.name, process.stderr), daemon=True).start()
    return process


def _relay(name: str, lines: Iterator[str]) -> None:
    for line in lines:
        print(f"{name}: {line}", end="", file=sys.stderr, flush=True)


def _signal_others(folder: Path, number: int) -> None:
    for pid in {int(path.stem) for path in folder.glob("*.pid")} - {os.getpid()}:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, number)


def _work(own: Path, kind: str, arguments: list[str]) -> None:
    from torch._inductor.async_compile import AsyncCompile
    from torch._inductor.runtime.benchmarking import benchmarker

    from fusewright import timing

    AsyncCompile.use_process_pool()  # starts it; until it is up, a GEMM's candidates compile in one process
    lock = FileLock(own.parent / "lock", thread_local=False)  # an engine tunes in a thread of its own

    def in_turn(measure: Callable[..., Any], alone: bool) -> Callable[..., Any]:
        def measured(*args: Any, **kwargs: Any) -> Any:
            with lock, contextlib.ExitStack() as stack:
                if alone:
                    stack.callback(_signal_others, own.parent, signal.SIGCONT)
                    _signal_others(own.parent, signal.SIGSTOP)
                    time.sleep(_DRAIN)
                return measure(*args, **kwargs)

        return measured

    timing.seconds, timing.wall_seconds = (
        in_turn(own, True) for own in (timing.seconds, timing.wall_seconds)
    )
    tune = in_turn(benchmarker.benchmark_gpu, False)

    def loaded_then_tuned(kernel: Callable[[], Any], **options: Any) -> Any:
        kernel()  # its first launch may compile, which need not hold up the others
        return tune(kernel, **options)

    benchmarker.benchmark_gpu = loaded_then_tuned
    if kind != "bench":
        importlib.import_module(kind).work(own, *arguments)
        os._exit(0)  # an ordinary exit waits for vLLM's engine process
    from fusewright.cli.main import main

    sys.argv[1:] = ["bench", *arguments, "--output", str(own / "result.json")]
    main()


if __name__ == "__main__":
    _work(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
