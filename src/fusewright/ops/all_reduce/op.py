"""The all-reduce in front of a norm, and the set-up of its peer kernels."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from fusewright.config import Config, ConfigLike, as_config
from fusewright.errors import FusionError
from fusewright.ops.all_reduce import inputs
from fusewright.ops.all_reduce.communicator import Communicator, open_communicator
from fusewright.ops.all_reduce.spec import AllReduceSpec
from fusewright.ops.dispatch import ProviderLike, configured_providers, dispatch
from fusewright.ops.op import Op
from fusewright.ops.row.op import RowOutputs, norm_spec, unsupported_quant
from fusewright.ops.row.quant import Quant
from fusewright.ops.spec import Call
from fusewright.target import default_device, detect_target

_DEFAULTS = Config()


def all_reduce_rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    group: dist.ProcessGroup | None = None,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out_dtype: torch.dtype | None = None,
    pad_to: int | None = None,
    quant: Quant | None = None,
    scale: Tensor | None = None,
    plain: bool | None = None,
    config: Config = _DEFAULTS,
    provider: ProviderLike = None,
) -> RowOutputs:
    """`rms_norm` of the sum of `x` over `group`, plus `bias`. `x` is left as it is.

    After `connect`, small messages take one kernel. `config` gives the size limit and the timeout.
    """
    group = _given_or_world(group)
    row = norm_spec(x, residual, eps, weight_offset, round_before_weight, out_dtype, pad_to, quant, plain)
    spec = AllReduceSpec(
        row, group.group_name, group.size(), False, config.allreduce_max_bytes, config.collective_timeout
    )
    outputs = dispatch(spec, (x, None, bias, residual, weight, scale, None), provider)
    return RowOutputs(**dict(zip(spec.outputs, outputs, strict=True)))


def connect(
    group: dist.ProcessGroup | None = None, config: ConfigLike = None, device: torch.device | None = None
) -> Communicator:
    """Set up the peer kernels for `group`: allocate, test, time and agree. Call it on all of its ranks.

    If any step fails on any rank, all keep the group's own all-reduce. Calling it again does what is missing.
    """
    settings, group = as_config(config), _given_or_world(group)
    device = torch.empty(0, device=device or default_device()).device  # with its index
    communicator = open_communicator(group, device)
    providers, timeout = configured_providers(settings, detect_target(device)), settings.collective_timeout
    if providers:
        names = [provider.name for provider in providers]
        communicator.agree(
            f"providers {names} and allreduce_max_bytes {settings.allreduce_max_bytes}", timeout
        )
    for provider in providers:
        op = partial(_run_op, provider) if settings.allreduce_max_bytes is None else None
        communicator.set_up(provider.name, provider.open_link, op, timeout)
    if "all_reduce" in settings.require and not communicator.has_peer_kernel:
        why = "; ".join(communicator.notes(None)) or "no provider has a peer kernel here"
        raise FusionError(f"'all_reduce' is required, but {why}")
    return communicator


def _run_op(provider: Any, spec: AllReduceSpec, *operands: Any) -> Any:
    return provider.emit(Call(spec, operands, detect_target(operands[0].device)))(*operands, spec.encode())


def _given_or_world(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise ValueError("there is no process group; start under torchrun, and call init_process_group first")
    chosen: Any = dist.group.WORLD if group is None else group
    if not isinstance(chosen, dist.ProcessGroup):
        raise ValueError(f"group must be a process group that holds this rank, not {group!r}")
    return chosen


# The row op's matcher finds it, as the prologue of a norm.
ALL_REDUCE = Op(
    AllReduceSpec,
    "launch_all_reduce",
    inputs.all_reduce_inputs,
    inputs.examples,
    lambda spec, target, *_: unsupported_quant(spec.row, target),
)
