"""The device's kernels: the CPU's, run on mirrors of the arguments, with every access recorded."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator
from numbers import Number
from typing import Any

import torch
from torch._C import DispatchKey, DispatchKeySet

from simgpu import apple, memory, pinned, streams, tensors
from simgpu.ledger import ledger
from simgpu.tensors import CPU, CPU_KERNEL, mirror, on_device, span

aten = torch.ops.aten
generator = torch.Generator()

_libraries: list[torch.library.Library] = []  # A library's kernels last as long as it does.
_AUTOCAST = DispatchKeySet(DispatchKey.AutocastCPU)
_METADATA_ONLY = (
    *("as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to"),
    *("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"),
)
_WITHOUT_CPU_KERNEL = ("convolution", "convolution_backward")  # Their generic code would ask for a driver of ours.


def register() -> None:
    kernels: dict[str, Callable[..., Any]] = {
        name: functools.partial(_run, operator(name)) for name in (*_cpu_operators(), *_WITHOUT_CPU_KERNEL)
    }
    kernels |= {name: functools.partial(operator(name).redispatch, CPU_KERNEL) for name in _METADATA_ONLY}
    kernels |= {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "resize_": _resize,
        "set_": lambda tensor: tensors.point(tensor, memory.allocate(0, tensor.device.index), 0, (0,), (1,)),
        "copy_": _copy,
        "_to_copy": _to_copy,
        "histc": _histc,
    }
    composites = {
        "_has_compatible_shallow_copy_type": lambda a, b: not a.is_meta and not b.is_meta,
        "_thnn_fused_lstm_cell": _lstm_cell,
        "_thnn_fused_gru_cell": _gru_cell,
    }
    library, fallback = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    for name, kernel in kernels.items():
        library.impl(name, _undisturbed(kernel), "PrivateUse1")
    for name, kernel in composites.items():
        library.impl(name, kernel, "PrivateUse1")
        library.impl(name, kernel, "AutogradPrivateUse1")
    fallback.fallback(_undisturbed(_run), "PrivateUse1")
    _libraries.extend((library, fallback))


def operator(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(aten, packet), overload or "default")


def _cpu_operators() -> Iterator[str]:
    """The fallback would do for these, but generic kernels come before it, and take two trips through Python."""
    composite = set(torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd"))
    for name in torch._C._dispatch_get_registrations_for_dispatch_key("CPU"):
        if name.startswith("aten::") and name not in composite:
            yield name.removeprefix("aten::")


def _undisturbed(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """A real kernel is out of reach of the caller's modes, tensor subclasses and CPU autocast."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            return kernel(*args, **kwargs)

    return call


def _launch(name: str, uses: list[tuple[torch.Tensor, bool]], stream: streams.Stream) -> int:
    """Queue one piece of work, which reads or writes each tensor."""
    if ledger.apple:
        apple.check_launch(name, [tensor for tensor, _ in uses if tensor.numel()])
    spans = [(*span(tensor), writes) for tensor, writes in uses if tensor.numel()]
    with ledger.lock:
        tick = stream.tick()
        for start, end, writes in spans:
            memory.touch(start, end, writes, stream, name)
    return tick


def _raise_last_error() -> None:
    if error := streams.local.error:
        streams.local.error = None
        raise RuntimeError(error)


@functools.cache
def _signature(op: Any) -> tuple[list[str], set[str], set[str], bool, bool]:
    """The names of all, tensor and written arguments, whether it is random, and whether the host waits for it."""
    arguments, tags = op._schema.arguments, set(op.tags)
    return (
        [argument.name for argument in arguments],
        {argument.name for argument in arguments if isinstance(argument.type, torch.TensorType)},
        {argument.name for argument in arguments if argument.alias_info and argument.alias_info.is_write},
        torch.Tag.nondeterministic_seeded in tags,
        bool(tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}),
    )


def _run(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    names, takes_tensor, written, random, blocks = _signature(op)
    indexing = op.__name__.startswith(("index.", "index_put", "_index_put"))
    used: list[tuple[torch.Tensor, bool, torch.Tensor]] = []

    def to_host(value: Any, name: str) -> Any:
        if isinstance(value, torch.Tensor):
            if on_device(value):
                used.append((value, name in written, mirror(value)))
                return used[-1][2]
            if (value.dim() > 0 or name in written) and not (indexing and name == "indices"):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two devices, "
                    f"sim:0 and {value.device}! (argument {name} of {op})"
                )
        return CPU if isinstance(value, torch.device) else value

    def each(value: Any, name: str) -> Any:  # Not recursive: a cycle would keep the arguments alive.
        return [to_host(item, name) for item in value] if isinstance(value, list) else to_host(value, name)

    host_args = [each(value, name) for value, name in zip(args, names, strict=False)]
    host_kwargs = {name: each(value, name) for name, value in kwargs.items()}
    # A Python number in a tensor's place, as in `x % 2`, needs the overload that takes a scalar.
    scalar = any(isinstance(value, Number) and name in takes_tensor for value, name in zip(args, names, strict=False))
    _raise_last_error()
    index, *others = {tensor.device.index for tensor, _, _ in used} or [streams.index_of(kwargs.get("device"))]
    if others:
        raise RuntimeError(f"Expected all tensors to be on the same device, but found sim:0 and sim:1! ({op})")
    _launch(op.__name__, [(tensor, writes) for tensor, writes, _ in used], stream := streams.local.streams[index])
    with _device_randomness() if random else contextlib.nullcontext():
        result = (op.overloadpacket if scalar else op)(*host_args, **host_kwargs)
    if indexing:  # Only a mask has to be counted by the host.
        blocks = any(index is not None and index.dtype == torch.bool and on_device(index) for index in args[1])
    if blocks:
        stream.synchronize()

    outputs = {id(host): tensor for tensor, writes, host in used if writes}
    for tensor, writes, host in used:
        if writes and host.shape != tensor.shape:  # An `out` argument that the kernel has resized.
            mirror(tensors.resize(tensor, host.shape, host.stride())).copy_(host)
    return _to_device(result, outputs, index)


