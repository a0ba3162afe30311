"""The Hadamard matrix that spreads outliers over a group of columns before quantizing, as ComfyUI's ConvRot has it.

It is symmetric and its own inverse, so a product may rotate its input and leave the weight as it is stored.
"""

import functools

import torch
from torch import Tensor

SIZES = (4, 16, 64, 256, 1024)


def rotate_exactly(values: Tensor, size: int) -> Tensor:
    """Each group of `size` contiguous fp32 values times the matrix, with the same bits on every device.

    The matrix is a Kronecker power of one of 4 by 4, which takes each value's mirror image from half the sum of four.
    """
    apart = 1
    while apart < size:
        a, b, c, d = values.view(-1, 4, apart).unbind(1)
        half = (a + b).add_(c + d).mul_(0.5)
        values = torch.stack([half - d, half - c, half - b, half - a], 1).view(values.shape)
        apart *= 4
    return values


def rotate(x: Tensor, size: int) -> Tensor:
    """The same for activations of any dtype, in one product."""
    dtype = torch.promote_types(x.dtype, torch.float32) if x.is_cpu else x.dtype
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        return (x.reshape(-1, size).to(dtype) @ _matrix(size, dtype, x.device)).to(x.dtype).view(x.shape)


@functools.cache
def _matrix(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return rotate_exactly(torch.eye(size, dtype=torch.float32, device="cpu"), size).to(device, dtype)
