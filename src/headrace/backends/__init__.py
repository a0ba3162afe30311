"""Devices behind one small protocol."""

from collections.abc import Callable

import torch

from headrace.backends.base import Backend, Event, Stamp, making_rings
from headrace.backends.cpu import CpuBackend
from headrace.backends.cuda import CudaBackend
from headrace.backends.mps import MpsBackend
from headrace.backends.xpu import XpuBackend
from headrace.errors import OptionError

__all__ = [
    "BACKENDS",
    "Backend",
    "Event",
    "Stamp",
    "backend_for",
    "casts_in_kernels",
    "has_opaque_addresses",
    "lacks_bf16_attention",
    "making_rings",
    "redirects",
    "resolve_device",
]

BACKENDS: dict[str, Callable[[torch.device, bool], Backend]] = {
    "cpu": CpuBackend,
    "cuda": CudaBackend,
    "xpu": XpuBackend,
    "mps": MpsBackend,
}
GPUS = "cuda", "xpu", "mps"
"""In the order in which "auto" tries them."""

redirects: list[torch.device] = []
"""What stands in for CUDA in each `redirect_cuda` that is open, the innermost last."""


def resolve_device(value: str | int | torch.device, option: str = "device") -> torch.device:
    """The device that `value` names, as tensors on it report it."""
    if value == "auto":
        value = "cuda" if redirects else next((kind for kind in GPUS if getattr(torch, kind).is_available()), "cpu")
    try:
        device = torch.device("cuda", value) if isinstance(value, int) else torch.device(value)
    except (RuntimeError, TypeError):
        raise OptionError(
            f"{option}={value!r} is not a device. Use 'auto', 'cpu', 'mps', 'xpu', 'cuda' or 'cuda:1'."
        ) from None
    if device.type == "cuda" and redirects:
        return redirects[-1]
    if device.type not in BACKENDS:
        raise OptionError(f"{option}={value!r} is not supported. Use one of: {', '.join(BACKENDS)}.")
    if device.type == "cpu":
        return torch.device("cpu")
    api = torch.get_device_module(device)
    count = api.device_count() if api.is_available() else 0
    if (device.index or 0) >= count:
        raise OptionError(f"{option}={value!r} does not exist: PyTorch sees {count} such devices.")
    if device.index is None:
        return torch.device(device.type, api.current_device() if count > 1 else 0)  # MPS has no current device.
    return device


def backend_for(device: torch.device, pin: bool) -> Backend:
    return BACKENDS[device.type](device, pin)


def casts_in_kernels(device: torch.device) -> bool:
    """Whether an operator there takes tensors of mixed dtypes as they are, without wide copies of them."""
    return BACKENDS.get(device.type) is CudaBackend


def lacks_bf16_attention(device: torch.device) -> bool:
    """Before Ampere, torch's fused attention takes no bf16, and the fallback holds a score for each pair of tokens."""
    is_nvidia = BACKENDS.get(device.type) is CudaBackend and not torch.version.hip
    return is_nvidia and torch.get_device_module(device).get_device_capability(device) < (8, 0)


def has_opaque_addresses(device: torch.device) -> bool:
    """Whether an address there is only the handle of a buffer, so that no storage may start inside one."""
    return BACKENDS.get(device.type) is MpsBackend
