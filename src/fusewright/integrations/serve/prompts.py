"""Turns a request into the engine's jobs, or refuses it."""

import base64
import functools
import inspect
import io
import json
import secrets
from dataclasses import dataclass, field, replace
from typing import Any

from transformers import AutoProcessor, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.cli.serving.utils import get_response_template

from fusewright.errors import first_line
from fusewright.integrations.serve import grammars
from fusewright.integrations.serve.messages import Job, Ready, Sampling
from fusewright.integrations.serve.protocol import (
    ApiError,
    ChatRequest,
    CompletionRequest,
    Content,
    Message,
    Request,
    refusal,
)
from fusewright.integrations.serve.vocabulary import Vocabulary

_DEFAULT_TOKENS, _MOST_IMAGES = 1024, 16
_OWN_ARGUMENTS = {"messages", *inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters}


@dataclass(frozen=True)
class Plan:
    """A job for each choice, and how its tokens become an answer."""

    request: Request
    jobs: list[Job]
    echoes: list[str] = field(default_factory=list)  # for each job, if the prompt is echoed
    tools: list[dict[str, Any]] | None = None
    is_call: bool = False  # a grammar makes the whole answer one call of a tool


class Planner:
    def __init__(self, name: str, config: PreTrainedConfig, vocabulary: Vocabulary, ready: Ready) -> None:
        self.name, self.config, self.vocabulary, self.context = name, config, vocabulary, ready.context
        self._tokenizer, self._defaults = vocabulary.tokenizer, ready.generation_config
        self._longest_token = max(map(len, self._tokenizer.get_vocab()))

    def completion(self, request: CompletionRequest) -> Plan:
        grammar = grammars.for_format(request.response_format, self.vocabulary)
        jobs, echoes = [], []
        for prompt in request.prompt:
            ids = self._encoded("prompt", prompt, True) if isinstance(prompt, str) else prompt
            job = Job(ids, 0, logprobs=request.logprobs, grammar=grammar)
            job = replace(job, scores_prompt=request.echo and request.logprobs is not None)
            jobs += self._jobs(request, job, "prompt", "max_tokens", 0 if request.echo else 1)
            if request.echo:
                echoes += [prompt if isinstance(prompt, str) else self._tokenizer.decode(ids)] * request.n
        return Plan(request, jobs, echoes)

    def chat(self, request: ChatRequest) -> Plan:
        if request.top_logprobs and not request.logprobs:
            raise refusal("top_logprobs", "it needs logprobs")
        if taken := _OWN_ARGUMENTS.intersection(request.chat_template_kwargs):
            raise refusal("chat_template_kwargs", f"{min(taken)} is no variable of a template")
        offered = [] if request.tool_choice == "none" else request.tools
        tools = [tool.model_dump(exclude_none=True) for tool in offered] or None
        call = grammars.for_call(request, self.vocabulary)
        grammar = call or grammars.for_format(request.response_format, self.vocabulary)
        ids, media = self._rendered(request, tools)
        if tools and not call and grammar:
            raise refusal("response_format", 'it would rule out every tool call; set tool_choice to "none"')
        if tools and not call and get_response_template(self._tokenizer, self.config) is None:
            raise refusal(
                "tool_choice", 'this model\'s own calls cannot be parsed; name a tool, or use "required"'
            )
        job = Job(
            ids, 0, logprobs=request.top_logprobs if request.logprobs else None, grammar=grammar, media=media
        )
        length = "max_tokens" if request.max_completion_tokens is None else "max_completion_tokens"
        return Plan(request, self._jobs(request, job, "messages", length, 1), tools=tools, is_call=bool(call))

    def _jobs(self, request: Request, job: Job, source: str, length: str, least: int) -> list[Job]:
        """`source` and `length` are the fields that give the prompt and the most new tokens."""
        if not job.prompt or not 0 <= min(job.prompt) <= max(job.prompt) < self.vocabulary.size:
            raise refusal(
                source, f"it needs at least one token, and ids from 0 to {self.vocabulary.size - 1}"
            )
        if (room := self.context - len(job.prompt)) < least:
            raise self._too_long(source)
        if (asked := getattr(request, length)) is not None and not least <= asked <= room:
            why = f"it must be from {least} to {room}: the model takes at most {self.context} in all"
            raise refusal(length, why)
        if job.logprobs is not None:
            grammars.require_bytes(self.vocabulary, "logprobs")
        stops = () if request.ignore_eos and not job.grammar else self.vocabulary.stop_tokens
        job = replace(
            job, max_tokens=min(room, _DEFAULT_TOKENS) if asked is None else asked, stop_tokens=stops
        )
        seed, sampling = (
            secrets.randbits(64) if request.seed is None else request.seed,
            self._sampling(request),
        )
        return [
            replace(job, sampling=replace(sampling, seed=f"{seed} {index}")) for index in range(request.n)
        ]

    def _sampling(self, request: Request) -> Sampling:
        def setting(name: str, off: Any) -> Any:
            return next(
                own for own in (getattr(request, name), self._defaults.get(name), off) if own is not None
            )

        bias = {int(token): value for token, value in request.logit_bias.items()}
        if max(bias, default=0) >= self.vocabulary.size:
            raise refusal("logit_bias", f"its ids must be below {self.vocabulary.size}")
        samples = request.temperature is not None or self._defaults.get("do_sample")
        return Sampling(
            setting("temperature", 1.0) if samples else 0.0,
            max(setting("top_k", 0), 0),
            setting("top_p", 1.0),
            setting("min_p", 0.0),
            repetition_penalty=setting("repetition_penalty", 1.0),
            presence_penalty=request.presence_penalty,
            frequency_penalty=request.frequency_penalty,
            logit_bias=bias,
        )

    def _encoded(self, source: str, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > self.context * self._longest_token:
            raise self._too_long(source)
        return list(self._tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"])

    def _too_long(self, source: str) -> ApiError:
        why = f"{source}: it is too long; the model takes at most {self.context} tokens, prompt and answer"
        return ApiError(why, source, code="context_length_exceeded")

    def _rendered(self, request: ChatRequest, tools: Any) -> tuple[list[int], dict[str, Any]]:
        pictures = [part for message in request.messages for part in message.content if "image" in part.type]
        if len(pictures) > (most := _MOST_IMAGES * hasattr(self.config, "vision_config")):
            raise refusal("messages", f"the model takes at most {most} images")
        try:
            template = self._processor if pictures or not self._tokenizer.chat_template else self._tokenizer
            chat = [_message(own, as_parts=template is not self._tokenizer) for own in request.messages]
            options = request.chat_template_kwargs | {"add_generation_prompt": True, "tokenize": False}
            text = template.apply_chat_template(chat, tools=tools, **options)
            if tools and text == template.apply_chat_template(chat, **options):
                raise refusal("tools", "the model's chat template leaves them out")
            ids = self._encoded("messages", text, False)
            if not pictures:
                return ids, {}
            inputs = template(
                text=[text], images=list(map(_image, pictures)), add_special_tokens=False, return_tensors="pt"
            )
        except ApiError:
            raise
        except Exception as error:  # a template or an image may fail in any way
            raise refusal(
                "messages", f"they cannot be read: {type(error).__name__}: {first_line(error)}"
            ) from None
        media = {
            name: own.numpy() for name, own in inputs.items() if name not in ("input_ids", "attention_mask")
        }
        return inputs["input_ids"][0].tolist(), media

    @functools.cached_property
    def _processor(self) -> Any:
        return (
            AutoProcessor.from_pretrained(self.name)
            if hasattr(self.config, "vision_config")
            else self._tokenizer
        )


def _message(message: Message, *, as_parts: bool) -> dict[str, Any]:
    """As chat templates read it."""
    parts = [
        {"type": "image"} if "image" in own.type else {"type": "text", "text": own.text}
        for own in message.content
    ]
    fields = message.model_dump(exclude_none=True)
    for call in fields.get("tool_calls", ()):
        call["type"], call["function"]["arguments"] = (
            "function",
            json.loads(call["function"]["arguments"] or "{}"),
        )
    content = parts if as_parts else "\n".join(own.text for own in message.content)
    return fields | {"role": message.role.replace("developer", "system"), "content": content}


def _image(part: Content) -> Any:
    """The server opens no address and no file for a client."""
    from PIL import Image

    if part.image_url is None or not part.image_url.url.startswith("data:"):
        raise refusal("messages", "an image must be given as a data: URL")
    encoded = base64.b64decode(part.image_url.url.partition(",")[2])
    return Image.open(io.BytesIO(encoded), formats=("PNG", "JPEG", "WEBP", "GIF")).convert("RGB")
