"""`transformers serve`, with a loader that optimizes the model and warms it up."""

import functools
import socket
import sys
from pathlib import Path
from typing import Any

from transformers import ContinuousBatchingConfig, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.cli.serve import Serve
from transformers.cli.serving import model_manager
from transformers.cli.serving.model_manager import ModelLoader
from transformers.cli.serving.utils import set_torch_threads_for_serving

from fusewright.config import Config
from fusewright.errors import ModelError
from fusewright.hf.optimize import from_pretrained, report
from fusewright.integrations.serve import batches
from fusewright.integrations.serve.handlers import amended
from fusewright.integrations.serve.sampler import SamplingRunner
from fusewright.reporting.report import save_report

_WARM_UP_TOKENS = 32
_NO_CONTINUOUS_BATCHING = (
    "the server answers one batch at a time, since Transformers' continuous batching holds no recurrent state"
)


class OptimizingLoader(ModelLoader):
    """It is pickled into the engine's process, and the server listens only once that has its model."""

    def __init__(
        self,
        name: str,
        dtype: str,
        config: Config,
        quantize: str | None,
        report_file: Path | None,
        batch_size: int | None = None,
    ) -> None:
        """With `batch_size`, it answers one batch of up to so many requests at a time."""
        super().__init__()
        self._name, self._dtype, self._config, self._quantize = name, dtype, config, quantize
        self._report_file, self.batch_size = report_file, batch_size

    def _load_model(self, *_: Any, **__: Any) -> PreTrainedModel:
        model_manager.CBGenerateRunner = SamplingRunner  # this process is the engine's, which starts it next
        model = from_pretrained(self._name, self._config, self._quantize, dtype=self._dtype)
        print(f"Compiling for {model.device} ...", file=sys.stderr, flush=True)
        set_torch_threads_for_serving(model.device)  # the server does so next, which would compile all again
        if self.batch_size:
            model_manager.GenerateRunner = functools.partial(
                batches.BatchRunner, max_requests=self.batch_size
            )
            model.forward.note_slow_path(_NO_CONTINUOUS_BATCHING)
            batches.warm_up(model, _WARM_UP_TOKENS)
        else:
            warm_up(model)
        outcome = report(model)
        print(outcome, file=sys.stderr, flush=True)
        if self._report_file:
            save_report(outcome, self._report_file)
        return model


def warm_up(model: PreTrainedModel) -> None:
    """Compiles prefill, decode and a lone sequence's decode, while the cache does not yet fill the memory."""
    tiny = ContinuousBatchingConfig(
        num_blocks=8, max_batch_tokens=2 * _WARM_UP_TOKENS, use_cuda_graph=False, use_async_batching=False
    )
    settings = GenerationConfig(do_sample=False, max_new_tokens=2, eos_token_id=-1)
    for count in (2, 1):
        prompts = [[token] * _WARM_UP_TOKENS for token in range(count)]
        errors = [result.error for result in model.generate_batch(prompts, settings, tiny).values()]
        if errors != [None] * count:
            raise ModelError(f"the warm-up failed: {next(filter(None, errors), 'it gave no answer')}")


def table_width(config: PreTrainedConfig, max_model_len: int | None) -> int | None:
    """The blocks of the longest request. One that outgrew the table would stall all for a compile."""
    longest = max_model_len or getattr(config.get_text_config(), "max_position_embeddings", None)
    return longest and longest // ContinuousBatchingConfig.page_size + 2


class Server(Serve):
    """Serves from its constructor until it is stopped."""

    def __init__(
        self,
        name: str,
        loader: OptimizingLoader,
        batching: dict[str, Any],
        host: str,
        port: int,
        **options: Any,
    ) -> None:
        _require_free(host, port)
        self._own_loader, self._batching = loader, ContinuousBatchingConfig(**batching)
        super().__init__(name, continuous_batching=not loader.batch_size, host=host, port=port, **options)

    def run(self, *args: Any, **kwargs: Any) -> None:
        self.loader, self.generation_state.cb_config = self._own_loader, self._batching
        with amended(self.generation_state):
            super().run(*args, **kwargs)


def _require_free(host: str, port: int) -> None:
    """The server itself would find out only after minutes of compiling."""
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except OSError as error:
        raise OSError(f"cannot listen on {host}:{port}: {error.strerror}") from error
