"""Matches a checkpoint to a module by the rules of `load_state_dict`, without changing the module."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from headrace import torch_private
from headrace.errors import CheckpointError, OptionError
from headrace.formats.checkpoint import Checkpoint
from headrace.formats.messages import some
from headrace.quantization.schemes.config import READ, Stated, stated_beside
from headrace.quantization.schemes.folding import fold_scales, refuse_other_formats
from headrace.runtime.model.binding import placeholder_of
from headrace.runtime.model.distributed import left_to_fsdp
from headrace.runtime.model.inventory import SMALLEST_WEIGHT
from headrace.tensors.assemble import copy_as
from headrace.tensors.layout import CPU, Layout
from headrace.tensors.lazy import Lazy, from_source, real, recipe_of
from headrace.tensors.shards import is_sharded, local_of, shard_of, sharded_like
from headrace.tensors.source import Missing
from headrace.tensors.spill import Spill
from headrace.tensors.subclass import inner_names

State = dict[str, Any]
Translate = Callable[[nn.Module, State, str], State]
"""How a higher layer renames the tensors of files that other programs wrote, for the models that it knows."""


@dataclass
class Match:
    values: dict[int, torch.Tensor] = field(default_factory=dict)
    """New values, by the identity of the module's tensors."""
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    checkpoint: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """All of a transformers model's, with the tensors that it has no place for, such as a prediction head's."""

    def include(self, component: str, other: "Match") -> None:
        self.values.update(other.values)
        self.missing += [f"{component}.{key}".lstrip(".") for key in other.missing]
        self.unexpected += [f"{component}.{key}".lstrip(".") for key in other.unexpected]


def match(
    module: nn.Module, checkpoint: Any, prefix: str, strict: bool, translate: Translate, is_part: bool = False
) -> Match:
    """With `is_part`, the checkpoint may be a bigger model's, and what it has besides is no mismatch."""
    if left_to_fsdp([module]):
        raise OptionError("FSDP holds its own weights, so checkpoint= cannot fill them. Load them before offloading.")
    if isinstance(checkpoint, str | os.PathLike):
        checkpoint = Checkpoint(checkpoint)
    if not isinstance(checkpoint, Mapping):
        raise OptionError(
            f"checkpoint= takes a path or a mapping of names to tensors, not {type(checkpoint).__name__}."
        )
    where, stated = "The checkpoint", Stated()
    if isinstance(checkpoint, Checkpoint):
        where, stated = checkpoint.path, stated_beside(checkpoint.path)
        if prefix and checkpoint.is_pickled and not any(key.startswith(_dotted(prefix)) for key in checkpoint):
            whole = Checkpoint(where, whole=True)
            checkpoint = whole if any(key.startswith(_dotted(prefix)) for key in whole) else checkpoint
    if prefix and any(key.startswith(_dotted(prefix)) for key in checkpoint):
        prefix = _dotted(prefix)
    state = fold_scales(_under(prefix, checkpoint, where), module.state_dict, where, stated)
    saved = {
        f"{path}.".lstrip("."): version for path, version in (getattr(checkpoint, "_metadata", None) or {}).items()
    }
    versions = {path.removeprefix(prefix): version for path, version in saved.items() if path.startswith(prefix)}
    return match_state(module, translate(module, state, where), strict, where, versions, is_part)


def match_state(
    module: nn.Module, state: State, strict: bool, where: str, versions: Mapping[str, Any], is_part: bool = False
) -> Match:
    """For tensors that have the module's names, and their scales folded in. `versions` is by the modules' prefixes."""
    result, errors = Match(), list[str]()
    with _restored(module) as entries:
        _load(module, state, "", versions, result, errors)
        for key, table, name, old in entries:
            if (new := table.get(name)) is not None and new is not old:
                _refuse_packed(where, key, old, new)
                if is_sharded(new) and not is_sharded(old):
                    raise CheckpointError(f"{where}: {key!r} is a DTensor. Parallelize the model before offloading it.")
                result.values[id(old)] = _for_tensor(old, new.detach())
    refuse_other_formats(result.unexpected, where)
    if errors:
        raise CheckpointError(f"{where} does not match the model: {some(errors, lambda error: error.rstrip('. '))}")

    filled = {key for key, _, _, old in entries if id(old) in result.values}  # A tied weight needs only one name.
    result.missing = [key for key in result.missing if key not in filled]
    if strict and (result.missing or (result.unexpected and not is_part)):
        raise CheckpointError(_mismatch(where, result))
    for key, _, _, old in entries:
        if old.is_meta and isinstance(old, nn.Parameter) and id(old) not in result.values:
            layout = Layout.row_major(old.dtype, local_of(old).shape)
            result.values[id(old)] = sharded_like(old, from_source(Missing(key, layout.nbytes), layout, CPU, Spill()))
    return result


