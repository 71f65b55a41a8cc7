"""`fusewright doctor`"""

import contextlib
import json
import sys
from typing import Annotated

import typer

from fusewright.cli.options import AsJson, progress, stage


def doctor(
    device: Annotated[str | None, typer.Option(help="Such as cuda:1 or cpu. The default is the GPU.")] = None,
    as_json: AsJson = False,
) -> None:
    """Check every kernel against its definition on this machine. Attach the JSON to a bug report."""
    from fusewright.tools.doctor.examine import examine
    from fusewright.tools.doctor.machine import chosen_device
    from fusewright.tools.doctor.text import as_text

    chosen = chosen_device(device)
    with stage("Checking"), contextlib.redirect_stdout(sys.stderr):  # AITER prints as it builds
        found = examine(chosen, progress.print if chosen.type == "cuda" else lambda _: None)
    print(json.dumps(found, indent=2) if as_json else as_text(found))
    if not found["passed"]:
        raise typer.Exit(1)
