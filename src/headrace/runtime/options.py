"""The options of `offload` and `from_pretrained`, checked before anything is loaded."""

import difflib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, NoReturn

import torch
from torch import nn

from headrace.backends import resolve_device
from headrace.errors import OptionError
from headrace.planning.sizes import Size, parse_size
from headrace.runtime.spellings import READERS, choice, dtype_name, split_by_gpu
from headrace.transfer import gds

Pattern = str | type[nn.Module] | nn.Module

OF_ACCELERATE = ("device_map", "max_memory", "offload_folder", "offload_buffers", "offload_state_dict")
AUTO = Size(word="auto")


@dataclass(frozen=True)
class Options:
    device: torch.device
    ram: Size
    vram: Size
    offload_device: torch.device | None
    vram2: Size
    """The budget of the offload device, which users give as part of `vram`."""
    headroom: Size
    dtype: Mapping[str, torch.dtype | None]
    """By component or module name, with "default". None means the checkpoint's."""
    storage_dtype: Mapping[str, torch.dtype | None]
    fused: bool
    cpu_experts: bool | str
    keep: tuple[Pattern, ...]
    stream: tuple[Pattern, ...]
    blocks: tuple[Pattern, ...]
    blocks_to_swap: int | None
    swap_io_components: bool
    pin_memory: bool
    reader: str
    spill_dir: str | os.PathLike[str] | None
    on_pressure: Callable[[torch.device, int], object] | None

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        for name in given.keys() - NAMES:
            refuse_unknown(name, NAMES)

        def value(name: str, default: Any = None) -> Any:
            return default if given.get(name) is None else given[name]

        def checked(name: str, kind: Any, what: str, default: Any = None) -> Any:
            if given.get(name) is not None and not isinstance(given[name], kind):
                raise OptionError(f"{name}={given[name]!r} is not {what}.")
            return value(name, default)

        device = resolve_device(value("device", "auto"))
        options = cls(
            device=device,
            ram=parse_size("ram", value("ram", "auto")),
            vram=AUTO,
            offload_device=_offload_device(value("offload_device"), device),
            vram2=AUTO,
            headroom=parse_size("headroom", value("headroom", "auto"), words=("auto",)),
            dtype=_dtypes("dtype", value("dtype", {})),
            storage_dtype=_dtypes("storage_dtype", value("storage_dtype", {})),
            fused=checked("fused", bool, "True or False", True),
            cpu_experts=choice("cpu_experts", value("cpu_experts", "auto"), ("auto", True, False)),
            keep=_patterns("keep", value("keep", ())),
            stream=_patterns("stream", value("stream", ())),
            blocks=_patterns("blocks", value("blocks", ())),
            blocks_to_swap=checked("blocks_to_swap", int, "a number of blocks"),
            swap_io_components=checked("swap_io_components", bool, "True or False", False),
            pin_memory=bool(choice("pin_memory", value("pin_memory", "auto"), ("auto", True, False))),
            reader=choice("reader", value("reader", "auto"), READERS),
            spill_dir=checked("spill_dir", str | os.PathLike, "a folder"),
            on_pressure=checked("on_pressure", Callable, "a function of the device and the bytes needed"),
        ).with_budgets(vram=value("vram"))
        if isinstance(options.blocks_to_swap, bool) or (options.blocks_to_swap or 0) < 0:
            raise OptionError(f"blocks_to_swap={options.blocks_to_swap} is not a number of blocks. Give 0 or more.")
        for pattern in options.keep:
            if pattern in options.stream:
                raise OptionError(f"{pattern!r} is in both keep and stream. Take it out of one.")
        if options.reader == "gds":
            gds.require(device)
        return options

    def with_budgets(self, ram: Any = None, vram: Any = None) -> "Options":
        """None leaves a budget as it is, and so does a `vram` by device that does not name its GPU."""
        sizes: dict[str, Any] = {} if ram is None else {"ram": parse_size("ram", ram)}
        for gpu, size in _by_gpu(vram, self.device).items():
            if gpu == torch.device("cpu") != self.device:
                raise OptionError(f"vram has a budget for the CPU. Give that as ram={size!r}.")
            if gpu not in (self.device, self.offload_device):
                raise OptionError(
                    f"vram has a budget for {gpu}, but the model computes on {self.device}. "
                    f"Pass offload_device='{gpu}' to hold weights there."
                )
            sizes["vram" if gpu == self.device else "vram2"] = parse_size("vram", size)
        return replace(self, **sizes)

    def for_copy(self, device: torch.device) -> "Options":
        """The options for a copy of the model, which has its dtypes already, and none of its module objects."""
        keep, stream, blocks = (
            tuple(pattern for pattern in patterns if isinstance(pattern, type))
            for patterns in (self.keep, self.stream, self.blocks)
        )
        return replace(self, device=device, dtype={}, storage_dtype={}, keep=keep, stream=stream, blocks=blocks)


NAMES = frozenset(field.name for field in fields(Options)) - {"vram2"}


def refuse_unknown(name: str, known: Iterable[str]) -> NoReturn:
    if name in OF_ACCELERATE:
        raise OptionError(f"{name}= belongs to accelerate's offloading. Use device=, ram= and vram= instead.")
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"Did you mean {close[0]!r}?" if close else f"headrace's options are: {', '.join(sorted(NAMES))}."
    raise OptionError(f"Unknown option {name!r}. {hint}")


def _gpu(value: Any, like: torch.device) -> Any:
    """A bare number is a GPU of the kind that computes."""
    is_number = str(value).strip().isdecimal()
    return f"{'cuda' if like.type == 'cpu' else like.type}:{int(value)}" if is_number else value


def _offload_device(value: Any, device: torch.device) -> torch.device | None:
    if value is None:
        return None
    if str(value) in ("auto", "cpu", "disk", "meta"):
        raise OptionError(f"offload_device={value!r} is not a second GPU. Leave it out: RAM and disk are always used.")
    second = resolve_device(_gpu(value, device), "offload_device")
    if second == device or second.type != device.type:
        raise OptionError(f"offload_device={value!r} must be a second GPU beside {device}, where the model computes.")
    return second


def _by_gpu(vram: Any, device: torch.device) -> dict[torch.device, Any]:
    vram = split_by_gpu(vram)
    if not isinstance(vram, Mapping):
        return {} if vram is None else {device: vram}
    return {resolve_device(_gpu(key, device), "vram's key"): size for key, size in vram.items()}


def _patterns(name: str, value: Any) -> tuple[Pattern, ...]:
    several = isinstance(value, Iterable) and not isinstance(value, str | nn.Module | type)
    patterns = tuple(value) if several else (value,)
    for pattern in patterns:
        if not isinstance(pattern, str | type | nn.Module):
            raise OptionError(f"{name}: {pattern!r} is not a module's name, a glob, a class or a module.")
    return patterns


def _dtypes(option: str, value: Any) -> dict[str, torch.dtype | None]:
    by_name = value if isinstance(value, Mapping) else {"default": value}
    return {name: _dtype(option, dtype) for name, dtype in by_name.items()}


def _dtype(option: str, value: Any) -> torch.dtype | None:
    name = dtype_name(option, value)
    return getattr(torch, name) if name else None
