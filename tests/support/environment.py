"""Importing this chooses the device. Without a GPU, kernels run in Triton's interpreter."""

import os

import torch

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")

if DEVICE.type == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"

    from tests.support import interpreter

    interpreter.install()
