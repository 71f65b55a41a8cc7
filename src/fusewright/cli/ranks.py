"""Commands that run on several ranks. torchrun starts them."""

import contextlib
import os
import sys
from collections.abc import Iterator
from datetime import timedelta
from typing import Annotated

import typer

from fusewright.cli.options import progress
from fusewright.errors import ConfigError

Ranks = Annotated[
    int | None,
    typer.Option("--tp", min=1, help="Tensor-parallel ranks. Under torchrun, all that it started."),
]


@contextlib.contextmanager
def on_ranks(wanted: int | None, timeout: float) -> Iterator[int]:
    """Gives the number of ranks. Only rank 0 prints, unless another fails. Without torchrun, becomes it."""
    started = torchrun_ranks()
    if started and wanted not in (None, started):
        raise ConfigError(f"--tp is {wanted}, but torchrun has started {started} ranks")
    if (started or wanted or 1) == 1:
        yield 1
        return
    import torch
    import torch.distributed as dist

    gpus, here = torch.cuda.device_count(), int(os.environ.get("LOCAL_WORLD_SIZE", started or wanted or 1))
    if 0 < gpus < here:
        raise ConfigError(f"{here} ranks need as many GPUs, but torch sees {gpus}")
    if not started:
        torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [*torchrun, f"--nproc-per-node={wanted}", "-m", "fusewright", *sys.argv[1:]]
        os.execv(sys.executable, [sys.executable, *command])
    gpu = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpus else None
    if gpu:
        torch.cuda.set_device(gpu)
    dist.init_process_group("nccl" if gpu else "gloo", timeout=timedelta(seconds=timeout), device_id=gpu)
    with _silenced() if dist.get_rank() else contextlib.nullcontext():
        yield started
    torch.compiler.reset()  # NCCL waits for the CUDA graphs that recorded it
    dist.destroy_process_group()


def torchrun_ranks() -> int:
    """Zero without torchrun."""
    return int(os.environ.get("WORLD_SIZE", 0))


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    from transformers.utils import logging

    logging.disable_progress_bar()
    logging.set_verbosity_error()
    progress.quiet = True
    try:
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            yield
    finally:
        progress.quiet = False
