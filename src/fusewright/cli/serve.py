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

_LIBRARIES = ("fastapi", "llguidance", "openai", "prometheus_client", "uvicorn")


def serve(
    name: ModelName,
    host: Annotated[str, typer.Option(help="Beyond loopback, it needs a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=1, max=65535)] = 8000,
    api_key: Annotated[
        list[str] | None,
        typer.Option(envvar="FUSEWRIGHT_API_KEY", help="Requests under /v1 need it, or one of several."),
    ] = None,
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="Listen beyond loopback without a key.")
    ] = False,
    quantize: Quantize = None,
    dtype: DtypeOption = "auto",
    level: Level = None,
    settings: Settings = None,
    max_model_len: Annotated[
        int | None, typer.Option(min=2, help="The most tokens of a prompt and its answer.")
    ] = None,
    max_requests: Annotated[int, typer.Option(min=1, help="The most in one batch; others wait.")] = 256,
    max_queue: Annotated[int, typer.Option(min=0, help="The most that wait; others get status 429.")] = 1024,
    max_body_bytes: Annotated[int, typer.Option(min=1, help="A larger request gets status 413.")] = 2**24,
    max_batch_tokens: Annotated[int | None, typer.Option(min=1, help="Longer prompts go in parts.")] = None,
    cache_blocks: Annotated[
        int | None,
        typer.Option(min=1, help="The KV cache, in blocks of 256 tokens. By default it fills memory."),
    ] = None,
    prefix_caching: Annotated[bool, typer.Option(help="Share the cache of equal prompt starts.")] = True,
    report_file: ReportFile = None,
) -> None:
    """Serve an optimized model with OpenAI's API. It uses Transformers' continuous batching."""
    config = configuration(level, settings)
    if not all(key.strip() for key in api_key or ()):
        raise ConfigError("--api-key is empty")
    _require_engine()
    from fusewright.integrations.serve import server
    from fusewright.integrations.serve.app import Limits
    from fusewright.integrations.serve.messages import EngineOptions

    batching = (max_model_len, max_requests, max_batch_tokens, cache_blocks, prefix_caching)
    options = EngineOptions(name, dtype, config, quantize, report_file, *batching)
    limits = Limits(api_key or (), max_body_bytes, max_requests + max_queue)
    server.serve(options, limits, host, port, may_be_open=allow_unauthenticated)


def _require_engine() -> None:
    from fusewright.compat.batching import IS_KNOWN_ENGINE

    if not IS_KNOWN_ENGINE or not all(map(importlib.util.find_spec, _LIBRARIES)):
        cure = 'pip install ".[serve]" "transformers>=5.27"'
        raise ConfigError(f"serving needs Transformers 5.27 and further libraries: {cure}")
