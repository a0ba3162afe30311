"""Compiles a kernel's text, and launches it without the checks that cost Triton's own launcher most of its time."""

import functools
import inspect
import linecache
import os
import sys
import time
import zlib
from collections.abc import Callable
from typing import Any

import torch

from headrace.quantization.kernels.triton.source import KernelSource

Launch = Callable[..., None]
"""Takes the two sides of the grid, and then the kernel's arguments."""


def function_of(source: KernelSource) -> Any:
    """Triton reads a function's text through `inspect`, which looks in `linecache` first."""
    import triton

    name = f"<headrace kernel {zlib.crc32(source.text.encode()):08x}>"
    linecache.cache[name] = len(source.text), None, source.text.splitlines(keepends=True), name
    # Of two dimensions that are equally scattered in memory, this one gets the threads. Only speed depends on it.
    spread = triton.language.constexpr(0 if triton.__version__.startswith("3.6.") else 1)
    scope: dict[str, Any] = {"__name__": __name__, "tl": triton.language, "SPREAD": spread}
    exec(compile(source.text, name, "exec"), scope)
    return triton.jit(scope["kernel"])


def compile_for(source: KernelSource, target: Any) -> Any:
    """Triton keeps the result on disk. Without fusion, every operation rounds on its own, as formats require."""
    import triton

    function = function_of(source)
    signature = dict.fromkeys(inspect.signature(function.fn).parameters, "i64")
    options = {"num_warps": max(source.threads // target.warp_size, 1), "num_stages": 1, "enable_fp_fusion": False}
    return triton.compile(triton.compiler.ASTSource(function, signature), target, options)


def load(source: KernelSource, device: torch.device) -> Launch:
    """The kernel runs on that device's current stream."""
    import triton

    driver, index = triton.runtime.driver.active, device.index
    with torch.cuda.device(index):
        began, kernel = time.time(), compile_for(source, driver.get_current_target())
        if any(os.path.getmtime(path) >= began for path in kernel.metadata_group.values()):
            _announce()
        run = kernel.run  # This loads it, for as long as `kernel` lives.
    metadata, current_stream = kernel.packed_metadata, driver.get_current_stream
    only_device = torch.cuda.device_count() == 1

    def launch(width: int, height: int, *arguments: int) -> None:
        if only_device or torch.cuda.current_device() == index:
            run(width, height, 1, current_stream(index), kernel.function, metadata, None, None, None, *arguments)
        else:
            with torch.cuda.device(index):
                launch(width, height, *arguments)

    return launch


@functools.cache
def _announce() -> None:
    print("headrace: compiling kernels for this GPU. They are kept for next time.", file=sys.stderr)
