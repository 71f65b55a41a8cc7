"""What Fusewright knows about a device. No other module tests the platform."""

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from fusewright.errors import unknown_name

if TYPE_CHECKING:
    import torch

KIB = 1024


@dataclass(frozen=True)
class Target:
    name: str
    vendor: Literal["nvidia", "amd", "none"]
    arch: str
    fp8_dtype: str | None  # the type that the tensor cores take, by its name in torch
    wave_size: int
    shared_memory: int  # the most that one program may use, in bytes
    cores: int
    multiplies_in_registers: bool = False  # NVIDIA's tensor cores before Hopper, and in its desktop GPUs

    @property
    def is_gpu(self) -> bool:
        return self.vendor != "none"

    @property
    def fp8_limit(self) -> float | None:
        return {"float8_e4m3fn": 448.0, "float8_e4m3fnuz": 240.0, None: None}[self.fp8_dtype]

    @property
    def max_warps(self) -> int:
        return 1024 // self.wave_size

    @property
    def max_stages(self) -> int:
        """With four, AMD's compiler takes any two products in a loop for attention's, and may abort."""
        return 3 if self.vendor == "amd" else 16

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel may start while the one before it drains (programmatic dependent launch)."""
        return self.vendor == "nvidia" and int(self.arch.removeprefix("sm_")) >= 90

    @property
    def has_block_matmul(self) -> bool:
        """Whether the vendor's library multiplies FP8 with a scale for each 128 x 128 block."""
        return self.arch == "sm_90"

    @property
    def fp8_casts(self) -> tuple[str, ...]:
        """The FP8 types that Triton can produce here, natively or in software."""
        if not self.is_gpu or self.fp8_dtype == "float8_e4m3fnuz":
            return ("float8_e4m3fn", "float8_e4m3fnuz")
        return (self.fp8_dtype,) if self.fp8_dtype else ()


_NAMED = {
    target.name: target
    for target in (
        Target("cpu", "none", "cpu", "float8_e4m3fn", 32, 64 * KIB, 1),
        Target("a100", "nvidia", "sm_80", None, 32, 163 * KIB, 108, multiplies_in_registers=True),
        Target("l40s", "nvidia", "sm_89", "float8_e4m3fn", 32, 99 * KIB, 142, multiplies_in_registers=True),
        Target("h100", "nvidia", "sm_90", "float8_e4m3fn", 32, 227 * KIB, 132),
        Target("h200", "nvidia", "sm_90", "float8_e4m3fn", 32, 227 * KIB, 132),
        Target("b200", "nvidia", "sm_100", "float8_e4m3fn", 32, 227 * KIB, 148),
        Target("5090", "nvidia", "sm_120", "float8_e4m3fn", 32, 99 * KIB, 170, multiplies_in_registers=True),
        Target("mi300x", "amd", "gfx942", "float8_e4m3fnuz", 64, 64 * KIB, 304),
        Target("mi355x", "amd", "gfx950", "float8_e4m3fn", 64, 160 * KIB, 256),
    )
}
_ALIASES = {"gfx942": "mi300x", "gfx950": "mi355x", "sm_89": "l40s", "sm_120": "5090"}


def named_target(name: str) -> Target:
    key = str(name).lower()
    key = _ALIASES.get(key, key)
    if key not in _NAMED:
        raise unknown_name("target", name, [*_NAMED, *_ALIASES])
    return _NAMED[key]


def describe_gpu(gpu: str, arch: str, wave_size: int, shared_memory: int, cores: int) -> Target:
    """The target for a GPU as its driver describes it."""
    words = gpu.lower().replace("-", " ").split()
    name = next((word for word in words if word in _NAMED), "-".join(words) or arch)
    if arch.startswith("gfx"):
        ocp = "float8_e4m3fn" if arch.startswith(("gfx95", "gfx12")) else None
        fp8_dtype = "float8_e4m3fnuz" if arch.startswith("gfx94") else ocp
        return Target(name, "amd", arch, fp8_dtype, wave_size, shared_memory, cores)
    capability = int(arch.removeprefix("sm_"))
    fp8_dtype = "float8_e4m3fn" if capability >= 89 else None
    return Target(
        name, "nvidia", arch, fp8_dtype, wave_size, shared_memory, cores, not 90 <= capability < 120
    )


@functools.cache
def detect_target(device: "torch.device") -> Target:
    """The target of a tensor's device. Every device without Triton support counts as a CPU."""
    import torch

    if device.type != "cuda":
        return _NAMED["cpu"]
    gpu = torch.cuda.get_device_properties(device)
    arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    shared_memory = getattr(gpu, "shared_memory_per_block_optin", 0) or gpu.shared_memory_per_block
    return describe_gpu(gpu.name, arch, gpu.warp_size, shared_memory, gpu.multi_processor_count)


def target_for(name: str | None, device: "torch.device") -> Target:
    """The target that a configuration names, or else the device's."""
    return named_target(name) if name else detect_target(device)


def default_device() -> "torch.device":
    import torch

    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def targets_in_use() -> list[Target]:
    """Every GPU that this process can see, once it has touched one."""
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    return [detect_target(torch.device("cuda", index)) for index in range(count)]
