"""The options that several commands share."""

import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

import typer
from rich.console import Console
from rich.text import Text

from fusewright.config import Config

Dtype = Literal["auto", "bfloat16", "float16", "float32"]
ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A hub name or a folder.", show_default=False)
]
Level = Annotated[
    int | None, typer.Option("-O", "--level", min=0, max=3, help="0 fuses nothing; the default is 2.")
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--config", "--compilation-config", help="JSON, a JSON file or key=value. May be repeated."),
]
Quantize = Annotated[
    Literal["fp8", "int4"] | None, typer.Option(help="Quantize the linear layers. This is lossy.")
]
DtypeOption = Annotated[Dtype, typer.Option("--dtype", help="auto keeps the checkpoint's.")]
Tokens = Annotated[list[int] | None, typer.Option(min=1, help="A token count. May be repeated.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
ReportFile = Annotated[
    Path | None, typer.Option("--report", dir_okay=False, help="Write the report as JSON.")
]

# Progress and remarks go to stderr, so that stdout holds only the result.
progress = Console(stderr=True, highlight=False, markup=False, soft_wrap=True)

_DOTTED = re.compile(r"(--(pass[_-]|compilation[_-])?config|-cc)\.")


def configuration(level: int | None, settings: list[str] | None, **explicit: object) -> Config:
    given = {name: value for name, value in ({"level": level} | explicit).items() if value is not None}
    return Config.parse(*(settings or ()), given)


def with_dotted_settings(arguments: Sequence[str]) -> list[str]:
    """Rewrite vLLM's `-cc.pass_config.x=1` and `--pass_config.x 1` as `--config`."""
    rewritten, rest = [], iter(arguments)
    for argument in rest:
        if _DOTTED.match(argument):
            setting = argument.split(".", 1)[1]
            rewritten += ["--config", setting if "=" in setting else f"{setting}={next(rest, '')}"]
        else:
            rewritten.append(argument)
    return rewritten


class _Steps(logging.Handler):
    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        self._show(record.getMessage())


@contextlib.contextmanager
def stage(name: str) -> Iterator[None]:
    """Say what is going on, with a spinner on a terminal, and then how long it took."""
    began, log = time.perf_counter(), logging.getLogger("fusewright")
    if not progress.is_terminal:
        progress.print(f"{name} ...")
    with progress.status(Text(name)) as status:
        show = status.update if progress.is_terminal else progress.print
        log.addHandler(steps := _Steps(lambda step: show(Text(f"  {step}"))))
        log.setLevel(logging.INFO)
        try:
            yield
        finally:
            log.removeHandler(steps)
            log.setLevel(logging.NOTSET)
    progress.print(f"{name}: {time.perf_counter() - began:.1f} s")
