"""`fusewright run`"""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from fusewright.cli.options import (
    Dtype,
    DtypeOption,
    Level,
    ModelName,
    Quantize,
    Settings,
    configuration,
    progress,
    stage,
)
from fusewright.errors import ModelError
from fusewright.files import write_atomically


def run(
    name: ModelName,
    prompt: Annotated[str, typer.Option(help="Goes through the model's chat template, if it has one.")],
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    quantize: Quantize = None,
    dtype: DtypeOption = Dtype.auto,
    level: Level = None,
    settings: Settings = None,
    report_file: Annotated[
        Path | None, typer.Option("--report", dir_okay=False, help="Write the report as JSON.")
    ] = None,
) -> None:
    """Load a model, optimise it and stream its answer."""
    config = configuration(level, settings)
    with stage(f"Loading {name}"):
        from transformers import TextStreamer

        from fusewright.models.loading import load_model, load_tokenizer
        from fusewright.models.optimize import optimize, report
        from fusewright.target import default_device

        model, tokenizer = load_model(name, default_device(), dtype.value), load_tokenizer(name)
    inputs = _encode(tokenizer, prompt).to(model.device)
    length = inputs["input_ids"].shape[1]
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "do_sample": temperature > 0, "num_beams": 1}
    options |= {"temperature": temperature} if temperature else {}
    with stage(f"Compiling for {model.device}"):
        optimize(model, config, quantize and quantize.value)
        model.generate(**inputs, **options, eos_token_id=None, stopping_criteria=[_after(length + 4)])
    began = time.perf_counter()
    output = model.generate(
        **inputs, **options, streamer=TextStreamer(tokenizer, True, skip_special_tokens=True)
    )
    elapsed, count = time.perf_counter() - began, output.shape[1] - length
    print(f"\n{count} tokens in {elapsed:.2f} s: {count / elapsed:.1f} tokens per second\n\n{report(model)}")
    if report_file:
        write_atomically(report_file, report(model).to_json() + "\n")
        progress.print(f"Wrote {report_file}")


def _encode(tokenizer: Any, prompt: str) -> Any:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    inputs.pop("token_type_ids", None)
    if inputs["input_ids"].numel() == 0:
        raise ModelError("the prompt holds no tokens")
    return inputs


def _after(length: int) -> Any:
    """Ends the warm-up early, while it keeps the real call's cache and so its CUDA graph."""
    return lambda ids, *_, **__: ids.new_full(ids.shape[:1], ids.shape[1] >= length).bool()
