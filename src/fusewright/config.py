"""The frozen configuration: levels, one switch per fusion, providers and requirements."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from os import PathLike
from typing import Any, Self

from fusewright.config_text import read_settings
from fusewright.errors import ConfigError, unknown_name
from fusewright.target import named_target

BUILT_IN_PROVIDERS = ("aiter", "triton", "reference")
_CACHE_DTYPES = ("auto", "fp8")
_A_DAY = 86_400


def _switch(level: int, *parts: str) -> Any:
    """A switch that is on from `level` up, and that asks for sites holding all of `parts`."""
    return field(default=None, metadata={"level": level, "parts": parts})


@dataclass(frozen=True)
class Config:
    """How to optimize. A switch left at `None` follows the level; an explicit value wins."""

    level: int = 2
    providers: Sequence[Any] | None = None
    require: Sequence[str] = ()
    target: str | None = None
    dump: str | PathLike[str] | None = field(default=None, kw_only=True)
    fuse_norm_quant: bool | None = _switch(1, "rms_norm", "quant")
    fuse_act_quant: bool | None = _switch(1, "swiglu|geglu", "quant")
    fuse_act_padding: bool | None = _switch(1, "pad")
    fuse_allreduce_rms: bool | None = _switch(2, "all_reduce")
    eliminate_noops: bool | None = _switch(1)
    fuse_norm: bool | None = _switch(1, "rms_norm")
    fuse_add_norm: bool | None = _switch(1, "add", "rms_norm")
    fuse_act: bool | None = _switch(1, "swiglu|geglu")
    fuse_quant: bool | None = _switch(1, "quant")
    fuse_linear: bool | None = _switch(1, "linear")
    merge_projections: bool | None = _switch(1)
    fuse_attention: bool | None = _switch(1, "attention")
    fuse_rope: bool | None = _switch(1, "rope")
    fuse_norm_linear: bool | None = _switch(1, "rms_norm", "linear")
    fuse_rope_attention: bool | None = _switch(1, "rope", "attention")
    fuse_moe: bool | None = _switch(1, "moe")
    fuse_route: bool | None = _switch(1, "route")
    allreduce_max_bytes: int | None = None
    collective_timeout: float = 600.0
    compile_layers_once: bool | None = _switch(1)
    fuse_recurrent: bool | None = _switch(1, "conv|scan")
    fuse_sampling: bool | None = _switch(1)
    kv_cache_dtype: str = "auto"
    compile_prefill: bool | None = _switch(0)
    compile_cache_mib: int = 2048

    def __post_init__(self) -> None:
        if type(self.level) is not int or not 0 <= self.level <= 3:
            raise ConfigError(f"level must be 0, 1, 2 or 3, not {self.level!r}")
        for name in SWITCHES:
            if not isinstance(getattr(self, name), bool | None):
                raise ConfigError(f"{name} must be true, false or null, not {getattr(self, name)!r}")
        if self.kv_cache_dtype not in _CACHE_DTYPES:
            raise unknown_name("kv_cache_dtype", self.kv_cache_dtype, _CACHE_DTYPES)
        limit, timeout = self.allreduce_max_bytes, self.collective_timeout
        if limit is not None and (type(limit) is not int or limit < 0):
            raise ConfigError(f"allreduce_max_bytes must be a whole number from 0, or null, not {limit!r}")
        if type(size := self.compile_cache_mib) is not int or size < 0:
            raise ConfigError(f"compile_cache_mib must be a whole number from 0, not {size!r}")
        if type(timeout) not in (int, float) or not 0 < timeout <= _A_DAY:
            raise ConfigError(f"collective_timeout must be above 0 and at most {_A_DAY} s, not {timeout!r}")
        object.__setattr__(self, "require", as_tuple("require", self.require))
        for part in self.require:
            if part not in PARTS:
                raise unknown_name("part", part, PARTS)
        if self.providers is not None:
            object.__setattr__(self, "providers", as_tuple("providers", self.providers))
            for provider in self.providers:
                if provider not in BUILT_IN_PROVIDERS and not hasattr(provider, "declines"):
                    raise unknown_name("provider", provider, BUILT_IN_PROVIDERS)
        if not isinstance(self.dump, str | PathLike | None):
            raise ConfigError(f"dump must be a folder's path, not {self.dump!r}")
        if self.target is not None:
            object.__setattr__(self, "target", named_target(self.target).name)

    @classmethod
    def parse(cls, *sources: str | PathLike[str] | Mapping[str, Any]) -> Self:
        """Read JSON text, JSON files, mappings and `key=value` settings. Later sources win."""
        known = [option.name for option in fields(cls)]
        settings: dict[str, Any] = {}
        for source in sources:
            settings |= read_settings(source, known)
        return cls(**settings)

    def enabled(self, switch: str) -> bool:
        explicit = getattr(self, switch)
        if explicit is not None:
            return bool(explicit)
        # Asking for a fusion at level 0 brings what it is built on, or the request would do nothing.
        asked = any(getattr(self, other) for other in _BUILT_ON.get(switch, ()))
        return asked or self.level >= SWITCHES[switch]["level"]

    def to_dict(self) -> dict[str, Any]:
        """The level, and whatever differs from the defaults. `Config.parse` reads it back."""
        data: dict[str, Any] = {"level": self.level}
        for option in fields(self):
            value = getattr(self, option.name)
            if value != option.default and option.name != "dump":  # which changes no result
                is_list = isinstance(value, tuple)
                data[option.name] = [getattr(item, "name", item) for item in value] if is_list else value
        return data


SWITCHES = {option.name: option.metadata for option in fields(Config) if option.metadata}

_ON_NORM = ("fuse_norm_quant", "fuse_act_padding", "fuse_allreduce_rms")
_BUILT_ON = {
    "fuse_norm": ("fuse_add_norm", *_ON_NORM),
    "fuse_add_norm": _ON_NORM,
    "fuse_act": ("fuse_act_quant",),
    "fuse_attention": ("fuse_rope",),
    "fuse_moe": ("fuse_route",),
    "eliminate_noops": ("fuse_add_norm", "fuse_act_quant", *_ON_NORM),
}

ConfigLike = Config | str | PathLike[str] | Mapping[str, Any] | None


def as_config(config: ConfigLike) -> Config:
    if isinstance(config, Config):
        return config
    return Config() if config is None else Config.parse(config)


def as_tuple(name: str, value: object) -> tuple[Any, ...]:
    if isinstance(value, str):
        return tuple(item.strip() for item in value.split(",") if item.strip())
    if isinstance(value, list | tuple):
        return tuple(value)
    raise ConfigError(f"{name} must be a name or a list, not {value!r}")


# What can be required. "merge" and "fp8", the steps of `prepare`, skip some layers on purpose.
PARTS = (
    "all_reduce",
    "add",
    "rms_norm",
    "swiglu",
    "geglu",
    "quant",
    "pad",
    "linear",
    "moe",
    "route",
    "rope",
    "cache_write",
    "attention",
    "conv",
    "scan",
    "gated_norm",
)
