"""Each request of a batch draws its tokens with its own settings and its own seed."""

import copy
import random
import secrets
import types
from typing import Any

import torch
from torch import Tensor
from transformers.cli.serving.utils import CBGenerateRunner
from transformers.generation.continuous_batching.cb_logits_processors import (
    ContinuousBatchingLogitsProcessorList,
)

_GREEDY = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0}
_COLDEST = 1e-5  # a lower temperature could overflow, and gives the best token anyway


def choose(scores: Tensor, settings: Tensor) -> Tensor:
    """A token for each row. `settings` has the rows of `_GREEDY`, and a uniform draw from [0, 1)."""
    temperature, top_k, top_p, min_p, uniform = settings[:, :, None]
    probabilities = (scores / temperature.clamp_min(_COLDEST)).softmax(-1)
    ordered = probabilities.sort(descending=True).values
    ranks = torch.arange(scores.shape[1], device=scores.device)
    mass = ordered.where((ranks < top_k) | (top_k == 0), 0)
    mass = mass / mass.sum(-1, keepdim=True)
    in_nucleus = (mass.cumsum(-1) - mass < top_p) | (top_p == 1)
    count = (in_nucleus & (mass > 0) & (ordered >= min_p * ordered[:, :1])).sum(-1, keepdim=True)
    # In the vocabulary's order, so that two near-equal tokens that change places move no other's share.
    kept = probabilities.where(probabilities >= ordered.gather(1, (count - 1).clamp_min(0)), 0)
    totals = kept.cumsum(-1)
    drawn = ((totals > uniform * totals[:, -1:]) & (kept > 0)).byte().argmax(-1)
    return drawn.where(temperature[:, 0] > 0, scores.argmax(-1))


class RequestSampler(ContinuousBatchingLogitsProcessorList):
    """For a greedy engine: it leaves only the drawn token's score.

    A draw depends on the seed and the position alone, and so not on the other requests of the batch.
    """

    def __init__(self, first: Any) -> None:
        """`first` are the model's own processors."""
        super().__init__(first)
        self.do_processing, self.tensors_required = True, len(_GREEDY) + 1
        self.supported_keys = {name: type(value) for name, value in _GREEDY.items()} | {"seed": int}

    def fill_defaults(self, int32_tensor: Tensor) -> None:
        int32_tensor.zero_()

    def prepare_tensor_args(self, requests_in_batch: list[Any], arg_storage: Tensor) -> Tensor:
        states = [request.state for request in requests_in_batch if request.has_new_token]
        rows = [settings_row(state.logit_processor_kwargs, state.position_offset) for state in states]
        if rows:
            arg_storage[:, : len(rows)] = torch.tensor(rows, dtype=torch.float32).view(torch.int32).T
        return arg_storage

    def __call__(self, input_ids: Tensor, scores: Tensor, logits_processor_args: Tensor) -> Tensor:
        scores = super().__call__(input_ids, scores, logits_processor_args)
        settings = logits_processor_args[:, : len(scores)].view(torch.float32)
        if scores.is_cpu and not settings[0].any():  # on a GPU, a captured step serves every batch
            return scores
        return torch.full_like(scores, -torch.inf).scatter_(1, choose(scores, settings)[:, None], 0.0)


def sampling_of(generation_kwargs: dict[str, Any], seed: int, defaults: Any) -> dict[str, Any]:
    """A request's own settings. Those of a greedy one are empty."""
    given = {"min_p": defaults.min_p} | generation_kwargs
    asked = {name: type(off)(given[name]) for name, off in _GREEDY.items() if given[name] is not None}
    return {"temperature": 1.0, "seed": seed} | asked if given["do_sample"] else {}


def settings_row(sampling: dict[str, Any], position: int) -> list[float]:
    """One request's column of `choose`'s settings."""
    own = _GREEDY | sampling
    bits = random.Random(f"{own['seed']} {position}").getrandbits(24) if own["temperature"] else 0
    return [*(own[name] for name in _GREEDY), bits / 2**24]


class SamplingRunner(CBGenerateRunner):
    """The stock runner samples only as the model's generation config does, and seeds all requests at once."""

    def generate(self, request_id: int, inputs: Any, generation_kwargs: dict[str, Any], stream: bool) -> None:
        generation_kwargs["own_seed"] = generation_kwargs.pop("seed", secrets.randbits(64))
        super().generate(request_id, inputs, generation_kwargs, stream)

    def _build_continuous_batching_kwargs(self, generation_kwargs: dict[str, Any]) -> dict[str, Any]:
        sampling = sampling_of(generation_kwargs, generation_kwargs["own_seed"], self.model.generation_config)
        return {name: generation_kwargs[name] for name in ("max_new_tokens", "eos_token_id")} | sampling

    def _start_continuous_batching(self, model: Any, *args: Any) -> Any:
        def start(**settings: Any) -> Any:
            greedy = copy.deepcopy(model.generation_config)
            greedy.do_sample = False
            manager = model.init_continuous_batching(greedy, **settings)
            manager.logit_processor = RequestSampler(manager.logit_processor.logits_processor)
            return manager

        return super()._start_continuous_batching(
            types.SimpleNamespace(init_continuous_batching=start), *args
        )
