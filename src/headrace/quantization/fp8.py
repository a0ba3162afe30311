"""fp8 codes times scales."""

import functools

import torch

from headrace.quantization.description import ALL, Format, Plane
from headrace.quantization.packed import Packed
from headrace.tensors.source import Source

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def is_fp8(dtype: torch.dtype) -> bool:
    return str(dtype).startswith("torch.float8")


def scaled(
    codes: Source,
    dtype: torch.dtype,
    columns: int,
    scales: tuple[Source, torch.dtype] | None = None,
    block: tuple[int, int] = (1, 1),
) -> Packed:
    """Rows of `dtype`, with a scale for each `block` of rows and columns if there are any."""
    if dtype == torch.float64:
        codes, dtype = codes.cast(dtype, torch.float32), torch.float32
    if scales is None:
        return Packed([codes], format_of(dtype), columns)
    if scales[1] == torch.float64:
        scales = scales[0].cast(torch.float64, torch.float32), torch.float32
    rows = codes.nbytes // dtype.itemsize // columns
    block = ALL if block[0] >= rows else block[0], ALL if block[1] >= columns else block[1]
    return Packed([codes, scales[0]], format_of(dtype, scales[1], block), columns)


@functools.cache
def format_of(
    dtype: torch.dtype, scales: torch.dtype | None = None, block: tuple[int, int] = (1, ALL), interleaved: bool = False
) -> Format:
    """With `interleaved`, each row's scales follow its codes."""
    value = Plane(0, dtype.itemsize).real(dtype)
    if scales is not None:
        value *= Plane(1, scales.itemsize, block[1], block[0]).real(scales)
    return Format(str(dtype).removeprefix("torch."), value, interleaved)
