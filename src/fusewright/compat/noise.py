"""What other libraries log about features that are not used here."""

import logging
import warnings

_PHRASES = ("Failed to load", "Skipping import", "is an Enum subclass")


def silence_libraries() -> None:
    """For a process of our own. Filters outlast torch's set-up of its loggers, which levels do not."""
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(_matters)
    # Inductor says this of RoPE's angles, which TF32 would spoil.
    warnings.filterwarnings("ignore", "TensorFloat32 tensor cores", UserWarning)


def _matters(record: logging.LogRecord) -> bool:
    return not any(phrase in record.getMessage() for phrase in _PHRASES)
