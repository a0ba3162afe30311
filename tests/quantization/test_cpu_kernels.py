"""The compiled kernels of the CPU."""

import pytest
import torch
from quantization.test_products import assert_near, blocks, matrix_of, same_bits

from headrace.quantization import products
from headrace.quantization.ggml import FORMATS
from headrace.quantization.kernels import cpu, operators
from headrace.tensors.layout import Layout

pytestmark = pytest.mark.skipif(cpu.compiler.host() is None, reason="needs AVX2 or NEON")


@pytest.fixture(autouse=True)
def only_compiled(monkeypatch):
    monkeypatch.delattr(operators, "dequantize")
    monkeypatch.delattr(products, "_tiles")


def width_of(name):
    """Whole steps, and a rest if the blocks allow one."""
    return 512 + FORMATS[name].values % 256 * 3


@pytest.mark.parametrize("name", FORMATS)
def test_any_bytes_are_decoded_as_gguf_decodes_them(name):
    source, expected = blocks(name, 40, width_of(name), finite=False)
    matrix, packed = matrix_of(source, Layout.of(expected))
    assert same_bits(products.rows(matrix, packed, torch.arange(40)), expected)
    for dtype in (torch.bfloat16, torch.float16):
        assert same_bits(source.cast(torch.float32, dtype).read().view(dtype), expected.to(dtype).flatten())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_products_are_as_near_as_the_plain_models(name, dtype):
    source, weight = blocks(name, 203, width_of(name))
    matrix, packed = matrix_of(source, Layout.of(weight))
    torch.manual_seed(0)
    for count in (1, 37):
        x, bias = torch.randn(count, weight.shape[1]).to(dtype), torch.randn(len(weight)).to(dtype)
        assert_near(products.linear(x, matrix, packed, bias), x, weight, bias)
