"""Runs a model on short inputs in two ways, and says where the second differs from the first.

Each layer of the second run is given the input that it had in the first. So rounding does not build up with
depth or flip a router's choice, and one tight bound serves every model.
"""

import contextlib
import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusewright.compat.modules import own_tensors
from fusewright.compat.transformers import configs_of, max_positions
from fusewright.dtypes import PLAIN_DTYPES
from fusewright.errors import first_line, is_out_of_memory
from fusewright.models.probe import can_generate, generate_options, probe_tokens, probing, replica
from fusewright.models.shards import agreed, summing_groups
from fusewright.reporting.site import Code, Reason

_TOLERANCE = {2: 2**-5, 4: 2**-8, 8: 2**-8}  # of each token's values, by the bytes of the narrowest float
_SHORT, _LONG = 7, 131  # tokens; some models compress their keys only from 128 on
PREFIX, _WITH_DRAFTS = 4, 27
_WINDOWS, _SMALL_WINDOW = ("sliding_window", "attention_chunk_size"), 4


@dataclass(frozen=True)
class Probe:
    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]
    generates: bool = False

    def run(self, model: Any) -> Any:
        """As the model would on its own."""
        return (model.generate if self.generates else model)(*self.args, **self.kwargs)


def probes_for(model: Any, example_inputs: Sequence[Any] | None) -> list[Probe]:
    found = [] if example_inputs is None else [Probe("example_inputs", example_inputs, {})]
    if (tokens := probe_tokens(model, 2, _LONG if max_positions(model) >= _LONG + 8 else _SHORT)) is None:
        return found
    mask = torch.ones_like(tokens)
    mask[1, :3] = 0
    short, one = tokens[:1, :_SHORT], tokens[:1, :1]

    def generating(name: str, ids: Tensor, mask: Tensor, new_tokens: int, **options: Any) -> Probe:
        options |= generate_options(new_tokens)
        return Probe(name, (), {"input_ids": ids, "attention_mask": mask, **options}, generates=True)

    found.append(Probe("a call without a mask", (), {"input_ids": short}))
    if not can_generate(model):
        return [*found, Probe("a padded batch", (), {"input_ids": tokens, "attention_mask": mask})]
    return [
        *found,
        generating("a prompt", short, torch.ones_like(short), 3),
        generating("a prompt of one token", one, torch.ones_like(one), 2),
        generating("a prompt in chunks", short, torch.ones_like(short), 1, prefill_chunk_size=4),
        generating("a padded batch", tokens, mask, 2),
    ]


def prefix_probes(model: Any) -> list[Probe]:
    """Whether the first `PREFIX` tokens need the rest. Those lie far on, where RoPE may scale."""
    if (tokens := probe_tokens(model, 1, _SHORT)) is None:
        return []
    positions = torch.arange(_SHORT, device=tokens.device)[None]
    if _SHORT < (limit := max_positions(model)) < math.inf:
        positions[:, PREFIX:] += int(limit) - _SHORT
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "position_ids": positions}
    return [Probe("the start of a prompt alone", (), inputs)]


def draft_probes(model: Any) -> list[Probe]:
    """Calls of five tokens, of two, and of one. Together they are longer than a narrowed window's ring."""
    if (tokens := probe_tokens(model, 2, _WITH_DRAFTS)) is None:
        return []
    mask = torch.ones_like(tokens)
    mask[1, 0] = 0
    inputs = {"input_ids": tokens, "attention_mask": mask, "prefill_chunk_size": 5} | generate_options(4)
    return [Probe("drafts that are rolled back", (), inputs, generates=True)]


def compare(
    model: nn.Module,
    probes: Sequence[Probe],
    restore: Callable[[Any], None],
    change: Callable[[Any], Callable[[Probe], Any]],
) -> Reason | None:
    """`restore` makes a replica what the model was. `change` alters it, and gives what runs a probe on it."""
    why = "no input is known for it; give example_inputs"
    devices = {weight.device.type for weight in model.parameters()} - {"meta"}
    with contextlib.ExitStack() as modes:
        modes.enter_context(probing())
        for device in devices:
            modes.enter_context(torch.autocast(device, enabled=False))
        for shortens in (True, False):
            clone = modes.enter_context(replica(model))
            restore(clone)
            if shortens:
                _shorten(clone)
            tape, expected = _Tape(clone), {}
            for probe in probes:
                try:
                    expected[probe.name] = tape.record(functools.partial(probe.run, clone))
                except Exception as error:  # any model may refuse a made-up input
                    why = f"the model raised {first_line(error)!r} on {probe.name}"
                    if is_out_of_memory(error):
                        return Reason(Code.UNCHECKED, why)
            if any(probe.name in expected for probe in probes if probe.generates == probes[-1].generates):
                known = [(probe, expected[probe.name]) for probe in probes if probe.name in expected]
                return _first_fault(tape, known, change(clone), summing_groups(model))
    return Reason(Code.UNCHECKED, why)


def _first_fault(
    tape: "_Tape", known: list[tuple[Probe, Any]], run: Callable[[Probe], Any], groups: list[str]
) -> Reason | None:
    for probe, expected in known:
        code = Code.CHECK_FAILED
        try:
            found = tape.replay(functools.partial(run, probe), expected, probe.kwargs.get("attention_mask"))
        except Exception as error:
            found = f"it raised {first_line(error)!r}"
            code = Code.UNCHECKED if is_out_of_memory(error) else code
        fault = Reason(code, f"on {probe.name}, {found}") if found else None
        for group in groups:
            fault = agreed(fault, group)
        if fault:
            return fault
    return None


