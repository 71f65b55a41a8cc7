"""Fresh reports, without generating code: for one call, or for a model's prefill and decode."""

import os
import traceback
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from fusewright.compat.dynamo import private_caller
from fusewright.compat.fake import NEEDS_VALUES, MetaReadsZero, Weightless, model_line
from fusewright.compat.fake_ranks import fake_ranks, shard_skeleton
from fusewright.compat.transformers import max_positions
from fusewright.compiler.backend import Backend
from fusewright.config import Config, ConfigLike, as_config
from fusewright.errors import ConfigError, ModelError, first_line
from fusewright.hf.configs import check_shardable, load_config
from fusewright.hf.optimize import install, report
from fusewright.hf.prepare import prepare
from fusewright.models.record import open_record
from fusewright.quant.shards import shard_companions
from fusewright.reporting.report import Report
from fusewright.reporting.site import Code, Reason
from fusewright.target import default_device, detect_target
from fusewright.tools.explain.repeats import Repeats, skip_repeats
from fusewright.tools.explain.skeleton import build_skeleton

_PROMPT_TOKENS = 100


def explain(fn: Callable[..., Any], *args: Any, config: ConfigLike = None, **kwargs: Any) -> Report:
    """What the backend would do with `fn(*args, **kwargs)`. The call itself runs once, unfused."""
    backend = Backend(config, generate_code=False)
    compiled = torch.compile(
        private_caller("explain"),
        backend=lambda module, inputs: backend.compile("graph", module, inputs, {}).code,
    )
    compiled(fn, args, kwargs)
    backend.report.require(*backend.config.require)
    return backend.report


def explain_model(
    model: Any,
    config: ConfigLike = None,
    quantize: str | None = None,
    *,
    tp: int = 1,
    dtype: str = "auto",
    all_layers: bool = False,
) -> Report:
    """What `optimize` would do in prefill and decode.

    `model` is a hub name, a path or a Transformers configuration, and no weight is read. It may also be a
    model, on the meta device or with its weights, which is then changed in place. With `tp`, the plan is
    that of the first of so many ranks.
    """
    settings = as_config(config)
    if type(tp) is not int or tp < 1:
        raise ConfigError(f"tp is a number of ranks, not {tp!r}")
    notes: list[Reason] = []
    if isinstance(model, str | os.PathLike):
        model = load_config(os.fspath(model))
    if not isinstance(model, nn.Module):
        model, notes = build_skeleton(model, dtype)
    if all(weight.is_meta for weight in model.parameters()):
        with fake_ranks(tp):
            if tp > 1:
                check_shardable(model.config, tp)
                shard_skeleton(model, tp)
                for path, module in model.named_modules():
                    shard_companions(module, path)
            found = _without_weights(model, _with_target(settings), quantize, all_layers)
    elif tp > 1:
        raise ConfigError(
            "tp is planned without weights; give a configuration, or a model on the meta device"
        )
    else:
        install(prepare(model, settings, quantize), settings, generate_code=False)
        _two_steps(model)
        found = report(model)
    subject = {
        "model": model.config.name_or_path or model.config.model_type,
        "quantize": quantize,
        "tp": tp,
        "dtype": dtype,
        "all_layers": all_layers,
        "prompt_tokens": _prompt_length(model),
    }
    return replace(found, notes=[*notes, *found.notes], subject=subject)


def _with_target(config: Config) -> Config:
    """Fake tensors lie on the CPU, so this machine's GPU has to be named."""
    gpu = config.target or detect_target(default_device()).name
    try:
        return replace(config, target=gpu)
    except ConfigError:
        raise ConfigError(f"{gpu} is no named target; give --target, or --weights to use the GPU") from None


def _without_weights(model: Any, config: Config, quantize: str | None, all_layers: bool) -> Report:
    record = open_record(model, config)
    record.weightless = True
    with MetaReadsZero():
        prepare(model, config, quantize, example_inputs=[torch.zeros(1, 2, dtype=torch.int64, device="meta")])
    mode = Weightless()
    mode.fill(model)
    try:
        repeats = Repeats() if all_layers else skip_repeats(model, mode, lambda: _two_steps(model))
        record.skipped_layers = [layer for layer, traced in repeats.stand_ins.items() if layer != traced]
        install(model, config, generate_code=False)
        _two_steps(model)
    except NEEDS_VALUES as error:
        where = model_line(traceback.extract_tb(error.__traceback__))
        raise ModelError(f"{first_line(error)} at {where} needs real values; use --weights") from error
    guesses = [Reason(Code.ASSUMED, f"the value that is read at {line} is zero") for line in mode.guessed]
    found = report(model)
    return replace(found, sites=repeats.spread(found.sites), notes=[*found.notes, *guesses, *repeats.notes()])


def _prompt_length(model: Any) -> int:
    return int(min(_PROMPT_TOKENS, max_positions(model) - 2))


def _two_steps(model: Any) -> None:
    """The next token is chosen without reading the logits, which may be fake."""
    tokens = torch.ones(1, _prompt_length(model), dtype=torch.int64, device=model.device)
    model.generate(
        tokens,
        attention_mask=tokens,
        max_new_tokens=2,
        do_sample=False,
        num_beams=1,
        pad_token_id=0,
        eos_token_id=None,
        logits_processor=[lambda ids, scores: torch.zeros(scores.shape, device=ids.device)],
    )
