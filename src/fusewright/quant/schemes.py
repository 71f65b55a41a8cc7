"""What a checkpoint's `quantization_config` says of each layer."""

import fnmatch
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from fusewright.errors import ModelError
from fusewright.ops.weight import BLOCK, INT_GROUPS, MX_GROUP, NV_GROUP

_ANY = ".*"


@dataclass(frozen=True)
class Scheme:
    layout: str  # of the stored tensors, in `stored.LAYOUTS`
    format: str  # of the weight, in `weight.WEIGHT_ONLY`
    group: int = 0  # the columns under one scale; 0 is all
    rows: int = 1  # likewise
    zero_points: bool = False
    inputs: Any = None  # how an FP8 layer quantizes them: "token", "static" or "group"
    wide_inputs: bool = False  # the checkpoint quantizes them in a way that no kernel of ours does


FP8_DYNAMIC = Scheme("plain", "fp8", inputs="token")
Rule = tuple[str, Scheme | None]  # a pattern for `re.match`; None is not quantized


@dataclass(frozen=True)
class Description:
    rules: Sequence[Rule]  # the first that matches counts

    @classmethod
    def of(cls, stored: dict[str, Any]) -> "Description":
        method = stored["quant_method"]
        try:
            rules = list(METHODS[method](stored))
            for pattern, _ in rules:
                re.compile(pattern)
        except (KeyError, TypeError, AttributeError, re.error) as error:
            raise ModelError(f"its {method} settings are damaged: {type(error).__name__} {error}") from error
        return cls(rules)

    @property
    def schemes(self) -> set[Scheme]:
        return {scheme for _, scheme in self.rules if scheme}

    def scheme(self, *names: str, is_stored: bool = False) -> Scheme | None:
        """For a layer by any of its names. One that `is_stored` quantized is never ignored."""
        rules = (rule for rule in self.rules if rule[1] or not is_stored)
        return next(
            (scheme for pattern, scheme in rules if any(re.match(pattern, name) for name in names)), None
        )


def _require(holds: Any, option: str, given: Any) -> None:
    if not holds:
        raise ModelError(f"its quantization has {option}={given!r}, which Fusewright cannot run")


def _integers(layout: str, bits: int, group: int | None, **options: Any) -> Scheme:
    _require(bits in (4, 8), "bits", bits)
    _require(group in (None, -1, *INT_GROUPS), "group_size", group)
    return Scheme(layout, f"int{bits}", max(group or 0, 0), **options)


def target_pattern(target: str) -> str:
    """Of compressed-tensors: a pattern, a layer's name, or a class."""
    if target.startswith("re:"):
        return target.removeprefix("re:")
    return _ANY if target == "Linear" else re.escape(target) + "$"


def _compressed_tensors(stored: dict[str, Any]) -> Iterator[Rule]:
    sparsity = (stored.get("sparsity_config") or {}).get("format", "dense")
    _require(sparsity == "dense", "sparsity_config.format", sparsity)
    _require(not stored.get("transform_config"), "transform_config", "a rotation")
    yield from ((target_pattern(name), None) for name in stored.get("ignore") or ())
    groups = [group for group in (stored.get("config_groups") or {}).values() if group.get("weights")]
    rules = [
        (target_pattern(target), compressed_scheme(group, stored.get("format")))
        for group in groups
        for target in group["targets"]
    ]
    yield from sorted(rules, key=lambda rule: rule[0] == _ANY)


def compressed_scheme(group: dict[str, Any], format: str | None) -> Scheme:
    weights, inputs, format = (
        group["weights"],
        group.get("input_activations") or {},
        group.get("format") or format,
    )
    bits, strategy, size = weights["num_bits"], weights.get("strategy"), weights.get("group_size")
    _require(not group.get("output_activations"), "output_activations", "quantized")
    _require(format != "marlin-24", "format", format)
    _require(strategy in ("tensor", "channel", "group", "tensor_group", "block"), "strategy", strategy)
    rows, asymmetric = int(strategy != "tensor"), not weights.get("symmetric", True)
    if weights.get("type", "int") == "int":
        _require(strategy in ("channel", "group") or not (rows or asymmetric), "strategy", strategy)
        is_packed = bits != 8 or format == "pack-quantized" or (format == "mixed-precision" and not inputs)
        _require(bits == 8 or format not in ("int-quantized", "naive-quantized"), "format", format)
        layout = "pack-quantized" if is_packed else "plain"
        return _integers(layout, bits, size, rows=rows, zero_points=asymmetric, wide_inputs=bool(inputs))
    _require(not asymmetric, "symmetric", False)
    if bits == 4:
        _require(size in (NV_GROUP, MX_GROUP), "group_size", size)
        return Scheme("fp4", "nvfp4" if size == NV_GROUP else "mxfp4", size, wide_inputs=bool(inputs))
    _require(bits == 8, "num_bits", bits)
    _require("group" not in strategy, "strategy", f"FP8 by {strategy}")
    in_fp8 = bool(inputs) and (inputs["type"], inputs["num_bits"]) == ("float", 8)
    if strategy == "block":
        _require(
            list(weights["block_structure"]) == [BLOCK] * 2, "block_structure", weights["block_structure"]
        )
        kind = "group" if in_fp8 and inputs.get("dynamic") and inputs.get("group_size") == BLOCK else None
        return Scheme("plain", "fp8", BLOCK, BLOCK, inputs=kind, wide_inputs=bool(inputs and not kind))
    is_known = in_fp8 and inputs.get("strategy") in ("tensor", "token")
    kind = ("token" if inputs.get("dynamic") else "static") if is_known else None
    return Scheme("plain", "fp8", 0, rows, inputs=kind, wide_inputs=bool(inputs and not kind))


