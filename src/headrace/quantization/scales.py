"""Turns the fp8 tensors of a state dict, with the scales that lie beside them, into packed weights."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from headrace.errors import CheckpointError
from headrace.quantization import fp8
from headrace.tensors.assemble import copy_as
from headrace.tensors.layout import CPU, Layout
from headrace.tensors.lazy import Lazy, from_source, is_packed, recipe_of
from headrace.tensors.source import Source
from headrace.tensors.spill import Spill
from headrace.tensors.subclass import inner_names

_UNUSED = re.compile(r"(input|output|activation|[qkv]|kv|prob)_scale(_ub)?|scale_input")
"""These say how to narrow activations and the cache, which stay wide here."""
_ORDINARY = re.compile(r"(.*_)?bias|running_(mean|var)|num_batches_tracked|_extra_state")
"""These belong to the model, whatever it calls their module."""
_COMFY = "comfy_quant"
_USUAL_BLOCK = 128
_OTHER_FORMATS = {
    "qweight": "GPTQ, AWQ or SVDQuant",
    "weight_packed": "compressed-tensors",
    "weight_scale_2": "NVFP4",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    **dict.fromkeys(("weight_scale", "weight_scale_inv", "scale_weight"), "scaled"),
}

Blocks = Sequence[Sequence[int]]
"""The rows and columns that a config says may share a scale."""


def fold_scales(
    state: Mapping[str, Any], expected: Callable[[], Mapping[str, Any]], where: str, blocks: Blocks = ()
) -> dict[str, Any]:
    """Every extra key beside an fp8 weight is used, known to be harmless, or refused.

    `expected` gives the model's own state: a module that holds fp8 or scales itself gets them as they are.
    """
    floats = [key for key, value in state.items() if _is_float(value)]
    coded = {key for key in floats if fp8.is_fp8(state[key].dtype) or _scales_in_file(state[key])}
    if not coded:
        return dict(state)
    own, spill = expected(), Spill()
    state = {key: value for key, value in state.items() if key in own or key.rpartition(".")[2] != "scaled_fp8"}
    extra = by_module(state.keys() - own.keys())
    stored = dict(state)
    scales_of = {key: [each for each in _scale_names(key, key in coded, own) if each in state] for key in floats}
    taken = {each for scales in scales_of.values() for each in scales}
    for key, scales in scales_of.items():
        as_is = (key in own and not _is_wide(own[key])) or any(each in own for each in scales)
        if as_is or key in taken or key not in state or not (scales or key in coded):
            continue
        try:
            if len(scales) > 1:
                raise ValueError(f"has two scales, {scales[0]!r} and {scales[1]!r}")
            for other in _beside(key, extra, stored.get):
                if other in state and other not in taken:
                    _drop_or_refuse(state, other)
            lost = [name for name in _scales_in_file(state[key]) if _module_of(key) + name not in own]
            if lost and not scales:
                raise CheckpointError(f"{where}: {key!r} has {lost[0]!r} beside it in its file. Pass that key too.")
            state[key] = _packed(state[key], state.pop(scales[0]) if scales else None, blocks, spill)
        except ValueError as error:
            raise CheckpointError(f"{where}: {key!r} {error}. This kind of fp8 is not read.") from error
    return state


def stated_blocks(quantization: Mapping[str, Any] | None) -> Blocks:
    """From a `quantization_config`."""
    quantization = quantization or {}
    groups = [group.get("weights") or {} for group in (quantization.get("config_groups") or {}).values()]
    blocks = [quantization.get("weight_block_size"), *(group.get("block_structure") for group in groups)]
    blocks += [(1, group["group_size"]) for group in groups if (group.get("group_size") or 0) > 0]
    return [list(map(int, block.split("x"))) if isinstance(block, str) else block for block in blocks if block]


def by_module(keys: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for key in sorted(keys):
        found[_module_of(key)].append(key)
    return dict(found)


def companions(key: str, keys: Mapping[str, Sequence[str]], get: Callable[[str], Any]) -> list[str]:
    """What an fp8 tensor may need to mean anything, by the names within its module. `keys` is from `by_module`."""
    names = [other.removeprefix(_module_of(key)) for other in _beside(key, keys, get)]
    return [name for name in names if not (_UNUSED.fullmatch(name) or _ORDINARY.fullmatch(name) or name == _COMFY)]


def _module_of(key: str) -> str:
    return key[: key.rfind(".") + 1]


def _beside(key: str, keys: Mapping[str, Sequence[str]], get: Callable[[str], Any]) -> list[str]:
    """A `weight` has its module to itself. Any other tensor has the keys that extend its name, but for its like."""
    module = _module_of(key)
    near = [other for other in keys.get(module, ()) if other != key]
    if key != f"{module}weight":
        near = [other for other in near if other.startswith(f"{key}_")]
        near = [other for other in near if getattr(get(other), "dtype", None) != get(key).dtype]
    return [*near, *keys.get(f"{key}.", ())]


def _scales_in_file(value: torch.Tensor) -> list[str]:
    """Also of a view or a cast of the codes."""
    source = value._cell.source if isinstance(value, Lazy) and not is_packed(value) else None
    return [name for leaf in source.leaves() for name in leaf.companions] if source else []


def _scale_names(key: str, coded: bool, own: Mapping[str, Any]) -> list[str]:
    names, module = [f"{key}_scale", f"{key}_scale_inv"], _module_of(key)
    if key == f"{module}weight":
        names.append(f"{module}scale_weight")
        if coded and f"{module}scale" not in own:
            names.append(f"{module}scale")
    return names


def refuse_other_formats(keys: Sequence[str], where: str) -> None:
    """For keys that the model has no place for."""
    for key in keys:
        if kind := _OTHER_FORMATS.get(key.rpartition(".")[2]):
            raise CheckpointError(
                f"{where}: {key!r} belongs to a {kind} format that is not read into this model. "
                "Use a 16-bit, fp8 or GGUF checkpoint."
            )


def _is_float(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or inner_names(value):
        return False
    return (_is_wide(value) or fp8.is_fp8(value.dtype)) and value.numel() > 0


def _is_wide(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype.itemsize > 1


def _drop_or_refuse(state: dict[str, Any], key: str) -> None:
    name = key.rpartition(".")[2]
    if name == _COMFY:
        if (kind := json.loads(bytes(state.pop(key).tolist())).get("format")) not in ("float8_e4m3fn", "float8_e5m2"):
            raise ValueError(f"is in ComfyUI's format {kind!r}")
    elif _UNUSED.fullmatch(name):
        del state[key]
    elif not _ORDINARY.fullmatch(name):
        raise ValueError(f"comes with {key!r}, whose meaning is not known")


def _packed(weight: torch.Tensor, scale: torch.Tensor | None, blocks: Blocks, spill: Spill) -> Any:
    shape = tuple(weight.shape)
    columns, sizes = (shape or (1,))[-1], (1, 1)
    if scale is None:
        pass
    elif not _is_float(scale) or (scale.dtype.itemsize == 1 and scale.shape[0] == shape[0] < scale.numel()):
        raise ValueError(f"has scales of {scale.dtype}, as the MX formats do")
    elif scale.numel() == 1:
        sizes = (weight.numel() // columns, columns)
    elif shape and scale.numel() == scale.shape[0] == shape[0]:
        columns = math.prod(shape[1:])
        sizes = (1, columns)
    elif len(shape) == 3 and scale.shape[0] == shape[0]:  # Experts.
        return torch.stack([_packed(weight[at], scale[at], blocks, spill) for at in range(shape[0])])
    elif len(shape) == scale.dim() == 2:
        rows, span = (_block(shape[dim], scale.shape[dim], {block[dim] for block in blocks}) for dim in (0, 1))
        sizes = (rows, span)
    else:
        raise ValueError(f"of shape {shape} has scales of shape {tuple(scale.shape)}")
    scales = None if scale is None else (_source_of(scale, spill), scale.dtype)
    source = fp8.scaled(_source_of(weight, spill), weight.dtype, columns, scales, sizes)
    return from_source(source, Layout.row_major(torch.float32, shape), CPU, spill)


def _block(size: int, count: int, stated: set[int]) -> int:
    """How many rows or columns share a scale. The last block may be short, so their count does not always tell."""
    if count in (1, size):
        return size // count
    likely = stated or {*(2**power for power in range(16)), size // count * (size % count == 0)}
    fitting = sorted(block for block in likely if block > 0 and -(-size // block) == count)
    if not stated and _USUAL_BLOCK in fitting:
        return _USUAL_BLOCK
    if len(fitting) == 1:
        return fitting[0]
    doubt = f", for blocks of {' or '.join(map(str, fitting))}, and no config says which" if fitting else ""
    raise ValueError(f"has {count} scales along a side of {size}{doubt}")


def _source_of(tensor: torch.Tensor, spill: Spill) -> Source:
    """Its bytes in row-major order. What is only in memory goes to a file."""
    if isinstance(tensor, Lazy) and (recipe := recipe_of(tensor)):
        return copy_as(recipe, Layout.row_major(tensor.dtype, tensor.shape))
    return spill.write([tensor.detach().clone(memory_format=torch.contiguous_format).view(-1).view(torch.uint8)])
