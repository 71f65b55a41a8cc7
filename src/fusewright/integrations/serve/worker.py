"""The process that runs the model. It ends when its pipe is closed, and on no signal."""

import contextlib
import gc
import math
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

import torch

from fusewright.compat.cache import has_recurrent_layers
from fusewright.compat.transformers import max_positions
from fusewright.errors import ConfigError, ModelError, cause_of, first_line
from fusewright.hf.loading import load_model, load_tokenizer
from fusewright.hf.optimize import optimize, report
from fusewright.integrations.serve.batches import BatchEngine
from fusewright.integrations.serve.continuous import ContinuousEngine
from fusewright.integrations.serve.messages import EngineOptions, Job, Ready
from fusewright.integrations.serve.sampler import Sequence
from fusewright.integrations.serve.vocabulary import Vocabulary
from fusewright.reporting.report import save_report

_DEFAULT_CONTEXT = 2**15  # for a model whose configuration has no limit
_WATCHED_EVERY = 0.1  # seconds
Engine = BatchEngine | ContinuousEngine


def run_worker(options: EngineOptions, pipe: Connection) -> None:
    """Sends `Ready`, and then lists of tokens and failures, and each new `Load`. An exception is last."""
    for number in (signal.SIGINT, signal.SIGTERM):  # the server lets running requests end first
        signal.signal(number, signal.SIG_IGN)
    lock = threading.Lock()

    def send(message: Any) -> None:
        with lock, contextlib.suppress(BrokenPipeError):
            pipe.send(message)

    with _ending(send), torch.no_grad():
        engine, ready = start_engine(load(options), options, send)
        vocabulary = Vocabulary(load_tokenizer(options.name), ready)
        gc.freeze()
        send(ready)
        threading.Thread(target=_watch, args=(engine, send), daemon=True).start()
        with contextlib.suppress(EOFError, ConnectionResetError):
            while True:  # it never sends, or both processes could wait for a full pipe
                if isinstance(message := pipe.recv(), Job):
                    engine.add(Sequence(message, vocabulary))
                else:
                    engine.cancel(message)


@contextlib.contextmanager
def _ending(send: Callable[[Any], None]) -> Any:
    """The process ends with the block, whatever its other threads are doing."""
    try:
        yield
    except Exception as error:
        if os.environ.get("FUSEWRIGHT_TRACEBACK"):
            traceback.print_exc()
        send((ConfigError if isinstance(error, ConfigError) else ModelError)(first_line(cause_of(error))))
    finally:
        os._exit(0)


def _watch(engine: Engine, send: Callable[[Any], None]) -> None:
    with _ending(send):
        last = None
        while True:
            if (now := engine.load()) != last:
                send(last := now)
            time.sleep(_WATCHED_EVERY)


def load(options: EngineOptions) -> Any:
    model, config = load_model(options.name, dtype=options.dtype), options.config
    if model.device.type != "cpu":
        torch.set_num_threads(1)
    elif config.providers is None and config.fuse_attention is None:  # there is no paged kernel for a CPU
        config = replace(config, fuse_attention=False)
    print(f"Compiling for {model.device} ...", file=sys.stderr, flush=True)
    return optimize(model, config, options.quantize)


def start_engine(model: Any, options: EngineOptions, send: Callable[[Any], None]) -> tuple[Engine, Ready]:
    limit, size = max_positions(model), model.config.get_text_config().vocab_size
    context = options.max_model_len or int(_DEFAULT_CONTEXT if math.isinf(limit) else limit)
    engine: Engine
    if lack := _lacked_by_continuous_batching(model.config):
        why = f"the server answers one batch at a time, since Transformers' continuous batching {lack}"
        model.forward.note_slow_path(why)
        engine = BatchEngine(model, options.max_requests, context, send)
    else:
        engine = ContinuousEngine(model, options, context, size, send)
    print(report(model), file=sys.stderr, flush=True)
    if options.report_file:
        save_report(report(model), options.report_file)
    return engine, Ready(int(engine.context), size, model.generation_config.to_dict())


def _lacked_by_continuous_batching(config: Any) -> str | None:
    if has_recurrent_layers(config):
        return "holds no recurrent state"
    return "takes no images" if hasattr(config, "vision_config") else None