def _skipped(stored: dict[str, Any]) -> Iterator[Rule]:
    """Substrings, in which a star stands for anything."""
    for name in stored.get("modules_to_not_convert") or ():
        yield _ANY + _ANY.join(map(re.escape, name.split("*"))), None
    if not stored.get("lm_head"):
        yield r"(.*\.)?lm_head$", None


def _gptq(stored: dict[str, Any]) -> Iterator[Rule]:
    layout = stored.get("checkpoint_format") or stored.get("format") or "gptq"
    layout = "marlin" if stored.get("is_marlin_format") else layout
    _require(layout in ("gptq", "gptq_v2"), "checkpoint_format", layout)
    _require(stored.get("pack_dtype", "int32") == "int32", "pack_dtype", stored.get("pack_dtype"))
    _require(not stored.get("rotation"), "rotation", stored.get("rotation"))
    yield from _skipped(stored)
    for pattern, changes in [*(stored.get("dynamic") or {}).items(), (_ANY, {})]:
        if pattern.startswith("-:"):
            yield pattern[2:], None
        else:
            own = stored | changes
            yield (
                pattern.removeprefix("+:"),
                _integers(layout, own["bits"], own.get("group_size"), zero_points=True),
            )


def _awq(stored: dict[str, Any]) -> Iterator[Rule]:
    version, bits = (
        stored.get("version") or stored.get("format") or "gemm",
        stored.get("bits", stored.get("w_bit")),
    )
    _require(version.lower() == "gemm", "version", version)
    _require(bits == 4, "bits", bits)
    yield from _skipped(stored)
    yield _ANY, _integers("awq", 4, stored.get("group_size", stored.get("q_group_size")), zero_points=True)


def _mxfp4(stored: dict[str, Any]) -> Iterator[Rule]:
    yield from _skipped(stored)
    yield r".*\.experts\b", Scheme("mxfp4", "mxfp4", MX_GROUP)


def _modelopt(stored: dict[str, Any]) -> Iterator[Rule]:
    own = stored.get("quantization") or stored
    algorithm = own.get("quant_algo")
    _require(algorithm in ("NVFP4", "W4A16_NVFP4", "FP8"), "quant_algo", algorithm)
    yield from (
        (fnmatch.translate(name), None) for name in own.get("exclude_modules") or own.get("ignore") or ()
    )
    nvfp4 = Scheme("modelopt", "nvfp4", NV_GROUP, wide_inputs=algorithm == "NVFP4")
    yield _ANY, Scheme("plain", "fp8", rows=0, inputs="static") if algorithm == "FP8" else nvfp4


METHODS: dict[str, Callable[[dict[str, Any]], Iterator[Rule]]] = {
    "compressed-tensors": _compressed_tensors,
    "gptq": _gptq,
    "awq": _awq,
    "mxfp4": _mxfp4,
    "modelopt": _modelopt,
}


def compressed_tensors_config(scheme: Scheme, ignored: list[str]) -> dict[str, Any]:
    """What `quantize=` makes, in the words of compressed-tensors."""
    if scheme.format == "fp8":
        fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
        weights, inputs = (
            fp8 | {"strategy": "channel", "dynamic": False},
            fp8 | {"strategy": "token", "dynamic": True},
        )
    else:
        weights = {
            "num_bits": 4,
            "type": "int",
            "symmetric": True,
            "strategy": "group",
            "group_size": scheme.group,
        }
    group = {
        "targets": ["Linear"],
        "weights": weights,
        "input_activations": inputs if scheme.inputs else None,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized" if scheme.inputs else "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignored,
    }
