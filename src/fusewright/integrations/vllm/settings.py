"""The switch, and how it combines with vLLM's own flags."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Self

from fusewright.config import Config, as_tuple
from fusewright.config_text import read_settings
from fusewright.errors import ConfigError, unknown_name

logger = logging.getLogger("vllm.fusewright")  # under vLLM's, whose handlers and level it shares
SWITCH = "FUSEWRIGHT_VLLM"
KERNELS = ("norm", "fp8_linear", "packed_linear", "moe")
SHARED_FLAGS = ("fuse_norm_quant", "fuse_act_quant", "fuse_act_padding", "fuse_allreduce_rms")
_OFF, _ON = ("", "0", "false", "off"), ("1", "true", "on")


@dataclass(frozen=True)
class Settings:
    overrides: Mapping[str, Any]  # fields of `Config`
    kernels: tuple[str, ...] | None = None
    report: Path | None = None
    by_default: bool = False  # `kernels` are the default ones, which take only what they were measured on
    host_bound: range = range(0)  # the token counts that are left to vLLM

    @classmethod
    def from_environment(cls) -> Self | None:
        text = os.environ.get(SWITCH, "").strip()
        if text.lower() in _OFF:
            return None
        try:
            return cls({}) if text.lower() in _ON else cls._parse(text)
        except ConfigError as error:
            raise ConfigError(f"{SWITCH}: {error}") from None

    @classmethod
    def _parse(cls, text: str) -> Self:
        given = read_settings(text, [*(option.name for option in fields(Config)), "kernels", "report"])
        is_named = "kernels" in given
        kernels, report = as_tuple("kernels", given.pop("kernels", ())), given.pop("report", None)
        for name in kernels:
            if name not in KERNELS:
                raise unknown_name("kernel", name, KERNELS)
        if report is not None and (not isinstance(report, str) or Path(report).expanduser().is_dir()):
            raise ConfigError(f"report must be a file's path, not {report!r}")
        Config(**given)  # so that a bad value stops vLLM before it loads a model
        path = Path(report).expanduser().absolute() if report else None
        return cls(given, tuple(name for name in KERNELS if name in kernels) if is_named else None, path)

    @property
    def offered(self) -> tuple[str, ...]:
        return self.kernels or ()

    def config(self, **from_vllm: Any) -> Config:
        """What the switch says wins over what vLLM's flags do."""
        return Config(**from_vllm | dict(self.overrides))
