"""The Triton kernels, on CUDA where there is one and otherwise in Triton's interpreter.

`make test-quantized` runs them. Without a GPU a few formats stand for all, unless HEADRACE_ALL_FORMATS is set.
"""

import itertools
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from test_products import assert_near, blocks, matrix_of, rearranged, same_bits
from triton_formats import FORMATS, TARGETS, random_matrix

from headrace.quantization import products
from headrace.quantization.kernels import operators, triton
from headrace.quantization.kernels.triton.launch import function_of
from headrace.tensors.layout import Layout

REAL = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if REAL else torch.device("cpu")
pytest.importorskip("triton")

SOME = ["Q4_K", "Q6_K", "IQ3_XXS", "e4m3 in blocks", "int4 by lines"]
CHOSEN = list(FORMATS) if REAL or os.environ.get("HEADRACE_ALL_FORMATS") else SOME
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
on_cuda = pytest.mark.skipif(not REAL, reason="it needs CUDA")
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # The interpreter's numpy, on infinities.


@pytest.fixture(autouse=True)
def reads(monkeypatch):
    """The lowest and highest address of each of the interpreter's loads."""
    if REAL:
        return None
    import triton.language as tl
    from triton.runtime import interpreter

    seen, load_masked = [], interpreter.InterpreterBuilder.create_masked_load

    def load(source, device):
        function = function_of(source)
        return lambda width, height, *numbers: function[width, height](*map(as_int64, numbers))

    def as_int64(number):
        return tl.tensor(interpreter.TensorHandle(torch.tensor([number]).numpy(), tl.int64), tl.int64)

    def convert(values, before, after, rounding):
        """The interpreter's own rounds toward zero."""
        values = torch.from_numpy(values.copy())
        wide = values.view(torch.bfloat16).float() if before == tl.bfloat16 else None
        return values.bfloat16().view(torch.uint16).numpy() if wide is None else wide.numpy()

    def noting(builder, pointers, mask, *rest):
        if (addresses := pointers.data[mask.data.astype(bool)]).size:
            seen.append(
                (int(addresses.min()), int(addresses.max()) + pointers.get_element_ty().primitive_bitwidth // 8)
            )
        return load_masked(builder, pointers, mask, *rest)

    monkeypatch.setattr(triton, "load", load)
    monkeypatch.setattr(interpreter, "_convert_float", convert)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_masked_load", noting)
    return seen


def exact(matrix, packed, dtype=torch.float32):
    (segment,) = matrix.segments
    operators.dequantize(segment, segment.planes(packed.cpu()), out := torch.empty(matrix.shape, dtype=dtype))
    return out


def dequantized(matrix, packed, dtype, indexes=None):
    (segment,) = matrix.segments
    out = torch.full((matrix.rows if indexes is None else len(indexes), matrix.columns), 7, dtype=dtype, device=DEVICE)
    assert triton.dequantize(segment, segment.planes(packed.to(DEVICE)), out, indexes)
    return out.cpu()


def product(x, matrix, packed, bias=None):
    out = triton.linear(x.to(DEVICE), matrix, packed.to(DEVICE), None if bias is None else bias.to(DEVICE))
    assert out is not None
    return out.cpu()


def shifted(packed, misalignment):
    """A copy that starts `misalignment` bytes after an aligned address, with room on both sides."""
    room = torch.full((len(packed) + 256,), 255, dtype=torch.uint8, device=DEVICE)
    return room[64 + misalignment :][: len(packed)].copy_(packed)


@pytest.mark.parametrize("name", CHOSEN)
def test_any_bytes_dequantize_to_the_bits_of_the_operators(name):
    matrix, packed = random_matrix(name, 10, 768 if REAL else 256, finite=False)
    for dtype in DTYPES if name == "Q4_K" or (REAL and name in SOME) else [torch.float32]:
        assert same_bits(dequantized(matrix, packed, dtype), exact(matrix, packed, dtype))
    indexes = torch.tensor([9, 0, 3, 3, 5], device=DEVICE)
    assert same_bits(dequantized(matrix, packed, torch.float32, indexes), exact(matrix, packed)[indexes.cpu()])


@pytest.mark.parametrize("name", CHOSEN)
def test_products_are_as_near_as_the_plain_models(name):
    rows, columns = (67, 7936) if REAL else (11, 1280 if name == "Q4_K" else 256)
    matrix, packed = random_matrix(name, rows, columns)
    for dtype in DTYPES if REAL and name in SOME else DTYPES[:1]:
        x, bias = (torch.randn(6 if REAL else 1, columns) / 256).to(dtype), torch.randn(rows).to(dtype)
        found = product(x, matrix, packed, bias)
        assert_near(found, x, exact(matrix, packed), bias)
        if REAL:
            assert torch.equal(found, torch.cat([product(row, matrix, packed, bias) for row in x.split(1)]))


@pytest.mark.parametrize("name", SOME if REAL else ["int4 by lines"])
def test_transposed_products_are_as_near_as_the_plain_models(name):
    rows, columns = (1001, 768) if REAL else (131, 40)
    matrix, packed = random_matrix(name, rows, columns)
    for dtype in DTYPES if REAL else DTYPES[:1]:
        x, bias = (torch.randn(6 if REAL else 1, rows) / 256).to(dtype), torch.randn(columns).to(dtype)
        found = product(x, matrix.T, packed, bias)
        assert_near(found, x, exact(matrix, packed).T, bias)
        assert torch.equal(found[-1:], product(x[-1:], matrix.T, packed, bias))


@pytest.mark.parametrize(("name", "columns"), [("Q4_0", 96), ("e4m3 in rows", 100), ("e5m2 interleaved", 33)])
def test_no_address_changes_a_result_or_is_read_outside_the_weight(name, columns, reads):
    matrix, packed = random_matrix(name, 3, columns)
    x = torch.randn(1, columns).bfloat16()
    expected = product(x, matrix, packed)
    for misalignment in (0, 1, 2, 4, 8) if REAL else (0, 1):
        moved = shifted(packed, misalignment)
        start, end = moved.data_ptr(), moved.data_ptr() + len(moved)
        reads and reads.clear()
        assert torch.equal(product(x, matrix, moved), expected)
        assert same_bits(dequantized(matrix, moved, torch.float16), exact(matrix, packed, torch.float16))
        if not REAL:
            near = [(low, high) for low, high in reads if start - 64 <= low < end + 64]
            assert near and all(start <= low and high <= end for low, high in near)


@pytest.mark.parametrize("transposed", [False, True])
def test_segments_in_another_order_take_any_strides_and_shapes(transposed):
    names = ["Q4_0"] if transposed else ["Q4_0", "Q8_0"]
    source, weight = rearranged(lambda w: w.view(2, 3, 2, -1).transpose(1, 2), *(blocks(n, 12, 64) for n in names))
    weight = weight.flatten(0, 2).T if transposed else weight.flatten(0, 2)
    matrix, packed = matrix_of(source, Layout.of(weight))
    assert matrix.order is not None and len(matrix.segments) == len(names) and matrix.transposed == transposed
    x, bias = torch.randn(weight.shape[1], 3, 2).half().permute(2, 1, 0), torch.randn(2 * len(weight)).half()[::2]
    assert_near(product(x, matrix, packed, bias), x, weight, bias)


def test_a_group_gets_what_it_would_get_alone():
    experts = [random_matrix("int16", 9, 8, seed=seed) for seed in range(35 if REAL else 3)]
    matrix, x = experts[0][0], torch.randn(4 * len(experts), 8, device=DEVICE).bfloat16()
    for counts in ([1], [2, 0, 4]):
        groups = [
            (shifted(packed, 2 * (number % 2)), 4 * number, 4 * number + counts[number % len(counts)])
            for number, (_, packed) in enumerate(experts)
        ]
        out, expected = (torch.full((len(x), 9), 7, dtype=x.dtype, device=DEVICE) for _ in range(2))
        assert not triton.grouped_linear(x, matrix, groups, out)
        for packed, start, end in groups:
            if start < end:
                expected[start:end] = product(x[start:end], matrix, packed)
        assert torch.equal(out, expected)


def test_what_a_kernel_must_not_touch_is_declined():
    matrix, packed = random_matrix("int16", 9, 8)
    x, packed, out = torch.randn(2, 8, device=DEVICE), packed.to(DEVICE), torch.empty(2, 9, device=DEVICE)
    assert triton.linear(x, matrix, packed[:-1], None) is None
    assert triton.linear(x, matrix, packed, torch.ones(8, device=DEVICE)) is None
    assert triton.linear(x.double(), matrix, packed, None) is None
    assert len(triton.grouped_linear(x, matrix, [(packed[:-1], 0, 1), (packed, 1, 3)], out)) == 2


@pytest.mark.parametrize("fault", ["absent", "wrong"])
def test_operators_serve_after_one_warning_when_triton_fails(fault, monkeypatch, caplog):
    load = triton.load

    def faulty(source, device):
        if fault == "absent":
            raise ImportError("No module named 'triton'")
        return load(source._replace(text=source.text.replace("& 15", "& 7")), device)

    monkeypatch.setattr(triton, "load", faulty)
    monkeypatch.setattr(triton, "_launches", {})
    monkeypatch.setattr("headrace.quantization.kernels.compiled_for", lambda device: triton)
    matrix, packed = random_matrix("Q4_0", 9, 64)
    x, weight = torch.randn(1, 64), exact(matrix, packed)
    with caplog.at_level(logging.WARNING, "headrace"):
        for _ in range(2):
            torch.testing.assert_close(products.linear(x.to(DEVICE), matrix, packed.to(DEVICE)).cpu(), x @ weight.T)
    assert len(caplog.records) == 1 and "Triton cannot serve Q4_0" in caplog.text
    assert list(triton._launches.values()) == [None, None]


@pytest.mark.timeout(3600)
def test_kernels_compile_for_gaming_gpus_and_rocm():
    """In a process of its own, since Triton cannot both interpret and compile."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("triton_formats.py")
    every = os.environ.get("HEADRACE_ALL_FORMATS")
    pairs = (
        itertools.product(FORMATS, TARGETS)
        if every
        else zip(["e4m3 in rows", "Q6_K", "Q4_K", "Q4_0"], TARGETS, strict=True)
    )
    subprocess.run([sys.executable, script, *map(":".join, pairs)], env=environment, check=True)


@on_cuda
def test_a_graph_replays_products_of_another_stream_without_waiting_for_the_device():
    matrix, packed = random_matrix("Q4_K", 4096, 4096)
    packed, x = packed.to(DEVICE), torch.randn(64, 4096, device=DEVICE).bfloat16()
    indexes = torch.tensor([5, 4095], device=DEVICE)

    def work():
        products.grouped_linear(x[:2], matrix, [(packed, 0, 1), (packed, 1, 2)], out := x.new_empty(2, 4096))
        few, many = (products.linear(rows, matrix, packed) for rows in (x[:1], x))
        return torch.cat([out, few, many, products.rows(matrix, packed, indexes)])

    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = work()
    x.normal_()
    graph.replay()
    torch.cuda.set_sync_debug_mode("error")
    try:
        expected = work()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(replayed, expected)
    assert_near(expected[3:67].cpu(), x.cpu(), exact(matrix, packed))


@on_cuda
def test_rows_beyond_four_gigabytes_are_reached():
    small, packed = random_matrix("Q8_0", 16, 4096)
    repeats = 2**32 // len(packed) + 2
    matrix = type(small)((small.segments[0]._replace(rows=16 * repeats),), small.dtype)
    x, whole = torch.randn(1, 4096).bfloat16(), packed.to(DEVICE).repeat(repeats)
    assert torch.equal(product(x, matrix, whole), product(x, small, packed).repeat(1, repeats))
    last = torch.tensor([matrix.rows - 1], device=DEVICE)
    assert torch.equal(dequantized(matrix, whole, torch.float32, last), exact(small, packed)[-1:])
