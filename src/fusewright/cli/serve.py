"""`fusewright serve`"""

import importlib.util
from typing import Annotated

import typer

from fusewright.cli.options import (
    DtypeOption,
    Level,
    ModelName,
    Quantize,
    ReportFile,
    Settings,
    configuration,
)
from fusewright.errors import ConfigError


def serve(
    name: ModelName,
    host: Annotated[str, typer.Option(help="The server has no authentication.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    quantize: Quantize = None,
    dtype: DtypeOption = "auto",
    level: Level = None,
    settings: Settings = None,
    max_model_len: Annotated[
        int | None, typer.Option(min=2, help="The most tokens of a prompt and its answer.")
    ] = None,
    max_requests: Annotated[int, typer.Option(min=1, help="The most in one batch; others wait.")] = 256,
    max_batch_tokens: Annotated[int | None, typer.Option(min=1, help="Longer prompts go in parts.")] = None,
    cache_blocks: Annotated[
        int | None,
        typer.Option(min=1, help="The KV cache, in blocks of 256 tokens. By default it fills memory."),
    ] = None,
    prefix_caching: Annotated[bool, typer.Option(help="Share the cache of equal prompt starts.")] = True,
    report_file: ReportFile = None,
) -> None:
    """Serve an optimized model with OpenAI's API. This is `transformers serve` with continuous batching."""
    config = configuration(level, settings)
    _require_engine()
    from fusewright.compat.cache import has_recurrent_layers
    from fusewright.hf.configs import load_config
    from fusewright.hf.loading import load_tokenizer
    from fusewright.integrations.serve.server import OptimizingLoader, Server, table_width

    load_tokenizer(name)  # a wrong name gets a clear error here, and a traceback in the engine
    shape = load_config(name)
    batching = {
        "max_requests_per_batch": max_requests,
        "max_batch_tokens": max_batch_tokens,
        "num_blocks": cache_blocks,
        "max_blocks_per_request": table_width(shape, max_model_len),
        "allow_block_sharing": prefix_caching,
    }
    loader = OptimizingLoader(
        name, dtype, config, quantize, report_file, max_requests if has_recurrent_layers(shape) else None
    )
    Server(name, loader, batching, host, port, max_model_len=max_model_len)


def _require_engine() -> None:
    from fusewright.compat.batching import IS_KNOWN_ENGINE

    if not IS_KNOWN_ENGINE or not all(map(importlib.util.find_spec, ("fastapi", "openai", "uvicorn"))):
        raise ConfigError('serving needs Transformers 5.27 and its server: pip install ".[serve]"')