def _dotted(prefix: str) -> str:
    return prefix.removesuffix(".") + "."


def _under(prefix: str, checkpoint: Mapping[str, Any], where: str) -> State:
    state = {key.removeprefix(prefix): checkpoint[key] for key in checkpoint if key.startswith(prefix)}
    if prefix and not state:
        raise CheckpointError(f"{where} has no tensor under prefix={prefix!r}. It has {some(list(checkpoint))}.")
    return state


@contextmanager
def _restored(module: nn.Module) -> Iterator[list[tuple[str, State, str, torch.Tensor]]]:
    """Gives every tensor's full name, table, name and self, and puts them all back afterwards."""
    owners = [
        (f"{path}.{name}".lstrip("."), owner, table, name, placeholder_of(tensor))
        for path, owner in module.named_modules(remove_duplicate=False)
        for table in torch_private.tables(owner)[:2]
        for name, tensor in table.items()
        if tensor is not None
    ]
    try:
        yield [(key, table, name, tensor) for key, _, table, name, tensor in owners]
    finally:
        for _, owner, table, name, tensor in owners:
            if table.get(name) is not tensor:
                setattr(owner, name, tensor)


def _load(
    module: nn.Module, state: State, prefix: str, versions: Mapping[str, Any], result: Match, errors: list[str]
) -> None:
    """As `load_state_dict(assign=True)`, hooks included, but in time that grows with the keys and not their square."""
    if isinstance(extra := state.get(prefix + "_extra_state"), Lazy):
        state[prefix + "_extra_state"] = real(extra)
    torch_private.load_own_state(module, state, prefix, result.missing, result.unexpected, errors, versions.get(prefix))
    by_child: defaultdict[str, State] = defaultdict(dict)
    for key, value in state.items():
        by_child[key[len(prefix) :].partition(".")[0]][key] = value
    for name, child in torch_private.children(module):
        _load(child, by_child[name], f"{prefix}{name}.", versions, result, errors)
    torch_private.run_load_hooks(module, result.missing, result.unexpected)


def _for_tensor(old: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
    """The new values with the module's strides, and apart from the caller's tensor."""
    if is_sharded(old) and not is_sharded(new):
        return sharded_like(old, _for_tensor(local_of(old), shard_of(new, old)))
    if inner_names(new):
        return new
    wide = all(tensor.is_floating_point() and tensor.dtype.itemsize > 1 for tensor in (old, new))
    dtype = new.dtype if wide else old.dtype
    like = (
        torch.empty_like(old, dtype=dtype, device="meta")
        if old.shape == new.shape
        else torch.empty_like(new, device="meta")
    )
    if isinstance(new, Lazy) and (recipe := recipe_of(new)):
        return from_source(copy_as(recipe, Layout.of(like)), Layout.of(like), CPU, Spill())
    if isinstance(new, Lazy) or new.nbytes < SMALLEST_WEIGHT or Layout.of(like)[:3] != Layout.of(new)[:3]:
        return torch.empty_like(like, device=new.device).copy_(new)
    return new


def _refuse_packed(where: str, key: str, old: torch.Tensor, new: torch.Tensor) -> None:
    if new.dtype != old.dtype and new.dtype.itemsize == 1 and old.is_floating_point():
        raise CheckpointError(
            f"{where}: {key!r} is stored as {new.dtype}, in a quantization that is not read into this model. "
            f"Use a {READ} checkpoint."
        )


def _mismatch(where: str, result: Match) -> str:
    parts = [f"{where} does not match the model."]
    if result.missing:
        parts.append(f"It lacks {some(result.missing)}.")
    if result.unexpected:
        parts.append(f"The model has no place for {some(result.unexpected)}.")
    wanted = result.missing[0] if result.missing else None
    prefixes = [key.removesuffix(wanted) for key in result.unexpected if wanted and key.endswith("." + wanted)]
    return " ".join([*parts, f"Try prefix={prefixes[0]!r}." if prefixes else "Pass strict=False to load the rest."])
