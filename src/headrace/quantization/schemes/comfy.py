"""ComfyUI says how a layer is quantized in JSON: in a tensor beside the weight, or for all layers in the header."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

MARKER = "comfy_quant"
PLAIN_FP8 = ("float8_e4m3fn", "float8_e5m2")
_IN_HEADER = "_quantization_metadata"
_USUAL_ROTATION = 256


class Marker(NamedTuple):
    format: str | None = None
    """None stands for a layer that ComfyUI did not write."""
    rotation: int = 0
    """How many columns were rotated together before quantizing, if any were."""


def read_marker(tensor: torch.Tensor) -> Marker:
    try:
        fields = json.loads(bytes(tensor.tolist()))
        fields = (fields["params"] if isinstance(fields.get("params"), dict) else {}) | fields
        size = int(fields.get("convrot_groupsize", _USUAL_ROTATION))
    except (AttributeError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise ValueError(f"has a {MARKER!r} that is not ComfyUI's description of a layer") from error
    return Marker(str(fields.get("format") or "unnamed"), (size or -1) if fields.get("convrot") else 0)


def markers_in_header(metadata: Mapping[str, Any], dtypes: Mapping[str, str]) -> dict[str, bytes]:
    """The markers that the header stands for, by key, except those of plain fp8, which tell nothing.

    `dtypes` has the name of each tensor's dtype. An integer weight that the header leaves out is marked "unlisted":
    it may be listed under a name that was not recognized, and must not be taken for one that is not rotated.
    """
    if _IN_HEADER not in metadata:
        return {}
    try:
        layers = dict(json.loads(metadata[_IN_HEADER])["layers"])
    except (KeyError, TypeError, ValueError, RecursionError):
        layers = {}
    markers = {}
    for key, dtype in dtypes.items():
        *path, name = key.split(".")
        marker = ".".join([*path, MARKER])
        if name != "weight" or marker in dtypes or not dtype.startswith(("int8", "uint8", "float8")):
            continue
        names = (".".join(path[start:]) for start in range(len(path)))  # The header may leave out a prefix.
        fields = next((layers[layer] for layer in names if layer in layers), None)
        if fields is None:
            fields = {"format": PLAIN_FP8[0] if dtype.startswith("float8") else "unlisted"}
        fields = {"format": fields} if isinstance(fields, str) else fields
        if not (isinstance(fields, dict) and fields.get("format") in PLAIN_FP8 and not fields.get("convrot")):
            markers[marker] = json.dumps(fields).encode()
    return markers
