"""Turns LLVM's intermediate language into machine code in this process, through a cache on disk."""

import contextlib
import ctypes
import functools
import hashlib
import os
import sys
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm
import platformdirs
import torch

from headrace.quantization.kernels.cpu.ir import Code


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    lanes: int
    """The bytes in a vector. NEON's registers have 16, but there are enough of them to be used in pairs."""

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def has_quick_bf16(self) -> bool:
        """Whether it multiplies bf16 at twice the rate of fp32. Intel's CPUs have the instruction, but not the rate."""
        return self.lanes == 64 and self.cpu.startswith("znver") and "+avx512bf16" in self.features


@functools.cache
def host() -> Target | None:
    """None without NEON or AVX2."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    triple = llvm.get_process_triple() + ("-elf" if os.name == "nt" else "")  # The only objects that LLVM loads there.
    target = Target(triple, llvm.get_host_cpu_name(), "", 32)
    if target.is_arm:
        return target._replace(features="+neon")
    if not triple.startswith("x86_64"):
        return None
    features = llvm.get_host_cpu_features()
    if not all(features.get(name) for name in ("avx2", "fma", "f16c")):
        return None
    return target._replace(features=features.flatten(), lanes=64 if features.get("avx512bw") else 32)


def machine(target: Target) -> llvm.TargetMachine:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small", jit=True
    )


def optimized(text: str, target: Target) -> llvm.ModuleRef:
    """The code is vectorized and unrolled as it is written, so a few passes are enough."""
    module, for_target = llvm.parse_assembly(text), machine(target)
    module.triple, module.data_layout = target.triple, str(for_target.target_data)
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(for_target, options)
    passes.getModulePassManager().run(module, passes)
    return module


_lock = threading.Lock()
_loaded: dict[Hashable, tuple[int, llvm.ExecutionEngine]] = {}
if hasattr(os, "register_at_fork"):  # A child would wait for ever for a thread that was compiling when it was forked.
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def kernel(write: Callable[..., None], target: Target, *args: Hashable) -> int:
    """The address of the function named `main` that `write(code, target, *args)` writes."""
    with _lock:
        if (key := (write, target, *args)) not in _loaded:
            write(code := Code(), target, *args)
            # With its own memory manager, llvmlite keeps an object's sections within reach of each other.
            engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine(target), use_lmm=True)
            engine.add_object_file(llvm.ObjectFileRef.from_data(_object(str(code), target)))
            engine.finalize_object()
            _loaded[key] = engine.get_function_address("main"), engine
        return _loaded[key][0]


def cache_folder() -> Path:
    return platformdirs.user_cache_path("headrace") / "kernels"


def _object(text: str, target: Target) -> bytes:
    """A file starts with the digest of the rest, so that a damaged or half-written one is never run."""
    path = cache_folder() / hashlib.sha256(f"{llvm.llvm_version_info}{target}{text}".encode()).hexdigest()
    with contextlib.suppress(OSError):
        saved = path.read_bytes()
        if saved[:32] == hashlib.sha256(saved[32:]).digest():
            return saved[32:]
    _announce()
    compiled: bytes = machine(target).emit_object(optimized(text, target))
    with contextlib.suppress(OSError):  # Without a cache, each process compiles for itself.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(hashlib.sha256(compiled).digest() + compiled)
    return compiled


@functools.cache
def _announce() -> None:
    print("headrace: compiling kernels for this CPU. They are kept for next time.", file=sys.stderr)


@functools.cache
def parallel_for() -> int:
    """The address of `torch_parallel_for`, of torch's stable C interface.

    So kernels run on torch's own threads. A second pool would spin against them between operators.
    """
    name = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name))
    return ctypes.cast(library.torch_parallel_for, ctypes.c_void_p).value or 0
