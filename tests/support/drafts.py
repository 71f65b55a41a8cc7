"""Makes speculation take every path, whatever a tiny model's drafts are worth."""

import contextlib
import itertools

import torch

from fusewright.ops.dispatch import without_providers
from fusewright.runtime.speculation.length import DraftLength
from tests.support.models import tiny_model


def vary_drafts(monkeypatch, lengths=(3, 7, 0, 15, 1, 0, 0, 3, None, None, 7)):
    """`None` is a step without any draft, and 0 one whose draft is only scored."""
    turns = itertools.cycle(lengths)

    def choose(self, room):
        count = next(turns)
        count = count and min(count, max(self._costs))
        return (0, 0) if count is None else (max(count, 1), count)

    monkeypatch.setattr(DraftLength, "choose", choose)


def run_ahead(monkeypatch):
    """As on a GPU."""
    monkeypatch.setattr("fusewright.runtime.generate.can_run_ahead", lambda device: True)


def similar_model(family="qwen3", noise=0.01, **changes):
    """It mostly agrees with the `tiny_model`."""
    model = tiny_model(family, torch.float32, **changes)
    model.lm_head.weight.data += noise * torch.randn_like(model.lm_head.weight)
    return model


@contextlib.contextmanager
def uncompiled(*models):
    with contextlib.ExitStack() as stack:
        stack.enter_context(without_providers())
        for model in models:
            stack.enter_context(model.forward.uncompiled())
        yield
