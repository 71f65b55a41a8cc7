"""SmolLM2's real weights. `FUSEWRIGHT_TEST_MODEL` names a local copy, or a cut, to use instead."""

import os

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.environment import DEVICE

NAME = os.environ.get("FUSEWRIGHT_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


def load(dtype=torch.bfloat16, **changes):
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype, **changes).to(DEVICE).eval()


def encode(text):
    return AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids.to(DEVICE)
