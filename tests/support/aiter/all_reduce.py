"""The stand-in's `CustomAllreduce`."""

from typing import ClassVar

import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.support.aiter import rows

STORES = (dist.TCPStore,)


class CustomAllreduce:
    made: ClassVar[list] = []

    def __init__(self, group, device, max_size=1024 * 1024 * 1024, enable_register_for_capturing=True):
        assert dist.get_backend(group) != "nccl" and isinstance(device, torch.device)
        store = dist.distributed_c10d._get_default_store()
        while isinstance(store, dist.PrefixStore):
            store = store.underlying_store
        assert isinstance(store, STORES), "the default store is no TCPStore"
        self.group, self.max_size, self.closed, self.stages = group, max_size, False, []
        self.disabled = group.size() not in (2, 4, 6, 8)
        self.made.append(self)

    def should_custom_ar(self, inp, prefill_support=False):
        return not self.disabled and 0 < inp.nbytes <= 2**26 and inp.nbytes % 16 == 0 and inp.is_contiguous()

    def custom_fused_ar_rms(
        self, input, residual_inp, weight, eps, use_1stage, out_hidden_dim=0, gemma_norm=False
    ):
        if not self.should_custom_ar(input):
            return None
        width = input.shape[-1]
        assert not self.closed, "a null handle"
        assert self.group.size() != 6 and input.nbytes <= self.max_size
        assert residual_inp.is_contiguous() and input.dtype == residual_inp.dtype == weight.dtype
        assert width % 8 == out_hidden_dim % 8 == 0 and (out_hidden_dim or width) >= width
        assert (use_1stage and width <= 8192) or 512 <= width <= 16384
        assert type(use_1stage) is type(gemma_norm) is bool
        self.stages.append(1 if use_1stage else 2)
        total = input.float()
        dist.all_reduce(total, group=self.group)
        values, total = rows.normalized(total.to(input.dtype), weight, eps, residual_inp, gemma_norm)
        return F.pad(values, (0, (out_hidden_dim or width) - width)).to(input.dtype), total.to(input.dtype)

    def close(self):
        self.closed = True
