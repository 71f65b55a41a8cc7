"""The `fusewright` command."""

import gc
import os
import sys
import warnings
from typing import Annotated, Any

import typer

from fusewright import __version__
from fusewright.cli import bench, doctor, explain, run, serve, tune, verify
from fusewright.cli.options import progress, with_dotted_settings
from fusewright.compat.noise import silence_libraries
from fusewright.errors import (
    BenchmarkError,
    CollectiveError,
    ConfigError,
    FusionError,
    FusionWarning,
    ModelError,
    cause_of,
    first_line,
    is_out_of_memory,
)

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # Rich's help is slow to import, and cuts long options short
)
app.command()(run.run)
app.command()(serve.serve)
app.command()(explain.explain)
app.command()(explain.check)
app.command()(verify.verify)
app.command()(tune.tune)
app.command()(doctor.doctor)
app.add_typer(bench.app, name="bench")


@app.callback(invoke_without_command=True)
def overview(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    """Checked, explained kernel fusion for unmodified PyTorch language models."""
    if version:
        print(__version__)
        raise typer.Exit


def main() -> None:
    gc.set_threshold(50_000)  # tracing makes many objects, and each collection would walk all of torch's
    silence_libraries()
    show_others = warnings.showwarning

    def show(message: Any, category: type[Warning], *where: Any) -> None:
        if issubclass(category, FusionWarning):
            progress.print(f"warning: {message}")
        else:
            show_others(message, category, *where)

    try:
        with warnings.catch_warnings():
            warnings.showwarning = show  # type: ignore[assignment]
            app(with_dotted_settings(sys.argv[1:]), prog_name="fusewright")
    except Exception as error:
        if os.environ.get("FUSEWRIGHT_TRACEBACK"):
            raise
        progress.print(f"error: {_message(cause_of(error))}")
        sys.exit(2 if isinstance(error, ConfigError) else 1)


def _message(error: BaseException) -> str:
    if isinstance(error, ConfigError | ModelError | FusionError | BenchmarkError | CollectiveError | OSError):
        return first_line(error)
    if is_out_of_memory(error):
        return f"too little memory; try a smaller model, batch or length ({first_line(error)})"
    return f"{type(error).__name__}: {first_line(error)} (FUSEWRIGHT_TRACEBACK=1 shows where)"
