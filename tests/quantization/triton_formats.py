"""Formats that use all of the description's language. As a script, compiles each FORMAT:TARGET that is named."""

import sys

import torch

from headrace.quantization import ggml
from headrace.quantization.description import ALL, Format, Plane, column, lookup, row
from headrace.quantization.kernels import operators
from headrace.quantization.kernels.triton import TILINGS
from headrace.quantization.kernels.triton.launch import compile_for
from headrace.quantization.kernels.triton.source import Dequantize, Product
from headrace.quantization.matrix import Matrix, Segment

E4M3, E5M2 = Plane(0, 1).real(torch.float8_e4m3fn), Plane(0, 1).real(torch.float8_e5m2)
NIBBLE = Plane(0, 1, 2).fields(0, 4, column(2))
GROUP = Plane(3, 4, 1, ALL).integer(0, 2) % 3
LINE = Plane(3, 4, ALL).integer() % 7 - 1  # Some are out of range.
ZERO = Plane(1, 1, 2, ALL, lines=5).integer(line=LINE).bits(column(2) * 4, 4)
OTHERS = {
    "e4m3 in rows": E4M3 * Plane(1, 4, ALL).real(torch.float32),
    "e4m3 in blocks": E4M3 * Plane(1, 2, 128, 4).real(torch.bfloat16),
    "int8, rounded": (Plane(0, 1).integer(signed=True) * Plane(1, 4, ALL, ALL).real(torch.float32)).round(torch.half),
    "int16": Plane(0, 2).integer(size=2, signed=True) / 3,
    "fp16": Plane(0, 2).real(torch.float16),
    "int4 out of order": (NIBBLE - Plane(1, 12, ALL, 8).integer(GROUP * 4, 4).bits(row(8) * 4, 4))
    * Plane(2, 6, ALL).real(torch.float16, GROUP * 2),
    "int4 by lines": (Plane(0, 4, 1, 8).integer(0, 4).bits(row(8) * 4, 4) - ZERO)
    * Plane(2, 2, 1, ALL, lines=5).real(torch.float16, line=LINE),
    "fp4 with lines": lookup([value / 2 for value in ggml.TWICE_E2M1], NIBBLE)
    / Plane(1, 1, 32, ALL, lines=5).real(torch.float8_e4m3fn, line=row(8) - 1),
}
FORMATS = {
    **{name: kind.format for name, kind in ggml.FORMATS.items()},
    **{name: Format(name, value) for name, value in OTHERS.items()},
    "e5m2 interleaved": Format("e5m2", OTHERS["e4m3 in rows"].args[1] * E5M2, interleaved=True),
}
TARGETS = {f"sm_{arch}": ("cuda", arch, 32) for arch in (75, 86, 89)} | {"gfx1100": ("hip", "gfx1100", 32)}


def random_matrix(name, rows, columns, finite=True, seed=0):
    """A matrix and its random bytes. Its first row is not the first of the format's period, where that has more."""
    format, offsets, end = FORMATS[name], [], 0
    first = 3 % format.period[0]
    for plane, pitch in zip(format.planes, format.pitches(columns), strict=True):
        offsets.append(end)
        lines = (first + rows - 1) // plane.rows - first // plane.rows + plane.lines
        end += plane.line_bytes(columns) if format.interleaved else lines * pitch
    matrix = Matrix((segment := Segment(format, rows, columns, first, tuple(offsets)),), torch.float32)
    generator = torch.Generator().manual_seed(seed)
    packed = torch.randint(256, (matrix.nbytes,), generator=generator, dtype=torch.uint8)
    if finite:  # Whichever bytes hold exponents, these give moderate numbers.
        packed = packed & 0x83 | 0x38 if name.startswith(("e4", "e5", "int8", "fp4")) else packed & 0xBF
        if name == "MXFP4":
            packed[::17] = packed[::17] % 4 + 124
        operators.dequantize(segment, segment.planes(packed), values := torch.empty(rows, columns))
        assert values.isfinite().all() and values.any()
    return matrix, packed


def compile_for_target(name, target):
    from triton.backends.compiler import GPUTarget

    format = FORMATS[name]
    aligned = (16,) * len(format.planes)
    product = Product(format, 4096, torch.bfloat16, aligned, False, 1, 1, TILINGS["one row"])
    kernels = [product, Dequantize(format, 4096, torch.bfloat16, (*aligned, 16), TILINGS["dequantize"])]
    for kernel in kernels:
        compiled = compile_for(kernel.source(), GPUTarget(*TARGETS[target]))
        # The final sums take this much. With more, Triton has spread the values so that they move between threads.
        assert compiled.metadata.shared <= 128, (name, target)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        compile_for_target(*argument.split(":"))