def _to_device(value: Any, outputs: dict[int, torch.Tensor], index: int) -> Any:
    if isinstance(value, list | tuple):
        return type(value)([_to_device(item, outputs, index) for item in value])
    if not isinstance(value, torch.Tensor):
        return value
    if id(value) in outputs:
        return outputs[id(value)]
    value = value.resolve_conj().resolve_neg()
    result = tensors.empty(value.shape, value.stride(), value.dtype, index)
    start, end = span(value)
    ctypes.memmove(result.data_ptr(), start, end - start)
    return result


@contextlib.contextmanager
def _device_randomness() -> Iterator[None]:
    """Not every random kernel takes a generator, so the CPU's own borrows the device's state."""
    with ledger.lock:
        saved = torch.get_rng_state()
        torch.set_rng_state(generator.get_state())
        try:
            yield
        finally:
            generator.set_state(torch.get_rng_state())
            torch.set_rng_state(saved)


def _copy(destination: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    if destination.is_meta or destination.numel() == 0:
        return destination
    upload, download = source.is_cpu, destination.is_cpu
    if ledger.apple:
        apple.check_dtype(destination.dtype)
    if ledger.apple and non_blocking and (upload or download):
        ledger.report("a non-blocking copy on MPS uses its host memory later, without keeping it alive")
    host = source if upload else destination
    # As on CUDA, a copy between devices runs on the source's stream, and the destination's waits on both sides of it.
    current = streams.local.streams
    stream, other = current[(destination if upload else source).device.index], current[destination.device.index or 0]
    crosses = not download and stream is not other
    with ledger.lock:
        if crosses:
            stream.wait_stream(other)
        is_pinned = (upload or download) and pinned.covers(*span(host))
        if ledger.intel and non_blocking and upload and not is_pinned:
            ledger.report("a non-blocking copy to an Intel GPU leaves a pinned duplicate in torch's cache")
        tick = _launch("copy", [use for use in ((source, False), (destination, True)) if on_device(use[0])], stream)
        if crosses:
            other.wait_stream(stream)
            ledger.between_devices += source.nbytes
        elif download:
            ledger.to_host += source.nbytes
        elif upload and is_pinned:
            ledger.to_device_pinned += destination.nbytes
            pinned.watch(*span(source), stream.id, tick)
        elif upload:  # The driver has staged pageable bytes by the time that the call returns.
            ledger.to_device_pageable += destination.nbytes
    mirror(destination).copy_(mirror(source))
    if (upload or download) and (not non_blocking or (download and not is_pinned)):
        stream.synchronize()
    return destination


def _to_copy(tensor: torch.Tensor, **options: Any) -> torch.Tensor:
    if options.get("device") == CPU:
        options["non_blocking"] = False  # torch would ask for a pinned allocator, which Python cannot supply.
    return aten._to_copy.default.redispatch(CPU_KERNEL, tensor, **options)


def _strides(size: list[int], memory_format: torch.memory_format | None) -> tuple[int, ...]:
    with torch._C._DisableTorchDispatch():
        return torch.empty(size, device="meta", memory_format=memory_format).stride()


def _empty(size: list[int], memory_format: torch.memory_format | None = None, **options: Any) -> torch.Tensor:
    return _empty_strided(size, _strides(size, memory_format), **options)


def _empty_strided(size: list[int], stride: Any, dtype: torch.dtype | None = None, **options: Any) -> torch.Tensor:
    return tensors.empty(size, stride, dtype or torch.get_default_dtype(), streams.index_of(options.get("device")))


def _resize(tensor: torch.Tensor, size: list[int], memory_format: torch.memory_format | None = None) -> torch.Tensor:
    if list(tensor.shape) == size and memory_format is None:
        return tensor
    return tensors.resize(tensor, size, _strides(size, memory_format))


def _histc(tensor: torch.Tensor, *args: Any) -> torch.Tensor:
    """CUDA also counts integers, which expert routers rely on."""
    return _run(aten.histc.default, tensor.double(), *args).to(tensor.dtype)


def _biased(gates: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(inputs: Any, hidden: Any, cell: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    gates = _biased(inputs, input_bias) + _biased(hidden, hidden_bias)
    admit, keep, candidate, emit = gates.chunk(4, 1)
    cell = keep.sigmoid() * cell + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * cell.tanh(), cell, gates


def _gru_cell(inputs: Any, hidden: Any, state: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    new, old = _biased(inputs, input_bias).chunk(3, 1), _biased(hidden, hidden_bias).chunk(3, 1)
    candidate = (new[2] + (new[0] + old[0]).sigmoid() * old[2]).tanh()
    return candidate + (new[1] + old[1]).sigmoid() * (state - candidate), candidate
