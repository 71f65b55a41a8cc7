"""What the server's two processes send each other. The engine gets a `Job`, or an id to cancel."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from fusewright.config import Config


@dataclass(frozen=True)
class EngineOptions:
    name: str
    dtype: str = "auto"
    config: Config = field(default_factory=Config)
    quantize: str | None = None
    report_file: Path | None = None
    max_model_len: int | None = None
    max_requests: int = 256
    max_batch_tokens: int | None = None
    cache_blocks: int | None = None
    prefix_caching: bool = True


@dataclass(frozen=True)
class Sampling:
    """The defaults give the likeliest token."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: str = ""
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)

    @property
    def penalizes(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


@dataclass(frozen=True)
class Job:
    """One sequence."""

    prompt: list[int]
    max_tokens: int
    stop_tokens: tuple[int, ...] = ()
    sampling: Sampling = Sampling()
    logprobs: int | None = None  # how many alternatives come with each token's
    scores_prompt: bool = False  # all but its first token are then decoded, as if they had been drawn
    grammar: str | None = None
    media: dict[str, Any] = field(default_factory=dict)  # further inputs of the model, as NumPy arrays
    id: str = ""

    @property
    def start(self) -> int:
        """The first position that gets a `Token`."""
        return 1 if self.scores_prompt else len(self.prompt)

    @property
    def steps(self) -> int:
        return len(self.prompt) - self.start + self.max_tokens


class Logprobs(NamedTuple):
    """Of the model's own distribution, before any penalty or filter."""

    own: float
    top: list[tuple[int, float]]


class Token(NamedTuple):
    job: str
    id: int
    logprobs: Logprobs | None
    finish_reason: str | None


class Failure(NamedTuple):
    job: str
    message: str
    status: int = 500


class Ready(NamedTuple):
    context: int  # the most tokens of a prompt and its answer
    vocabulary: int
    generation_config: dict[str, Any]


class Load(NamedTuple):
    running: int
    waiting: int
    cache_usage: float
