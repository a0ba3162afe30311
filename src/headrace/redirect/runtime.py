"""`torch.cuda`'s functions for devices, memory and random numbers, answered by the target."""

import contextlib
import os
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from headrace.backends import probe
from headrace.redirect import memory, private
from headrace.redirect.patches import Patches, returning
from headrace.redirect.target import api, is_gpu, mapped, target

PORTABLE = {"torch", "triton", "headrace", "transformers", "diffusers", "accelerate", "peft"}
"""Packages that have code of their own for the target. They would choose CUDA's kernels, and remember the choice."""


def _pretend(answer: Callable[..., Any], unless_from: set[str]) -> Callable[..., Any]:
    def ask(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(2).f_globals.get("__name__", "")
        return (original if caller.partition(".")[0] in unless_from else answer)(*args, **kwargs)

    return ask


def _has_bf16(including_emulation: bool = True) -> bool:
    return probe.computes_in(target(), torch.bfloat16)


def _capability(device: object = None) -> tuple[int, int]:
    """There is no true answer. Scripts mostly ask so as to learn whether they may use bfloat16."""
    return (8, 0) if _has_bf16() else (7, 0)


def _properties(device: object = None) -> SimpleNamespace:
    major, minor = _capability()
    return SimpleNamespace(
        name=probe.name_of(target()),
        total_memory=memory.free_and_total()[1],
        multi_processor_count=torch.backends.mps.get_core_count() if target().type == "mps" else os.cpu_count(),
        major=major,
        minor=minor,
        is_integrated=True,
    )


def _manual_seed(seed: int) -> None:
    (api() if is_gpu() else torch.default_generator).manual_seed(int(seed))


def _seed() -> None:
    _manual_seed(torch.Generator().seed())


def get_rng_state(device: object = None) -> torch.Tensor:
    state: torch.Tensor = (api() if is_gpu() else torch).get_rng_state()
    return state


def set_rng_state(new_state: torch.Tensor, device: object = None) -> None:
    (api() if is_gpu() else torch).set_rng_state(new_state.cpu())


def _initial_seed() -> int:
    return torch.Generator(target()).set_state(get_rng_state()).initial_seed()


def _set_memory_fraction(fraction: float, device: object = None) -> None:
    if is_gpu():
        api().set_per_process_memory_fraction(float(fraction))


def install(patches: Patches) -> None:
    nothing, no_context = returning(None), returning(contextlib.nullcontext())
    memory.reset_peaks()
    for name, answer in (("is_available", True), ("is_initialized", True), ("device_count", 1)):
        patches.wrap(torch.cuda, name, _pretend(returning(answer), PORTABLE))
    # This is how the compiler finds out whether there is a GPU.
    patches.wrap(torch.cuda, "get_device_properties", _pretend(_properties, {"torch"}))
    patches.replace(
        torch.cuda,
        init=nothing,
        current_device=returning(0),
        set_device=nothing,
        device=no_context,
        device_of=no_context,
        synchronize=lambda device=None: api().synchronize(),
        get_device_name=lambda device=None: probe.name_of(target()),
        get_device_capability=_capability,
        is_bf16_supported=_has_bf16,
        empty_cache=memory.empty_cache,
        ipc_collect=nothing,
        mem_get_info=memory.free_and_total,
        memory_allocated=lambda device=None: memory.usage()["allocated"],
        memory_reserved=lambda device=None: memory.usage()["reserved"],
        max_memory_allocated=lambda device=None: memory.peak("allocated"),
        max_memory_reserved=lambda device=None: memory.peak("reserved"),
        memory_cached=lambda device=None: memory.usage()["reserved"],
        max_memory_cached=lambda device=None: memory.peak("reserved"),
        reset_peak_memory_stats=memory.reset_peaks,
        reset_max_memory_allocated=memory.reset_peaks,
        reset_accumulated_memory_stats=nothing,
        memory_stats=memory.stats,
        memory_summary=lambda *args, **kwargs: "\n".join(f"{key}: {size}" for key, size in memory.stats().items()),
        set_per_process_memory_fraction=_set_memory_fraction,
        manual_seed=_manual_seed,
        manual_seed_all=_manual_seed,
        seed=_seed,
        seed_all=_seed,
        initial_seed=_initial_seed,
        get_rng_state=get_rng_state,
        set_rng_state=set_rng_state,
        get_rng_state_all=lambda: [get_rng_state()],
        set_rng_state_all=lambda new_states: set_rng_state(next(iter(new_states))),
    )
    # In torch 2.11, `fork_rng` makes a device of "cuda", gets the target, and asks the target's module for these.
    for function in () if is_gpu() else (get_rng_state, set_rng_state):
        patches.put(torch.cpu, function.__name__, function)
    patches.replace(torch.cuda.nvtx, range_push=nothing, range_pop=nothing, mark=nothing)
    patches.put(torch.cuda, "default_generators", private.default_generators(target()))
    generator = torch.Generator
    patches.replace(torch, Generator=lambda device="cpu": generator(mapped(device)))
    patches.wrap(torch, "get_device_module", _device_module)
    patches.wrap(torch.serialization, "default_restore_location", _restore)
    patches.replace(torch.UntypedStorage, cuda=_storage_to_target)


def _device_module(original: Callable[..., Any], device: Any = None) -> Any:
    """The original would make a device of the name, get the target, and remember that answer for good."""
    return torch.cuda if str(device).startswith("cuda") else original(device)


def _restore(restore: Callable[..., Any], storage: Any, location: str) -> Any:
    return restore(storage, str(mapped(location)))


def _storage_to_target(storage: torch.UntypedStorage, *args: Any, **kwargs: Any) -> Any:
    return storage if storage.device == target() else torch.serialization.default_restore_location(storage, "cuda")
