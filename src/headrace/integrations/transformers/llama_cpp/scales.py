"""Weights that have a scale beside their blocks, as those converted from NVFP4 do."""

from collections.abc import Container
from typing import Any

import torch

from headrace.errors import CheckpointError
from headrace.formats.messages import quote
from headrace.quantization.description import ALL, Format, Plane
from headrace.quantization.packed import Packed
from headrace.tensors.layout import CPU
from headrace.tensors.lazy import from_source, recipe_of
from headrace.tensors.spill import Spill


def fold(file: dict[str, Any], wanted: Container[str], where: str) -> None:
    """Moves each scale into its weight, which stays packed, unless the model has a place for it."""
    for name in [name for name in file if name.endswith((".scale", ".input_scale")) and name not in wanted]:
        module, _, kind = name.rpartition(".")
        if (weight := f"{module}.weight") in file:
            scale = file.pop(name)
            if kind == "scale":  # The other is for rounding activations, which stay wide here.
                file[weight] = _scaled(file[weight], scale, f"{where}: {quote(name)}")


def _scaled(weight: torch.Tensor, scale: torch.Tensor, where: str) -> torch.Tensor:
    """There is one number for the matrix, or for each expert."""
    blocks, numbers = recipe_of(weight), recipe_of(scale)
    fits = scale.dtype == torch.float32 and scale.numel() == weight.shape[:-2].numel() and weight.dim() > 1
    if not (fits and blocks and numbers and isinstance(blocks.source, Packed) and not numbers.source.packed):
        raise CheckpointError(
            f"{where} is a kind of scale that is not read. Use a file of another type, such as Q4_K_M."
        )
    *_, rows, columns = weight.shape
    plain = blocks.source.format
    factor = Plane(1, 4, ALL, rows if scale.numel() > 1 else ALL).real(torch.float32)
    scaled = Format(f"{plain.name} with a scale", plain.value * factor)
    return from_source(Packed([*blocks.source.inputs, numbers.source], scaled, columns), blocks.layout, CPU, Spill())
