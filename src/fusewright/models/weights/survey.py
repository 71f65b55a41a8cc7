"""Which linear layers a model calls, on which inputs, and which of them may be touched."""

import contextlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from fusewright.compat.distributed import named_group
from fusewright.compat.modules import has_hooks, is_adapter, is_offloaded
from fusewright.compat.quantised import torchao_codes
from fusewright.models.weights.fp8_linear import Fp8Linear
from fusewright.models.weights.shards import summing_group
from fusewright.reporting.site import Code, Reason


@dataclass(frozen=True)
class Layer:
    name: str
    module: nn.Linear
    obstacle: Reason | None

    @property
    def stored(self) -> Tensor:
        """The plain tensor that holds the weight."""
        codes = torchao_codes(self.module.weight)
        return self.module.weight if codes is None else codes

    def row_maxima(self) -> Tensor | None:
        """For a shard that holds only part of each row, the whole rows' largest magnitudes. Collective."""
        weight, group = self.module.weight, summing_group(self.module)
        if group is None or weight.is_meta:
            return None
        largest = (
            torch.linalg.vector_norm(weight, math.inf, 1, keepdim=True).float().nan_to_num(math.inf, math.inf)
        )
        dist.all_reduce(largest, dist.ReduceOp.MAX, named_group(group))
        return largest


def linear_layers(model: nn.Module, *, weightless: bool = False) -> dict[nn.Module, Layer]:
    plain = [p for _, p in model.named_parameters(remove_duplicate=False) if type(p) is nn.Parameter]
    uses = Counter(map(_address, plain))
    adapters = tuple(f"{name}." for name, module in model.named_modules() if is_adapter(module))

    def obstacle(name: str, module: nn.Linear) -> str | None:
        if name.startswith(adapters):
            return "it is wrapped in an adapter; merge the adapter into the weights first"
        if is_offloaded(module) and not weightless:
            return "its weight is offloaded; load the model onto one device"
        if isinstance(module.weight, DTensor):
            return "it is sharded unevenly, or in a style other than colwise and rowwise"
        if has_hooks(module):
            return "it is hooked; remove the hook"
        if type(module) not in (nn.Linear, Fp8Linear):
            return f"it is a {type(module).__name__}, which may use its weight in another way"
        if type(module.weight) is not nn.Parameter:
            known = torchao_codes(module.weight) is not None
            return None if known else f"its weight is a {type(module.weight).__name__}"
        return "its weight is tied to another" if uses[_address(module.weight)] > 1 else None

    layers: dict[nn.Module, Layer] = {}
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            why = obstacle(name, module)
            layers[module] = Layer(name, module, Reason(Code.SKIPPED, why) if why else None)
    return layers


def _address(weight: Tensor) -> tuple[torch.device, int]:
    return weight.device, id(weight) if weight.is_meta else weight.data_ptr()


def sample_tokens(model: Any) -> Tensor | None:
    """Two tokens, if the model starts with an embedding."""
    with contextlib.suppress(NotImplementedError):
        if hasattr(model, "get_input_embeddings") and isinstance(
            table := model.get_input_embeddings(), nn.Embedding
        ):
            return torch.zeros(
                1, 2, dtype=torch.int64, device="cpu" if table.weight.is_meta else table.weight.device
            )
    table = next(model.children(), None)
    return (
        torch.zeros(1, 2, dtype=torch.int64, device=table.weight.device)
        if isinstance(table, nn.Embedding)
        else None
    )


@contextlib.contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """For a trial run, which is eager, draws no dropout and updates no statistics."""
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module in training:
            module.training = True


def sibling_groups(
    model: nn.Module, layers: dict[nn.Module, Layer], inputs: Sequence[Any]
) -> list[list[Layer]]:
    """Run the model once. The layers that read one tensor form a group, in the order of their calls."""
    calls: dict[nn.Module, Tensor] = {}

    def remember(module: nn.Module, args: tuple[Any, ...]) -> None:
        if args:
            calls.setdefault(module, args[0])

    with contextlib.ExitStack() as hooks, undisturbed(model):
        for module in layers:
            hooks.enter_context(module.register_forward_pre_hook(remember))
        getattr(model.forward, "__uncompiled__", model.forward)(*inputs)
    groups: dict[int, list[Layer]] = {}
    for module, source in calls.items():
        groups.setdefault(id(source), []).append(layers[module])
    return list(groups.values())
