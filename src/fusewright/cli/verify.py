"""`fusewright verify`"""

import contextlib
import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from fusewright.cli.options import (
    AsJson,
    DtypeOption,
    Level,
    ModelName,
    Quantize,
    Settings,
    configuration,
    stage,
)
from fusewright.errors import ConfigError


def verify(
    name: ModelName,
    text: Annotated[
        Path | None, typer.Option(exists=True, dir_okay=False, help="A text or JSONL file, for the sample.")
    ] = None,
    tokens: Annotated[int, typer.Option(min=32, max=4096, help="How much of the text to use.")] = 512,
    decode_steps: Annotated[int, typer.Option(min=1, help="In each window of 128 tokens.")] = 32,
    quantize: Quantize = None,
    dtype: DtypeOption = "auto",
    level: Level = None,
    settings: Settings = None,
    tasks: Annotated[str | None, typer.Option(help="Also score both models on these lm-eval tasks.")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="The most problems of each task.")] = None,
    task_folder: Annotated[
        Path | None, typer.Option(exists=True, file_okay=False, help="Further lm-eval task definitions.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Compare the optimized model with the unmodified one. If it is worse, find the fusion at fault."""
    config = configuration(level, settings)
    names = [task.strip() for task in (tasks or "").split(",") if task.strip()]
    if not names and (limit or task_folder):
        raise ConfigError("--limit and --task-folder need --tasks")
    with stage(f"Loading {name}"):
        from fusewright import verify as verifying
        from fusewright.hf.loading import load_model, load_tokenizer
        from fusewright.hf.optimize import optimize
        from fusewright.target import default_device
        from fusewright.verify.tasks import Tasks, side_by_side

        passages, tokenizer = verifying.read_passages(text), load_tokenizer(name)
        windows = verifying.token_windows(tokenizer, passages, tokens)
        harness = Tasks(names, limit, task_folder) if names else None

    def load() -> Any:
        return load_model(name, default_device(), dtype)

    result = verifying.verify(load, windows, config, quantize, decode_steps=decode_steps, stage=stage)
    if not as_json:
        print(result, flush=True)
    scores = {}
    if harness:
        makers = {"unmodified": load, "optimised": lambda: optimize(load(), config, quantize)}
        for label, make in makers.items():
            with stage(f"Scoring the {label} model"), contextlib.redirect_stdout(sys.stderr):
                scores[label] = harness.score(make(), tokenizer)
    if as_json:
        loose = json.dumps(result.to_dict() | {"tasks": scores}, default=asdict)
        print(json.dumps(json.loads(loose, parse_constant=lambda _: None), indent=2))  # JSON has no NaN
    elif scores:
        print(f"\n{side_by_side(scores)}")
    raise typer.Exit(0 if result.passed else 1)
