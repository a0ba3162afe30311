"""Tensors on the device, and CPU tensors over the same bytes."""

from collections.abc import Sequence

import torch

from simgpu import apple, memory
from simgpu.ledger import ledger

CPU = torch.device("cpu")
CPU_KERNEL = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_set = torch.ops.aten.set_.source_Storage_storage_offset


def on_device(tensor: torch.Tensor) -> bool:
    return not tensor.is_cpu and not tensor.is_meta


def extent(size: Sequence[int], stride: Sequence[int]) -> int:
    """How many elements lie between the first and the last, both included."""
    return 0 if 0 in size else 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))


def span(tensor: torch.Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    count = tensor.numel() if tensor.is_contiguous() else extent(tensor.shape, tensor.stride())
    return start, start + count * tensor.itemsize


def point(
    tensor: torch.Tensor, storage: torch.UntypedStorage, offset: int, size: Sequence[int], stride: Sequence[int]
) -> torch.Tensor:
    """`set_`, without bumping the version."""
    _set.redispatch(CPU_KERNEL, tensor, storage, offset, size, stride)
    return tensor


def empty(size: Sequence[int], stride: Sequence[int], dtype: torch.dtype, index: int) -> torch.Tensor:
    if ledger.apple:
        apple.check_dtype(dtype)
    storage = memory.allocate(extent(size, stride) * dtype.itemsize, index)
    return point(_blank(dtype, index), storage, 0, size, stride)


class _Shell(torch.Tensor):
    __torch_dispatch__ = classmethod(lambda *args: NotImplemented)


def _blank(dtype: torch.dtype, index: int) -> torch.Tensor:
    """torch makes tensors only for the first device of a Python backend, but wrappers for any."""
    if not index:
        return torch._C._acc.create_empty_tensor((0,), dtype)
    shell = torch.Tensor._make_wrapper_subclass(_Shell, (0,), dtype=dtype, device=torch.device("sim", index))
    with (
        torch._C._DisableTorchDispatch(),
        torch._C.DisableTorchFunction(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        return torch.ops.aten.alias.default(shell)


def resize(tensor: torch.Tensor, size: Sequence[int], stride: Sequence[int]) -> torch.Tensor:
    """Unlike on CUDA, a tensor that outgrows its storage leaves its views behind."""
    storage, offset = tensor.untyped_storage(), tensor.storage_offset()
    needed = (offset + extent(size, stride)) * tensor.itemsize
    if needed > storage.nbytes():
        old, storage = storage, memory.allocate(needed, tensor.device.index)
        _host_storage(storage)[: old.nbytes()].copy_(_host_storage(old))
    return point(tensor, storage, offset, size, stride)


def _host_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())


def mirror(tensor: torch.Tensor) -> torch.Tensor:
    """The same bytes as a CPU tensor, which does not keep them alive."""
    if tensor.numel() == 0:
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)
    result = torch.empty(0, dtype=tensor.dtype)
    result.set_(_host_storage(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride())
    result = result.conj() if tensor.is_conj() else result
    return torch._neg_view(result) if tensor.is_neg() else result
