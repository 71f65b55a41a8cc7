"""Starts the engine, and serves until a signal or the engine's death."""

import gc
import ipaddress
import signal
import socket
import sys
import time

import uvicorn

from fusewright.errors import ConfigError
from fusewright.hf.configs import load_config
from fusewright.hf.loading import load_tokenizer
from fusewright.integrations.serve.app import Api, Limits
from fusewright.integrations.serve.client import engine_process
from fusewright.integrations.serve.messages import EngineOptions
from fusewright.integrations.serve.prompts import Planner
from fusewright.integrations.serve.vocabulary import Vocabulary

_MOURNING = 30  # seconds in which `/health` tells of a dead engine, before the server exits


def serve(options: EngineOptions, limits: Limits, host: str, port: int, *, may_be_open: bool) -> None:
    """All that can be wrong with the arguments is found before the minutes of compiling."""
    with _bound(host, port, needs_loopback=not (limits.api_keys or may_be_open)) as listener:
        tokenizer, config = load_tokenizer(options.name), load_config(options.name)
        positions = getattr(config.get_text_config(), "max_position_embeddings", None)
        if positions and (options.max_model_len or 0) > positions:
            raise ConfigError(f"--max-model-len is above the model's {positions} positions")
        # uvicorn passes it on, once requests have ended.
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        with engine_process(options) as engine:
            planner = Planner(options.name, config, Vocabulary(tokenizer, engine.ready), engine.ready)

            async def watch() -> None:
                server.should_exit |= bool(engine.death and time.monotonic() - engine.death[0] > _MOURNING)

            app = Api(engine, planner, limits).app()
            server = uvicorn.Server(uvicorn.Config(app, callback_notify=watch, timeout_notify=1))
            print(
                f"Serving {options.name} on {host}:{port}, with up to {planner.context} tokens",
                file=sys.stderr,
                flush=True,
            )
            gc.freeze()
            server.run([listener])
            if engine.death:
                raise engine.death[1]


def _bound(host: str, port: int, *, needs_loopback: bool) -> socket.socket:
    """It does not listen yet."""
    try:
        family, *_, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE
        )[0]
        if needs_loopback and not ipaddress.ip_address(address[0]).is_loopback:
            raise ConfigError(
                f"anyone who reaches {host} could use the model; give --api-key, or --allow-unauthenticated"
            )
        # With the protocol named, asyncio sets TCP_NODELAY.
        listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from error
    return listener
