"""Runs a model on made-up inputs, in a way that neither the model, its user nor another thread notices."""

import contextlib
import copy
import functools
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers import GenerationConfig, PreTrainedModel

from fusewright.compat.modules import hook_tables, module_tables
from fusewright.compat.transformers import configs_of, without_kernel_advice
from fusewright.models.modules import is_users_hook, own_state
from fusewright.ops.attn.library import ATTENTION
from fusewright.ops.dispatch import without_providers

_INSTALLED = ("forward", "generate")
_SEEDED = ("rand", "randn", "randint", "randperm", "bernoulli", "multinomial", "normal_", "uniform_")
_SEEDED_LIKE = ("rand_like", "randn_like", "randint_like")
# The table, its dimension and the indices. On a GPU, an index out of range would end the process.
_INDEXING: dict[str, Callable[..., tuple[Any, ...]]] = {
    "embedding": lambda input, weight, *_, **__: (weight, 0, input),
    "__getitem__": lambda table, index: (table, 0, index),
    **dict.fromkeys(
        ("index_copy_", "index_select", "gather"), lambda input, dim, index, *_, **__: (input, dim, index)
    ),
}
_SPECIAL_TOKENS = ("bos_token_id", "decoder_start_token_id")


@contextlib.contextmanager
def replica(model: nn.Module) -> Iterator[Any]:
    """The model as it runs uncompiled, in eval mode, with its tensors shared and all else its own.

    It lacks its user's hooks, which must not see a probe.
    """
    copies: dict[int, Any] = {id(module): object.__new__(type(module)) for module in model.modules()}
    for config in configs_of(model):
        copy.deepcopy(config, copies)

    def rebound(item: Any) -> Any:
        if isinstance(item, types.MethodType):
            return types.MethodType(item.__func__, rebound(item.__self__))
        if type(item) is functools.partial:
            return functools.partial(item.func, *map(rebound, item.args), **item.keywords)
        if type(item) is tuple:
            return tuple(map(rebound, item))
        is_copied = isinstance(item, nn.Module) or hasattr(type(item), "model_type")
        return copies.get(id(item), item) if is_copied else item

    for module in model.modules():
        state, clone = own_state(module), copies[id(module)]
        for name in _INSTALLED:
            if hasattr(state.get(name), "replaced") and (replaced := state.pop(name).replaced):
                state[name] = replaced
        vars(clone).update({name: rebound(item) for name, item in state.items()}, training=False)
        for name, child in clone._modules.items():
            clone._modules[name] = rebound(child)
        for table in hook_tables(clone):
            for key, hook in list(table.items()):
                if module is model or is_users_hook(hook):
                    del table[key]
    clone = copies[id(model)]
    if can_generate(model):
        special = {name: getattr(model.generation_config, name, None) for name in _SPECIAL_TOKENS}
        clone.generation_config = GenerationConfig(
            pad_token_id=0, use_cache=True, disable_compile=True, **special
        )
    try:
        yield clone
    finally:  # it lies in cycles, and would keep weights that are replaced until the collector runs
        for module in model.modules():
            for members in (*module_tables(copies[id(module)]), copies[id(module)]._buffers):
                members.clear()


def can_generate(model: nn.Module) -> bool:
    return isinstance(model, PreTrainedModel) and model.can_generate()


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """For this thread alone. No kernel is compiled, and no random generator is advanced."""
    with torch.no_grad(), without_providers(), without_kernel_advice(), _Repeatable():
        yield


class _Repeatable(TorchFunctionMode):
    """Attention scores stay in fp32, so that two right implementations agree however large they are.

    That also keeps SDPA from cuDNN, which would build a plan for each shape.
    """

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in (F.scaled_dot_product_attention, ATTENTION.op) and len(args) >= 3:
            wide = {key: _widened(item) for key, item in kwargs.items()}
            return func(*map(_widened, args), **wide).to(args[2].dtype)
        if name == "matmul" and len(args) == 2 and args[0].dim() == args[1].dim() == 4:
            product, are_scores = func(*map(_widened, args)), args[1].stride(-2) == 1
            return product if are_scores else product.to(args[1].dtype)
        if name in _INDEXING:
            _require_in_range(*_INDEXING[name](*args, **kwargs))
        if name == "dropout":
            return args[0]
        if name in _SEEDED + _SEEDED_LIKE and kwargs.get("generator") is None:
            device = kwargs.get("device") or (args and getattr(args[0], "device", None)) or "cpu"
            if torch.device(device).type != "meta":
                kwargs = kwargs | {"generator": torch.Generator(device).manual_seed(0)}
        return func(*args, **kwargs)


def _require_in_range(table: Any, dim: int, index: Any) -> None:
    if type(index) is not Tensor or index.dtype not in (torch.int32, torch.int64) or index.is_meta:
        return
    if index.numel() and (largest := int(index.max())) >= table.shape[dim]:
        raise IndexError(f"index {largest} is out of range for a size of {table.shape[dim]}")


def _widened(item: Any) -> Any:
    return (
        item.float() if isinstance(item, Tensor) and item.dtype in (torch.bfloat16, torch.float16) else item
    )


def probe_tokens(model: Any, batch: int = 1, length: int = 2) -> Tensor | None:
    """If the model starts with an embedding."""
    table = next(model.children(), None)
    if hasattr(model, "get_input_embeddings"):
        with contextlib.suppress(NotImplementedError):
            table = model.get_input_embeddings()
    table = getattr(table, "base_layer", table)
    if not isinstance(table, nn.Embedding):
        return None
    weight = getattr(table, "weight", None)
    device = "cpu" if weight is None or weight.is_meta else weight.device
    return _token(torch.arange(batch * length, device=device), table.num_embeddings).view(batch, length)


def _token(position: Any, vocabulary: int) -> Any:
    """Special tokens, which a model may treat apart, are mostly the first and the last."""
    return (position * 7 % 61 + 5) % vocabulary


def generate_options(new_tokens: int) -> dict[str, Any]:
    """`generate()` then takes the same tokens whatever the logits are."""

    def forced(ids: Tensor, scores: Tensor) -> Tensor:
        chosen = torch.zeros(scores.shape, device=ids.device)
        chosen[:, _token(ids.shape[1], scores.shape[1])] = 1
        return chosen

    return {"max_new_tokens": new_tokens, "logits_processor": [forced]}
