"""The compiled kernels of the CPU. HEADRACE_ALL_KERNELS=1 tries every format for every target, which takes minutes."""

import ctypes
import mmap
import multiprocessing
import os
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from quantization.test_products import assert_near, blocks, matrix_of, same_bits, stored

from headrace.quantization import fp8, products
from headrace.quantization.description import ALL, Format, Plane, column, lookup, row
from headrace.quantization.ggml import FORMATS, TWICE_E2M1
from headrace.quantization.kernels import cpu, operators
from headrace.quantization.kernels.cpu import compiler, decode, jobs
from headrace.quantization.kernels.cpu.ir import Code
from headrace.quantization.packed import Packed
from headrace.tensors.layout import Layout

pytestmark = pytest.mark.skipif(compiler.host() is None, reason="needs AVX2 or NEON")
EVERYTHING = bool(os.environ.get("HEADRACE_ALL_KERNELS"))
SOME = list(FORMATS) if EVERYTHING else ["Q4_K"]
by_operators = operators.dequantize


@pytest.fixture(autouse=True)
def only_compiled(monkeypatch):
    monkeypatch.delattr(operators, "dequantize")
    monkeypatch.delattr(products, "_tiles")
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


def fenced(data, at_end):
    """A copy that touches a page which cannot be read, so that a kernel which strays ends the process."""
    if sys.platform == "win32":
        return data
    page = mmap.PAGESIZE
    size = -(-len(data) // page) * page
    memory = torch.frombuffer(mmap.mmap(-1, size + 2 * page), dtype=torch.uint8)
    for start in (0, page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + start), ctypes.c_size_t(page), 0) == 0
    return memory[page + (size - len(data)) * at_end :][: len(data)].copy_(data)


def ggml_matrix(name, rows, finite=True):
    """Its rows have whole steps, and a rest if the blocks allow one."""
    source, weight = blocks(name, rows, 512 + FORMATS[name].values % 256 * 2, finite)
    return *matrix_of(source, Layout.of(weight)), weight


def check_rows(matrix, packed, weight):
    for at_end in (False, True):
        assert same_bits(products.rows(matrix, fenced(packed, at_end), torch.arange(len(weight))), weight)


def check_products(matrix, packed, weight, dtype, counts):
    for count in counts:
        x, bias = torch.randn(count, weight.shape[1]).to(dtype), torch.randn(len(weight)).to(dtype)
        first, second = (products.linear(x, matrix, fenced(packed, at_end), bias) for at_end in (False, True))
        assert torch.equal(first, second)
        assert_near(first, x, weight, bias)


@pytest.mark.parametrize("name", FORMATS)
def test_any_bytes_are_decoded_as_gguf_decodes_them(name):
    check_rows(*ggml_matrix(name, 40, finite=False))