_Recording = dict[str, list[Tensor]]


class _Tape:
    """The inputs of each layer that has weights, and the model's outputs."""

    def __init__(self, model: nn.Module) -> None:
        self._see: Callable[[str, Tensor], Tensor] = lambda _, value: value
        for name, module in model.named_modules():
            if name and own_tensors(module):
                module.register_forward_pre_hook(functools.partial(self._on_input, f"the input of {name}"))
        model.register_forward_pre_hook(self._on_call, with_kwargs=True)
        model.register_forward_hook(self._on_output)
        self._tokens: int | None = None  # of each sequence, in the running call

    def _on_call(self, _: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        self._tokens = None if kwargs.get("input_ids") is None else kwargs["input_ids"].shape[-1]

    def _on_input(self, place: str, _: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return (self._see(place, args[0]), *args[1:]) if args and _is_hidden(args[0]) else args

    def _on_output(self, _: nn.Module, __: Any, output: Any) -> None:
        first = output if isinstance(output, Tensor) else output[0]
        if type(first) is Tensor and first.is_floating_point():
            self._see("the output", first if first.dim() == 3 else first.reshape(1, 1, -1))

    def record(self, run: Callable[[], Any]) -> _Recording:
        seen: _Recording = defaultdict(list)

        def keep(place: str, value: Tensor) -> Tensor:
            seen[place].append(value.clone())
            return value

        self._see = keep
        run()
        return seen

    def replay(self, run: Callable[[], Any], recording: _Recording, mask: Tensor | None) -> str | None:
        """Padding is neither compared nor replaced, so that it shows if it reaches a token."""
        waiting = {place: iter(values) for place, values in recording.items()}
        errors: list[tuple[str, Tensor]] = []

        def hold_to(place: str, value: Tensor) -> Tensor:
            expected = next(waiting.get(place, iter(())), None)
            if expected is None or expected.shape[::2] != value.shape[::2]:
                return value
            if expected.shape == value.shape:
                return force(place, value, expected)
            if (count := min(expected.shape[1], value.shape[1])) != self._tokens:  # all that a cache holds
                return value
            return torch.cat([force(place, value[:, :count], expected[:, :count]), value[:, count:]], 1)

        def force(place: str, value: Tensor, expected: Tensor) -> Tensor:
            if mask is not None and value.shape[:2] == mask.shape:
                is_token = mask.to(value.device, torch.bool)[:, :, None]
                errors.append((place, _error(value.where(is_token, 0), expected.where(is_token, 0))))
                return expected.where(is_token, value)
            errors.append((place, _error(value, expected)))
            return expected.clone()

        self._see = hold_to
        run()
        if sum(place == "the output" for place, _ in errors) != len(recording["the output"]):
            return "the outputs differ in number or shape"
        if not errors:
            return "the model gives no tensor to compare"
        limit = max(_TOLERANCE[value.itemsize] for values in recording.values() for value in values)
        sizes = torch.stack([error.to(errors[0][1].device) for _, error in errors]).tolist()
        faults = (
            f"{place} is {size:.1%} off"
            for (place, _), size in zip(errors, sizes, strict=True)
            if not size <= limit
        )
        return next(faults, None)


def _is_hidden(value: Any) -> bool:
    return type(value) is Tensor and value.dim() == 3 and value.dtype in PLAIN_DTYPES and value.numel() > 0


def _error(actual: Tensor, expected: Tensor) -> Tensor:
    """The worst token's. A token of unusually small values is judged by the mean size."""
    is_known = expected.isfinite() & (expected > torch.finfo(expected.dtype).min)  # else a token is ruled out
    actual, expected = (tensor.float().where(is_known, 0) for tensor in (actual, expected))
    sizes = expected.norm(dim=-1)
    return ((actual - expected).norm(dim=-1) / sizes.maximum(sizes.mean()).clamp_min(1e-20)).max()


def has_windows(model: nn.Module) -> bool:
    return any(type(getattr(config, name, None)) is int for config in configs_of(model) for name in _WINDOWS)


def _shorten(model: Any) -> None:
    """Drops the last layers where they repeat earlier ones, and narrows windows so that probes pass them."""
    text = model.config.get_text_config()
    depth = getattr(text, "num_hidden_layers", None)
    settings = [item for item in vars(text).values() if isinstance(item, list | tuple) and len(item) == depth]
    stacks = [item for item in model.modules() if isinstance(item, nn.ModuleList) and len(item) == depth]
    for layers in (stack for stack in stacks if len(stack) > 2 and list(stack[0].children())):
        kinds = [[*_traits(layer, i), *(item[i] for item in settings)] for i, layer in enumerate(layers)]
        del layers[max(2, 1 + max(map(kinds.index, kinds))) :]
    for holder in (*configs_of(model), *model.modules()):
        for name in _WINDOWS:
            if type(size := vars(holder).get(name)) is int and size > _SMALL_WINDOW:
                vars(holder)[name] = _SMALL_WINDOW


def _traits(layer: nn.Module, index: int) -> Iterator[Any]:
    """What tells one kind of layer from another. Its own number does not."""
    for module in layer.modules():
        own = vars(module)
        yield type(module), "forward" in own, getattr(own.get("config"), "_attn_implementation", None)
        yield from ((name, weight.shape, weight.dtype) for name, weight in own_tensors(module).items())
        for name, item in own.items():
            is_its_number = "layer" in name and type(item) is int and item == index
            if isinstance(item, int | float | str) and not is_its_number:
                yield name, item
