"""fp8 codes."""

import functools

import torch

from headrace.quantization.description import ALL, Format, Plane

E4M3 = torch.float8_e4m3fn


def is_fp8(dtype: torch.dtype) -> bool:
    return str(dtype).startswith("torch.float8")


@functools.cache
def scaled_rows(dtype: torch.dtype) -> Format:
    """Each row's codes are followed by its scale, in fp32."""
    value = Plane(0, 1).real(dtype) * Plane(1, 4, ALL).real(torch.float32)
    return Format(str(dtype).removeprefix("torch."), value, interleaved=True)
