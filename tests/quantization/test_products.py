"""Formats against their writers' decoders, and products on packed bytes against fp64."""

import gguf
import numpy as np
import pytest
import torch

from headrace.quantization import fp8, kernels, products
from headrace.quantization.description import Format, Plane
from headrace.quantization.ggml import FORMATS
from headrace.quantization.kernels import operators
from headrace.quantization.packed import Packed, packed_form
from headrace.tensors.assemble import concatenate, copy_as
from headrace.tensors.layout import Layout
from headrace.tensors.source import Recipe
from headrace.tensors.spill import Spill

SPILL = Spill()


def stored(tensor):
    return SPILL.write([tensor.contiguous().view(-1).view(torch.uint8).clone()])


def blocks(name, rows, columns, finite=True, seed=0):
    """A source of random blocks, and their values as the gguf package gives them."""
    kind, random = gguf.GGMLQuantizationType[name], np.random.default_rng(seed)
    values, nbytes = gguf.GGML_QUANT_SIZES[kind]
    count = rows * columns // values
    data = random.integers(0, 256, (count * (8 if finite else 1), nbytes), dtype=np.uint8)
    with np.errstate(all="ignore"):
        decoded = gguf.dequantize(data, kind)
    if finite:
        chosen = np.resize(np.flatnonzero(np.abs(decoded).max(1) < 500), count)
        data, decoded = data[chosen], decoded[chosen]
    return FORMATS[name].source(stored(torch.from_numpy(data))), torch.from_numpy(decoded).view(rows, columns)


def matrix_of(source, layout):
    packed, packing = packed_form(source)
    return packing.matrix(layout), packed.read()


def same_bits(found, expected):
    """But for which NaN a NaN is."""
    bits = [values.masked_fill(values.isnan(), 1).contiguous().view(torch.uint8) for values in (found, expected)]
    return torch.equal(found.isnan(), expected.isnan()) and torch.equal(*bits)


def assert_near(found, x, weight, bias=None):
    """As near the fp64 product as the plain model is, give or take the luck of rounding."""
    exact = torch.nn.functional.linear(x.double(), weight.double(), None if bias is None else bias.double())
    plain = torch.nn.functional.linear(x, weight.to(x.dtype), bias)
    assert found.shape == plain.shape and found.dtype == plain.dtype
    luck = 1.05 if x.dtype.itemsize == 2 else 2
    assert (found - exact).norm() <= luck * (plain - exact).norm() + 1e-15 * exact.norm()


def test_every_type_that_gguf_decodes_is_described():
    assert {kind.name for kind in gguf.quants._type_traits} == {*FORMATS, "BF16"}


@pytest.mark.parametrize("name", FORMATS)
def test_operators_decode_any_bytes_as_gguf_does(name):
    source, expected = blocks(name, 40, 512, finite=False)
    matrix, packed = matrix_of(source, Layout.of(expected))
    (segment,), out = matrix.segments, torch.empty_like(expected)
    operators.dequantize(segment, segment.planes(packed), out)
    assert same_bits(out, expected)


def rearranged(change, *weights):
    """What `change` makes of packed weights, as the loaders would assemble it."""
    recipes = [Recipe(source, Layout.of(change(values))) for source, values in weights]
    expected = torch.cat([change(values) for _, values in weights], 0).contiguous()
    layout = Layout.row_major(torch.float32, expected.shape)
    return concatenate(recipes, 0, layout) if len(recipes) > 1 else copy_as(recipes[0], layout), expected


VIEWS = {
    "whole": (lambda w: w, lambda w: w),
    "some rows": (lambda w: w, lambda w: w[5:37]),
    "transposed view": (lambda w: w, lambda w: w.T),
    "transposed copy": (lambda w: w.T, lambda w: w),
    "transposed twice": (lambda w: w.T, lambda w: w.T),
    "rotary order": (lambda w: w.view(4, 8, 2, -1).transpose(1, 2), lambda w: w.flatten(0, 2)),
    "rotary order, transposed": (lambda w: w.view(4, 8, 2, -1).transpose(1, 2), lambda w: w.flatten(0, 2).T),
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("names", [["Q4_K"], ["Q4_K", "Q8_0"]], ids="+".join)
@pytest.mark.parametrize("compiled", [True, False], ids=["compiled", "operators"])
def test_views_multiply_and_give_their_rows(view, names, compiled, monkeypatch):
    if not compiled:
        monkeypatch.setattr(kernels, "compiled_for", lambda device: None)
    copy, look = VIEWS[view]
    source, whole = rearranged(copy, *(blocks(name, 64, 256) for name in names))
    weight = look(whole)
    matrix, packed = matrix_of(source, Layout.of(weight))
    if len(names) > 1 and view in ("transposed copy", "transposed twice"):
        assert matrix is None  # Neither its rows nor its columns are packed rows.
        return
    torch.manual_seed(0)
    for count in (1, 3, 45):
        x, bias = torch.randn(count, weight.shape[1]), torch.randn(len(weight))
        assert_near(products.linear(x, matrix, packed, bias), x, weight, bias)
    indexes = torch.randint(len(weight), (50,))
    assert torch.equal(products.rows(matrix, packed, indexes), weight[indexes])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64], ids=str)
def test_what_no_kernel_takes_is_multiplied_by_tiles(dtype, monkeypatch):
    monkeypatch.setitem(products.TILE_BYTES, "cpu", 4000)
    monkeypatch.setattr(products, "_most_activations", lambda x: 900)
    torch.manual_seed(0)
    codes, scales = torch.randn(70, 45).to(fp8.E4M3), torch.rand(5, 3)
    weight = codes.float() * scales.repeat_interleave(16, 0).repeat_interleave(16, 1)[:70, :45]
    value = Plane(0, 1).real(fp8.E4M3) * Plane(1, 4, 16, 16).real(torch.float32)
    source = Packed([stored(codes), stored(scales)], Format("fp8", value), 45)
    matrix, packed = matrix_of(source, Layout.of(weight))
    for view, values in ((matrix, weight), (matrix.T, weight.T)):
        for x in (torch.randn(values.shape[1], 9, 7).permute(2, 1, 0), torch.randn(0, values.shape[1])):
            assert_near(products.linear(x.to(dtype), view, packed), x.to(dtype), values)


def test_experts_give_equal_matrices():
    source, values = blocks("Q6_K", 3 * 16, 256)
    layout = Layout.of(values[:16])
    found = [matrix_of(source.slice(at * layout.nbytes, layout.nbytes), layout) for at in range(3)]
    assert len({id(matrix) for matrix, _ in found}) == 1
    other = blocks("Q4_K", 16, 256)[0]
    assert matrix_of(other, layout)[0] != found[0][0] != matrix_of(source, layout._replace(offset=256))[0]
    torch.manual_seed(0)
    x, out, spans = torch.randn(50, 256), torch.zeros(50, 16), [(0, 1), (1, 7), (7, 50)]
    groups = [(packed, *span) for (_, packed), span in zip(found, spans, strict=True)]
    products.grouped_linear(x, found[0][0], groups, out)
    for (matrix, packed), (start, end), weight in zip(found, spans, values.split(16), strict=True):
        assert torch.equal(out[start:end], products.linear(x[start:end], matrix, packed))
        assert_near(out[start:end], x[start:end], weight)
