"""`fusewright run`"""

import threading
from dataclasses import replace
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
from fusewright.config import Config
from fusewright.errors import ModelError
from fusewright.reporting.report import save_report

_LOOKUP, _LOOKUP_TOKENS = "lookup", 15


def run(
    name: ModelName,
    prompt: Annotated[
        str | None,
        typer.Option(
            help="Goes through the model's chat template, if it has one. Without it, each line of input does."
        ),
    ] = None,
    draft: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL|lookup", help="Speculate with a smaller model, or with repeats of earlier text."
        ),
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    quantize: Quantize = None,
    dtype: DtypeOption = "auto",
    tp: Ranks = None,
    level: Level = None,
    settings: Settings = None,
    report_file: ReportFile = None,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="Also print the whole report.")] = False,
) -> None:
    """Load a model, optimize it and stream its answer, or chat with it."""
    config = configuration(level, settings)
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    options: dict[str, Any] = {"max_new_tokens": max_new_tokens, "num_beams": 1} | sampling
    if tp and tp > 1 and not torchrun_ranks():  # on the ranks, torchrun's traceback would bury the error
        from fusewright.hf.configs import check_shardable, load_config

        check_shardable(load_config(name), tp)
    if draft not in (None, _LOOKUP):
        _require_one_vocabulary(name, str(draft))
    with on_ranks(tp, config.collective_timeout) as ranks:
        with stage(f"Loading {name}"):
            from fusewright.cli.summary import summary
            from fusewright.hf.loading import load_model, load_tokenizer
            from fusewright.hf.optimize import optimize, report
            from fusewright.target import default_device

            if default_device().type == "cpu":
                config = _for_a_cpu(config)
            model, tokenizer = load_model(name, default_device(), dtype, ranks), load_tokenizer(name)
            if draft == _LOOKUP:
                options["prompt_lookup_num_tokens"] = _LOOKUP_TOKENS
            elif draft is not None:
                options["assistant_model"] = load_model(draft, default_device(), dtype)
        if ranks > 1:
            _share_seed()
        rate = _converse(model, tokenizer, prompt, options, lambda: optimize(model, config, quantize))
        result = report(model)
        print(*summary(model, result, rate), sep="\n")
        if verbose:
            print(f"\n{result}")
        if report_file and is_first_rank():
            save_report(result, report_file)
            progress.print(f"Wrote {report_file}")


def _for_a_cpu(config: Config) -> Config:
    """With no kernels to gain, a short start is worth more than the last few percent."""
    from fusewright.compat.inductor import prepare_cpp_compiler

    threading.Thread(target=prepare_cpp_compiler, daemon=True).start()
    quick: dict[str, Any] = {"compile_layers_once": True, "compile_prefill": False}
    unset = {name: value for name, value in quick.items() if getattr(config, name) is None}
    return config if config.providers else replace(config, **unset)


def _require_one_vocabulary(name: str, draft: str) -> None:
    from fusewright.hf.configs import load_config

    sizes = [load_config(own).get_text_config().vocab_size for own in (draft, name)]
    if sizes[0] != sizes[1]:
        raise ModelError(f"{draft} has a vocabulary of {sizes[0]}, but {name} has one of {sizes[1]}")


def _converse(
    model: Any, tokenizer: Any, prompt: str | None, options: dict[str, Any], optimize: Any
) -> float | None:
    """Returns the last answer's tokens a second."""
    from fusewright.cli.chat import Chat, messages
    from fusewright.cli.summary import TimedStreamer
    from fusewright.runtime.request import EarlyStop

    drafts = not options.keys().isdisjoint(("prompt_lookup_num_tokens", "assistant_model"))
    chat, rehearsed = (Chat(model, tokenizer, keeps_cache=prompt is None) for _ in range(2))
    first = "Hello" if prompt is None else prompt
    ids = chat.prompt(first)
    with stage(f"Compiling for {model.device}"):
        optimize()
        for _ in range(2):  # a step is captured when it runs again, and a later turn has a graph of its own
            ids = rehearsed.prompt(first) if prompt is None else ids
            early = [EarlyStop(len(ids) + (32 if drafts else 4))]
            rehearsed.answer(first, ids, **options, eos_token_id=None, stopping_criteria=early)
    rate = None
    for text in messages() if prompt is None else [prompt]:
        ids, streamer = chat.prompt(text), TimedStreamer(tokenizer)
        chat.answer(text, ids, **options, streamer=streamer)
        rate, counts = streamer.rate, model.generate.drafts
        accepted = f"; {counts.acceptance_rate:.0%} of {counts.drafted} drafted tokens accepted" * drafts
        print(f"\n{streamer}{accepted}", flush=True)
    return rate


def _share_seed() -> None:
    """Every rank samples, and all must draw the same tokens."""
    import torch

    seed = [torch.seed()]
    torch.distributed.broadcast_object_list(seed, 0)
    torch.manual_seed(seed[0])
