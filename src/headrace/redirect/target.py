"""The device that stands in for CUDA."""

from typing import Any

import numpy
import torch

from headrace.backends import redirects


def target() -> torch.device:
    return redirects[-1]


def is_gpu() -> bool:
    return redirects[-1].type != "cpu"


def api() -> Any:
    """`torch.mps` or `torch.cpu`."""
    return torch.get_device_module(target())


def mapped(device: Any) -> Any:
    """The target if `device` is CUDA, by name, as an object or by number. Anything else is returned as it is."""
    if isinstance(device, str):
        is_cuda = device.partition(":")[0] == "cuda"
    else:
        is_cuda = type(device) in (int, numpy.int32, numpy.int64) or (
            isinstance(device, torch.device) and device.type == "cuda"
        )
    return redirects[-1] if is_cuda else device


def mapped_type(device_type: Any) -> Any:
    return target().type if mapped(device_type) is target() else device_type
