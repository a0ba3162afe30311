"""Times one product for each packed type, beside ggml's `mul_mat` from llama-cpp-python if that is installed.

python -m benchmarks.kernels [--types Q4_K Q6_K] [--tokens 1 8 32 256] [--dtype float32] [--cpu-time]

Each pass goes over copies of a matrix that together are far larger than the caches, as a model's weights are.
"""

import argparse
import contextlib
import ctypes
import functools
import importlib.util
import itertools
import time
from collections.abc import Callable, Iterator
from ctypes import c_bool, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import gguf
import numpy as np
import torch

from benchmarks.random_gguf import random_blocks
from headrace.quantization import fp8, products, quantizer
from headrace.quantization.ggml import FORMATS
from headrace.quantization.packed import from_halves, packed_form
from headrace.tensors.layout import Layout
from headrace.tensors.spill import Spill

Pass = Callable[[], object]
OTHERS = ("F16", "fp8")


def weight_bytes(name: str, rows: int, columns: int) -> torch.Tensor:
    if name in OTHERS:
        return torch.randn(rows * columns).half().view(torch.uint8)
    values, nbytes, _ = FORMATS[name]
    blocks = np.frombuffer(random_blocks(gguf.GGMLQuantizationType[name], 0.02), np.uint8)
    return torch.from_numpy(np.resize(blocks, rows * columns // values * nbytes))


def ours(name: str, data: torch.Tensor, rows: int, copies: int, x: torch.Tensor) -> Pass:
    source, columns = Spill().write([data]), x.shape[1]
    if name == "fp8":
        kept = quantizer.quantized(source, torch.half, columns, fp8.E4M3)
        source = quantizer.dequantized(kept, torch.float32, columns, fp8.E4M3)
    else:
        source = from_halves(source, torch.half) if name == "F16" else FORMATS[name].source(source)
    packed, packing = packed_form(source)
    matrix, data = packing.matrix(Layout.row_major(torch.float32, (rows, columns))), packed.read()
    weights = [data.clone() for _ in range(copies)]
    return lambda: [products.linear(x, matrix, weight) for weight in weights]


class Ggml:
    class Parameters(ctypes.Structure):
        _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))

    def __init__(self, folder: Path) -> None:
        self.library = ctypes.CDLL(str(next(folder.glob("*ggml-cpu.*"))))
        if not any(self.call(f"cpu_has_{name}", returns=c_int) for name in ("avx2", "neon")):
            raise SystemExit("This llama.cpp has no vector instructions. Build it with: pip install llama-cpp-python")
        self.ignore = ctypes.CFUNCTYPE(None, c_int, c_void_p, c_void_p)(lambda *_: None)
        self.call("log_set", self.ignore, None)
        self.backend = self.call("backend_cpu_init")
        self.call("backend_cpu_set_n_threads", self.backend, torch.get_num_threads())
        self.device = self.call("backend_get_device", self.backend)
        name = ctypes.create_string_buffer(b"ggml_backend_dev_get_extra_bufts")
        extra = self.call("backend_reg_get_proc_address", self.call("backend_cpu_reg"), ctypes.addressof(name))
        listed = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(extra)(self.device)
        self.buffer_types = [*itertools.takewhile(bool, listed), self.call("backend_cpu_buffer_type")]
        """Those that repack weights for faster kernels come first, as they do when llama.cpp loads a model."""

    def call(self, name: str, *args: object, returns: type = c_void_p) -> int:
        function = getattr(self.library, f"ggml_{name}")
        function.restype = returns
        return function(*(c_int64(arg) if isinstance(arg, int) else arg for arg in args))

    @contextlib.contextmanager
    def product(self, name: str, data: torch.Tensor, rows: int, copies: int, x: torch.Tensor) -> Iterator[Pass]:
        call, x = self.call, x.float()
        for buffer_type in self.buffer_types:
            with contextlib.ExitStack() as stack:
                model, work = (call("init", self.Parameters(8 << 20, None, True)) for _ in range(2))
                kind = int(gguf.GGMLQuantizationType[name])
                weights = [call("new_tensor_2d", model, kind, x.shape[1], rows) for _ in range(copies)]
                activations = call("new_tensor_2d", work, 0, *x.shape[::-1])
                results = [call("mul_mat", work, weight, activations) for weight in weights]
                for context, where in ((model, buffer_type), (work, self.buffer_types[-1])):
                    stack.callback(call, "free", context)
                    stack.callback(
                        call, "backend_buffer_free", call("backend_alloc_ctx_tensors_from_buft", context, where)
                    )
                if not call("backend_dev_supports_op", self.device, results[0], returns=c_bool):
                    continue
                graph = call("new_graph", work)
                call("backend_tensor_set", activations, x.data_ptr(), 0, x.nbytes)
                for weight, result in zip(weights, results, strict=True):
                    call("backend_tensor_set", weight, data.data_ptr(), 0, data.nbytes)
                    call("build_forward_expand", graph, result)
                yield functools.partial(call, "backend_graph_compute", self.backend, graph)
                return


def quickest(passes: list[Pass], clock: Callable[[], float], repeats: int) -> list[float]:
    """They take turns, so that a busy moment of the machine does not fall on one alone."""
    seconds = [[] for _ in passes]
    for _ in range(repeats + 1):
        for run, times in zip(passes, seconds, strict=True):
            began = clock()
            run()
            times.append(clock() - began)
    return [min(times) for times in seconds]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--types", nargs="+", default=[*FORMATS, *OTHERS], choices=[*FORMATS, *OTHERS])
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 8, 32, 256])
    parser.add_argument("--shape", nargs=2, type=int, default=[4096, 2048], help="out and in features")
    parser.add_argument("--dtype", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument("--megabytes", type=int, default=200, help="of weights in a pass of one token")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--cpu-time", action="store_true", help="one thread's own time, for a machine that is busy")
    options = parser.parse_args()
    if options.cpu_time:
        torch.set_num_threads(1)
    found = importlib.util.find_spec("llama_cpp")
    ggml, (rows, columns) = found and Ggml(Path(found.origin).parent / "lib"), options.shape
    print(f"Milliseconds for a billion weights, in matrices of {rows} x {columns}; threads: {torch.get_num_threads()}")
    print(f"{'type':8} tokens", *(f"{name:>9}" for name in [*options.dtype, "llama.cpp"]))
    for name in options.types:
        data = weight_bytes(name, rows, columns)
        for tokens in options.tokens:
            copies = min(max(options.megabytes * 10**6 // data.nbytes // -(-tokens // 4), 1), 1000)
            x = torch.randn(tokens, columns)
            with contextlib.ExitStack() as stack:
                passes = [ours(name, data, rows, copies, x.to(getattr(torch, dtype))) for dtype in options.dtype]
                if ggml and name != "fp8":
                    passes.append(stack.enter_context(ggml.product(name, data, rows, copies, x)))
                seconds = quickest(passes, time.thread_time if options.cpu_time else time.perf_counter, options.repeats)
            print(
                f"{name:8} {tokens:6}", *(f"{s * 1e12 / (copies * rows * columns):9.1f}" for s in seconds), flush=True
            )


if __name__ == "__main__":
    main()
