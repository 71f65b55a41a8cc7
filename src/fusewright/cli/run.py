"""`fusewright run`"""

import time
from typing import Annotated, Any

import typer

from fusewright.cli.options import (
    DtypeOption,
    Level,
    ModelName,
    Quantize,
    ReportFile,
    Settings,
    configuration,
    progress,
    stage,
)
from fusewright.cli.ranks import Ranks, is_first_rank, on_ranks, torchrun_ranks
from fusewright.errors import ModelError
from fusewright.reporting.report import save_report


def run(
    name: ModelName,
    prompt: Annotated[str, typer.Option(help="Goes through the model's chat template, if it has one.")],
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    quantize: Quantize = None,
    dtype: DtypeOption = "auto",
    tp: Ranks = None,
    level: Level = None,
    settings: Settings = None,
    report_file: ReportFile = None,
) -> None:
    """Load a model, optimize it and stream its answer."""
    config = configuration(level, settings)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    options = {"max_new_tokens": max_new_tokens, "num_beams": 1} | sampling
    if tp and tp > 1 and not torchrun_ranks():  # on the ranks, torchrun's traceback would bury the error
        from fusewright.hf.configs import check_shardable, load_config

        check_shardable(load_config(name), tp)
    with on_ranks(tp, config.collective_timeout) as ranks:
        with stage(f"Loading {name}"):
            from fusewright.hf.loading import load_model, load_tokenizer
            from fusewright.hf.optimize import optimize, report
            from fusewright.target import default_device

            model, tokenizer = load_model(name, default_device(), dtype, ranks), load_tokenizer(name)
        if ranks > 1:
            _share_seed()
        _answer(model, tokenizer, prompt, options, lambda: optimize(model, config, quantize))
        print(f"\n{report(model)}")
        if report_file and is_first_rank():
            save_report(report(model), report_file)
            progress.print(f"Wrote {report_file}")


def _answer(model: Any, tokenizer: Any, prompt: str, options: dict[str, Any], optimize: Any) -> None:
    from transformers import TextStreamer

    inputs = _encode(tokenizer, prompt).to(model.device)
    length = inputs["input_ids"].shape[1]
    with stage(f"Compiling for {model.device}"):
        optimize()
        for _ in range(2):  # a step is captured when it runs again
            model.generate(**inputs, **options, eos_token_id=None, stopping_criteria=[_after(length + 4)])
    began = time.perf_counter()
    output = model.generate(
        **inputs, **options, streamer=TextStreamer(tokenizer, True, skip_special_tokens=True)
    )
    elapsed, count = time.perf_counter() - began, output.shape[1] - length
    print(f"\n{count} tokens in {elapsed:.2f} s: {count / elapsed:.1f} tokens per second")


def _share_seed() -> None:
    """Every rank samples, and all must draw the same tokens."""
    import torch

    seed = [torch.seed()]
    torch.distributed.broadcast_object_list(seed, 0)
    torch.manual_seed(seed[0])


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