@pytest.mark.parametrize("name", FORMATS)
def test_products_are_as_near_as_the_plain_models(name):
    case = ggml_matrix(name, 203)
    check_products(*case, torch.bfloat16, [1])
    if compiler.host().has_quick_bf16:
        check_products(*case, torch.bfloat16, [13])
    if name in (*SOME, "Q6_K", "Q8_0"):
        check_products(*case, torch.float32, [1, 37])
    for dtype in cpu.DTYPES if name in SOME else ():
        check_products(*case, dtype, [2, 7, 13, 600] if EVERYTHING or dtype == torch.bfloat16 else [1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_dequantizing_rounds_as_torch_does(dtype):
    source, expected = blocks("Q4_K", 300, 256, finite=False)
    assert same_bits(source.cast(torch.float32, dtype).read().view(dtype), expected.to(dtype).flatten())


NIBBLE, FP8 = Plane(0, 1, 2).fields(0, 4, column(2)), Plane(0, 1).real(fp8.E4M3)
TILED_SCALE = Plane(1, 512, 64, 128).integer(row(32) * 16 + row(128) // 32 * 4 + column(64) // 16)
PLANAR = {
    "fp8 in blocks": FP8 * (Plane(1, 1, 128, 128).integer() + 1),
    "int4 with zero points": (NIBBLE - Plane(1, 4, 64, 8).fields(0, 4, row(8))) * (Plane(2, 1, ALL).integer() / 3),
    "fp4 with tiled scales": lookup(TWICE_E2M1, NIBBLE) * (TILED_SCALE / (Plane(2, 1, ALL, ALL).integer() + 1)),
    "rounded": (NIBBLE * (Plane(1, 1, 32).integer() / 7)).round(torch.bfloat16),
}


def planar_matrix(name):
    """Random bytes, from a row that is inside a cell on, and what the operators make of them."""
    format, (rows, columns) = Format(name, PLANAR[name]), (200, 384)
    sizes = [-(-rows // plane.rows) * plane.line_bytes(columns) for plane in format.planes]
    planes = [torch.randint(256, (size,), dtype=torch.uint8) for size in sizes]
    planes[0][planes[0] & 0x7F == 0x7F] = 0  # NaN in fp8.
    source, whole = Packed(list(map(stored, planes)), format, columns, rows), torch.empty(rows, columns)
    by_operators(source.segment([0] * len(planes)), planes, whole)
    return *matrix_of(source, Layout.of(whole[13:])), whole[13:]


@pytest.mark.parametrize("name", PLANAR)
def test_formats_of_several_planes_agree_with_the_operators(name):
    matrix, packed, weight = planar_matrix(name)
    check_rows(matrix, packed, weight)
    check_products(matrix, packed, weight, torch.bfloat16, [1, 20] if EVERYTHING else [1])
    check_products(matrix.T, packed, weight.T, torch.float32, [2, 19, 30])


def assert_same_non_finite(found, x, weight):
    expected = (x.double()[:, None] * weight.double()).sum(2)
    assert not expected.isfinite().all() and expected.isfinite().any()
    for kind in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(kind(found), kind(expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_infinities_and_nan_come_out_as_from_the_dequantized_weight(dtype):
    matrix, packed, _ = ggml_matrix("Q4_K", 16)
    x = torch.rand(1, 512).to(dtype) + 1
    halves = packed.view(torch.float16).view(16, -1)
    halves[1, 0], halves[2, 1], halves[3, 1], halves[4, 0] = torch.inf, torch.inf, -torch.inf, torch.nan
    weight = products.rows(matrix, packed, torch.arange(16))
    assert_same_non_finite(products.linear(x[None], matrix, packed)[0], x, weight)
    matrix, packed, weight = ggml_matrix("Q4_K", 16)
    x = x.repeat(5, 1)
    x[0, 3], x[4, 300] = torch.inf, torch.nan
    assert_same_non_finite(products.linear(x, matrix, packed), x, weight)
    weight = torch.randn(16, 512).to(fp8.E4M3)
    weight[2, 5], weight[9, 511] = torch.nan, -torch.nan
    matrix, packed = matrix_of(Packed([stored(weight)], Format("fp8", FP8), 512), Layout.of(weight.float()))
    assert_same_non_finite(products.linear(x[1:2], matrix, packed), x[1:2], weight)


def test_activations_of_any_size_and_with_outliers_stay_within_the_bound():
    matrix, packed, weight = ggml_matrix("Q4_K", 2000)
    for size in (1e-25, 1, 1e25):
        for x in (torch.randn(1, 512), torch.randn(1, 512) ** 7, torch.rand(1, 512) + 10):
            x = (x * size).bfloat16()
            assert_near(products.linear(x, matrix, packed), x, weight)
    assert not products.linear(torch.zeros(1, 512).bfloat16(), matrix, packed).any()


def test_results_do_not_depend_on_threads_or_on_the_room_to_work(monkeypatch):
    matrix, packed, _ = ggml_matrix("Q4_K", 1500)
    x, spans = torch.randn(91, 512).bfloat16(), [(0, 1), (1, 1), (1, 5), (5, 6), (6, 26), (26, 91)]

    def multiply(threads):
        torch.set_num_threads(threads)
        products.grouped_linear(x, matrix, [(packed, *span) for span in spans], out := x.new_empty(91, 1500))
        return out

    expected = torch.cat([products.linear(x[start:end], matrix, packed) for start, end in spans])
    with ThreadPoolExecutor(3) as pool:
        assert all(torch.equal(out, expected) for out in pool.map(multiply, [1, 2, 3, 5]))
    monkeypatch.setattr(cpu, "SCRATCH_BYTES", 1000)
    assert torch.equal(multiply(2), expected)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_kernels_run_in_a_forked_worker():
    matrix, packed, _ = ggml_matrix("Q4_K", 1500)
    x = torch.randn(1, 512).bfloat16()
    torch.set_num_threads(2)
    expected = products.linear(x, matrix, packed)

    def work():
        torch.set_num_threads(1)  # As torch itself needs after a fork, and as a DataLoader's workers do.
        os._exit(not torch.equal(products.linear(x, matrix, packed), expected))

    (worker := multiprocessing.get_context("fork").Process(target=work, daemon=True)).start()
    worker.join(60)
    assert worker.exitcode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_a_worker_can_be_forked_while_another_thread_compiles():
    compiler._lock.acquire()
    threading.Timer(0.1, compiler._lock.release).start()
    worker = multiprocessing.get_context("fork").Process(target=lambda: os._exit(compiler._lock.locked()))
    worker.start()
    worker.join()
    assert worker.exitcode == 0


def test_bytes_that_are_too_few_and_shapes_that_do_not_fit_are_refused():
    matrix, packed, _ = ggml_matrix("Q4_K", 4)
    with pytest.raises(ValueError, match="1,152 bytes on the CPU are needed"):
        products.linear(torch.ones(512), matrix, packed[:-1])
    with pytest.raises(ValueError, match="1,152 bytes"):
        products.rows(matrix, packed[:-1], torch.arange(4))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        products.linear(torch.ones(2, 256), matrix, packed)


def test_the_cache_is_used_and_mended_and_not_needed(tmp_path, monkeypatch, capsys):
    code, target = Code(), compiler.host()
    with code.function("main", 0):
        pass

    def compiles():
        compiler._announce.cache_clear()
        assert compiler._object(str(code), target)
        return "compiling kernels" in capsys.readouterr().err

    monkeypatch.setattr(compiler, "cache_folder", lambda: tmp_path)
    assert compiles() and not compiles()
    (saved,) = tmp_path.iterdir()
    saved.write_bytes(saved.read_bytes()[:-1])
    assert compiles() and not compiles()
    monkeypatch.setattr(compiler, "cache_folder", lambda: saved / "no folder")
    assert compiles()


@pytest.mark.parametrize("name", SOME)
def test_vectors_of_the_other_width_give_right_results(name, monkeypatch):
    """LLVM splits vectors that are too wide for the machine, so AVX-512's arrangement runs anywhere."""
    target = compiler.host()._replace(lanes=96 - compiler.host().lanes)
    monkeypatch.setattr(compiler, "host", lambda: target)
    case = ggml_matrix(name, 203)
    check_products(*case, torch.bfloat16, [1, 37])
    if EVERYTHING:
        check_rows(*case)
        check_products(*case, torch.float32, [5])


TARGETS = [
    compiler.Target("x86_64-pc-windows-msvc-elf", "skylake-avx512", "+avx512bw", 64),
    compiler.Target("arm64-apple-darwin", "apple-m1", "+neon", 32),
    compiler.Target("aarch64-unknown-linux-gnu", "generic", "+neon", 32),
]


@pytest.mark.parametrize("name", list(FORMATS) if EVERYTHING else ["MXFP4"])
@pytest.mark.parametrize("target", TARGETS if EVERYTHING else TARGETS[:2], ids=lambda target: target.cpu)
def test_kernels_compile_for_other_machines_and_call_no_library(target, name):
    format = FORMATS[name].format
    integers, floats = (decode.shape_for(format, 256, target, use) for use in ("integers", "floats"))
    kernels = [(decode.write_dot, format, integers, 1), (decode.write_prepare, torch.float16, integers)]
    if EVERYTHING:
        kernels += [(decode.write_dot, format, floats, 4), (decode.write_dequantize, format, floats)]
    if name == "MXFP4":
        kernels += [(jobs.write_fused, torch.float16)]
        kernels += [(jobs.write_tiled, torch.half, False, floats.order), (jobs.write_rows, torch.half)] * EVERYTHING
    for write, *args in kernels:
        write(code := Code(), target, *args)
        assembly = compiler.machine(target).emit_assembly(compiler.optimized(str(code), target))
        assert not re.search(r"__chkstk|__\w+[sh]f\d|mem(set|cpy|move)|fmaf|__aarch64_", assembly)
