"""Products on packed weights that are in VRAM: their share of the memory's bandwidth, and the cost of a call."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median

import torch
from torch import Tensor
from torch.nn.functional import linear

from benchmarks import gpu, machine, on_gpu, report
from benchmarks.spec import GB, MB, Workload
from headrace.quantization import ggml, products
from headrace.quantization.description import ALL, Format, Plane
from headrace.quantization.matrix import Matrix, Segment

DEVICE = gpu.device()
FP8 = Format("fp8", Plane(0, 1).real(torch.float8_e4m3fn) * Plane(1, 4, ALL).real(torch.float32))
SHAPES = {"Q4_K": [(128256, 4096), (14336, 4096), (4096, 14336), (4096, 4096)], "fp8": [(128256, 4096), (14336, 4096)]}
SHAPES |= {name: [(128256, 4096)] for name in ("Q6_K", "Q8_0", "Q4_0", "IQ4_XS")}
ROWS = (1, 4, 16, 64, 1536)
EXPERT, EXPERTS_USED = (1536, 2048), 8  # Those of Qwen3-30B-A3B's gate_up_proj.
IN_TURN = 400 * MB  # So many bytes of weights are used in turn that none is still in the GPU's cache.


def workloads(directory: Path, small: bool) -> list[Workload]:
    on_gpu.require(small, "gguf")
    data = torch.ones(MB if small else GB, dtype=torch.uint8, device=DEVICE)
    bandwidth = 2 * data.nbytes / on_device([partial(torch.empty_like(data).copy_, data)])
    name = gpu.api().get_device_name()
    print(f"## Kernels\n\n{name} copies {bandwidth / GB:,.0f} GB/s, read and written. Activations are bf16.\n")

    def timings(kind: str, shape: tuple[int, int], rows: int) -> dict[str, str]:
        matrix, weights = random_weights(kind, (16, 256) if small else shape, small)
        x = torch.randn(rows, matrix.columns, dtype=matrix.dtype, device=DEVICE)
        dense = [torch.randn(matrix.shape, dtype=x.dtype, device=DEVICE) for _ in weights[::2]]
        seconds = on_device([partial(products.linear, x, matrix, packed) for packed in weights])
        return {
            "Weight": f"{kind}, {matrix.rows} × {matrix.columns}",
            "Rows": str(rows),
            "Time": _us(seconds),
            "Of the bandwidth (goal 70%)": f"{matrix.nbytes / seconds / bandwidth:.0%}" if rows == 1 else "–",
            "The weight in bf16": _us(on_device([partial(linear, x, weight) for weight in dense])),
        }

    cases = [(kind, shape, 1) for kind, shapes in SHAPES.items() for shape in shapes]
    cases += [(kind, (14336, 4096), rows) for kind in ("Q4_K", "fp8") for rows in ROWS[1:]]
    print(report.table([timings(*case) for case in cases[:: 6 if small else 1]]), end="\n\n", flush=True)
    print(report.table(calls(small)), end="\n\n", flush=True)
    return []


def calls(small: bool) -> list[dict[str, str]]:
    matrix, weights = random_weights("Q4_K", (16, 256) if small else EXPERT, small)
    x = torch.randn(EXPERTS_USED, matrix.columns, dtype=matrix.dtype, device=DEVICE)
    out, dense = x.new_empty(len(x), matrix.rows), torch.randn(matrix.shape, dtype=x.dtype, device=DEVICE)
    layers = [weights[start:][: len(x)] for start in range(0, len(weights) - len(x) + 1, len(x))] or [weights]
    groups = [[(packed, row, row + 1) for row, packed in enumerate(layer)] for layer in layers]
    works = {
        "torch's `linear` on one expert in bf16": [partial(linear, x[:1], dense)],
        "One expert in Q4_K": [partial(products.linear, x[:1], matrix, packed) for packed in weights],
        f"{len(groups[0])} experts in Q4_K": [
            partial(products.grouped_linear, x, matrix, some, out) for some in groups
        ],
    }
    return [
        {"Call": name, "On the host": _us(on_host(work[0], 1 if small else 100)), "On the device": _us(on_device(work))}
        for name, work in works.items()
    ]


def random_weights(kind: str, shape: tuple[int, int], small: bool) -> tuple[Matrix, list[Tensor]]:
    from benchmarks.random_gguf import Type, random_blocks

    rows, columns = shape
    if kind == "fp8":
        segment = Segment(FP8, rows, columns, 0, (0, rows * columns))
        codes = torch.randn(rows * columns, device=DEVICE).to(torch.float8_e4m3fn)
        packed = torch.cat([codes.view(torch.uint8), torch.rand(rows, device=DEVICE).view(torch.uint8)])
    else:
        segment = Segment(ggml.FORMATS[kind].format, rows, columns, 0, (0,))
        pool, (nbytes,) = torch.from_numpy(random_blocks(Type[kind])).to(DEVICE), segment.ends()
        packed = pool.repeat(nbytes // len(pool) + 1)[:nbytes]
    copies = 2 if small else IN_TURN // len(packed) + 1
    return Matrix((segment,), torch.bfloat16), [packed.clone() for _ in range(copies)]


def on_device(works: Sequence[Callable[[], object]]) -> float:
    """The seconds that one of them takes. They are replayed from a graph, so that the host plays no part."""

    def run() -> None:
        for work in [*works] * -(-8 // len(works)):
            work()

    run()
    with gpu.api().graph(graph := gpu.api().CUDAGraph()):
        run()
    times = []
    for _ in range(5):
        began = machine.clock(DEVICE)
        for _ in range(repeats := 10):
            graph.replay()
        times.append((machine.clock(DEVICE) - began) / repeats)
    return median(times) / (len(works) * -(-8 // len(works)))


def on_host(work: Callable[[], object], count: int) -> float:
    """The seconds until a call returns. There are too few to fill the device's queue."""
    times = []
    for _ in range(9):
        began = machine.clock(DEVICE)
        for _ in range(count):
            work()
        times.append((time.perf_counter() - began) / count)
    return median(times)


def _us(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} µs"
