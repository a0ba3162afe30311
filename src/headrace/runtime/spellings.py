"""The values of options as people type them. Without torch, so that the command can refuse a bad one at once."""

import re
from typing import Any

from headrace.errors import OptionError

READERS = ("auto", "direct", "buffered", "gds")

_DTYPE_NAMES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64"}
_DTYPE_NAMES |= {"float": "float32", "half": "float16", "double": "float64"}
_DTYPE_NAMES |= dict.fromkeys(("fp8", "float8", "e4m3", "e4m3fn", "fp8_e4m3", "fp8_e4m3fn"), "float8_e4m3fn")
_DTYPE_NAMES |= dict.fromkeys(("e5m2", "fp8_e5m2"), "float8_e5m2")
_DTYPES = {
    "dtype": ("compute in", ("bfloat16", "float16", "float32", "float64")),
    "storage_dtype": (
        "hold weights in",
        ("float8_e4m3fn", "float8_e5m2", "int8", "int4", "bfloat16", "float16", "float32"),
    ),
}


def dtype_name(option: str, value: Any) -> str | None:
    """torch's name for a value of `dtype` or `storage_dtype`. None means the checkpoint's."""
    if value is None or value == "auto":
        return None
    name = str(value).strip().lower().removeprefix("torch.")
    name, (purpose, allowed) = _DTYPE_NAMES.get(name, name), _DTYPES[option]
    if name not in allowed:
        raise OptionError(f"{option}={value!r} is not one to {purpose}. Use one of {', '.join(map(repr, allowed))}.")
    return name


def split_by_gpu(vram: Any) -> Any:
    """Makes a dict of "0=8GB,1=20GB". Anything else is returned as it is."""
    if not (isinstance(vram, str) and re.search("[=:]", vram)):
        return vram
    pairs = [re.fullmatch(r"\s*(.+?)\s*[=:]([^=:]*)", part) for part in vram.split(",")]
    if not all(pairs):
        raise OptionError(f"vram={vram!r} is not a size for each GPU. Write it like '0=8GB,1=20GB'.")
    return {pair[1]: pair[2] for pair in pairs if pair}


def choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    if value not in choices:
        raise OptionError(f"{name}={value!r} is not one of {', '.join(map(repr, choices))}.")
    return value
