"""What a `quantization_config` says that the tensors themselves do not."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

READ = "16-bit, fp8, MXFP8, MXFP4, NVFP4, int8, AWQ, GPTQ or GGUF"
"""For the advice in errors."""
BITS = (2, 4, 8)
"""The widths of integer codes that are read."""

_FORMATS = {
    **dict.fromkeys(("fp8", "mxfp8", "fbgemm_fp8", "mxfp4"), ("", "")),
    "quanto": ("weights weights_dtype", r"|int8|float8"),
    "awq": ("checkpoint_format version format", r"|gemm"),
    "gptq": ("checkpoint_format format", r"|gptq|gptq_v2"),
    "auto-round": ("packing_format", r"auto_round(:auto_gptq|:auto_awq|:gptqmodel)?"),
    "compressed-tensors": ("format", r"|mixed-precision|(int|float|naive|pack|nvfp4-pack|mxfp4-pack|mxfp8)-quantized"),
    "modelopt": (
        "quant_algo quant_type",
        r"|mixed_precision|fp8|fp8_per_channel_per_token|mxfp8|w8a16|nvfp4_awq|(w4a16_|w4a8_)?(nv|mx)fp4(_fp8)?",
    ),
}
"""The methods that are read. For each, the keys that may name its format, and those formats that are read."""
_NEED_THEIR_LIBRARY = ("transform_config", "rotation_config", "rotation", "adapter")
"""Settings under which a layer computes more than a product with its weight."""
_ZEROS_AS_THEY_ARE = ("gptq_v2", "auto_round", "auto_round:gptqmodel")


@dataclass(frozen=True)
class Stated:
    method: str | None = None
    unread: str | None = None
    """The name of the quantization, if it is one that is not read."""
    blocks: tuple[tuple[int, int], ...] = ()
    """The rows and columns that may share a scale."""
    bits: frozenset[int] = frozenset()
    zeros_less_one: bool | None = None
    """Whether GPTQ's zero points were saved less one, as all but its later formats do. None if that is not known."""

    @property
    def is_known(self) -> bool:
        return self.method in _FORMATS


def stated_in(config: Any) -> Stated:
    """`config` is a `quantization_config`: a mapping, a library's object, or None."""
    config = config.to_dict() if hasattr(config, "to_dict") else config
    if not config:
        return Stated()
    try:
        return _stated(config)
    except (AttributeError, TypeError, ValueError, OverflowError):
        return Stated("malformed", "a malformed quantization_config")


def stated_beside(checkpoint: str) -> Stated:
    """What the configs in a checkpoint's folder say. AutoGPTQ has a file of its own."""
    path = Path(checkpoint).expanduser()
    folder = path if path.is_dir() else path.parent
    config, of_gptq = _json_in(folder / "config.json"), _json_in(folder / "quantize_config.json")
    text = config.get("text_config")
    found = config.get("quantization_config") or (isinstance(text, dict) and text.get("quantization_config"))
    return stated_in(found or (of_gptq and {"quant_method": "gptq"} | of_gptq))


def _json_in(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError):
        return {}
    return found if isinstance(found, dict) else {}


def _stated(config: Mapping[str, Any]) -> Stated:
    method = _method(config)
    groups = list((config.get("config_groups") or {}).values())
    weights = [config, *(group.get("weights") or {} for group in groups)]
    keys = _FORMATS[method][0].split() if method in _FORMATS else []
    formats = [next((_word(config[key]) for key in keys if config.get(key)), "")]
    formats += [_word(group["format"]) for group in groups if group.get("format") not in (None, "dense")]
    blocks = [settings.get(key) for settings in weights for key in ("weight_block_size", "block_structure")]
    blocks += [(1, size) for settings in weights if (size := settings.get("group_size") or 0) > 0]
    sides = [block.split("x") if isinstance(block, str) else block for block in blocks if block]
    bits = frozenset(int(count) for settings in weights if (count := settings.get("bits") or settings.get("num_bits")))
    return Stated(
        method,
        _unread(config, method, formats, bits) if method in _FORMATS else repr(method),
        tuple((int(rows), int(columns)) for rows, columns in sides),
        bits,
        not set(formats) & set(_ZEROS_AS_THEY_ARE) if method in ("gptq", "auto-round") else None,
    )


def _method(config: Mapping[str, Any]) -> str:
    if method := config.get("quant_method"):
        return re.sub(r"^modelopt_.*", "modelopt", _word(method))
    if config.get("quant_algo"):
        return "modelopt"
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        return "bitsandbytes"
    return "mlx" if config.keys() >= {"bits", "group_size"} else "an unnamed method"


def _word(value: Any) -> str:
    """Libraries hold these as enums, and write them in either case."""
    return str(getattr(value, "value", value)).strip().lower()


def _unread(config: Mapping[str, Any], method: str, formats: list[str], bits: frozenset[int]) -> str | None:
    details = [
        f"in the format {name or 'unnamed'!r}" for name in formats if not re.fullmatch(_FORMATS[method][1], name)
    ]
    details += [f"at {count} bits" for count in sorted(bits.difference(BITS))]
    details += [f"with a {key!r}" for key in _NEED_THEIR_LIBRARY if config.get(key)]
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        details.append(f"with the sparsity {sparsity!r}")
    if method == "auto-round" and (kind := config.get("data_type", "int")) != "int":
        details.append(f"in {kind!r}")
    if method == "awq" and bits - {4}:
        details.append(f"at {max(bits - {4})} bits")
    return f"{method!r} {details[0]}" if details else None
