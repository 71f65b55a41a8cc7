"""The optimized model against the unmodified one, on real text."""

from fusewright.verify.text import read_passages, token_windows
from fusewright.verify.verdict import Verification, verify

__all__ = ["Verification", "read_passages", "token_windows", "verify"]
