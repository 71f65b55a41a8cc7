"""A runner for the check of speculation, which gives every call after the first a draft to roll back."""

from typing import Any

import torch

from fusewright.runtime.runner import ModelRunner
from fusewright.runtime.speculation.steps import DraftSteps
from fusewright.runtime.workspace import Workspace

_WIDTH = 8


class RehearsingRunner(ModelRunner):
    """Each call's tokens are accepted, and followed by others that are not. Its outputs are plain ones."""

    _steps: DraftSteps | None = None

    def run(self, inputs: dict[str, Any]) -> Any:
        cursor, ids, run = self.cache.cursor, inputs["input_ids"], super().run
        if cursor.length == 0:
            return run(inputs)
        if self._steps is None:
            first = inputs | {"attention_mask": inputs["attention_mask"][:, : cursor.length + 1]}
            self._steps = DraftSteps(self, lambda **own: run(own), first, _WIDTH, Workspace(ids.device, None))
        count = ids.shape[1]
        wrong = ids[:, -1:].expand(-1, 0 if count == 1 and cursor.length % 2 else _WIDTH - count) // 2 + 1
        output = self._steps.run(torch.cat([ids, wrong], 1), cursor.length)
        self._steps.keep(ids.new_full([1], count))
        cursor.length += count
        output.logits = output.logits[:, count - 1 if inputs.get("logits_to_keep") == 1 else 0 : count]
        return output
