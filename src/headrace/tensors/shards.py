"""DTensors: which part of a whole tensor a rank has. Nothing here communicates."""

import sys
from typing import Any

import torch

from headrace.tensors.layout import runs_of


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Importing it is slow, and until then there are none.
    return isinstance(tensor, getattr(module, "DTensor", ()))


def local_of(tensor: Any) -> Any:
    """A DTensor's shard. Anything else is returned as it is."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def sharded_like(model: Any, local: torch.Tensor) -> torch.Tensor:
    """A DTensor laid out as `model` around `local`. If `model` is no DTensor, just `local`."""
    if not is_sharded(model):
        return local
    mesh, placements = model.device_mesh, model.placements
    return type(model).from_local(local, mesh, placements, run_check=False, shape=model.shape, stride=model.stride())


def shard_of(whole: torch.Tensor, model: Any) -> torch.Tensor:
    """What this rank has of `whole` when that is laid out as `model`. Of a lazy tensor, nothing is read."""
    for dim in range(whole.dim()) if is_sharded(model) else ():
        parts = [whole.narrow(dim, first, count) for first, count in runs_of(_indexes(model, dim)) or [(0, 0)]]
        whole = torch.cat(parts, dim) if parts[1:] else parts[0]
    return whole


def _indexes(model: Any, dim: int) -> list[int]:
    """This rank's along one dimension. Torch shards a row of numbers, so uneven and interleaved shards are its own."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    cuts = [hasattr(placement, "dim") and placement.dim % model.dim() == dim for placement in model.placements]
    numbers = torch.arange(model.shape[dim], device="cpu").view([-1 if at == dim else 1 for at in range(model.dim())])
    if any(cuts):
        placements = [placement if cut else Replicate() for placement, cut in zip(model.placements, cuts, strict=True)]
        numbers = distribute_tensor(numbers, model.device_mesh, placements, src_data_rank=None).to_local()
    return numbers.flatten().tolist()
