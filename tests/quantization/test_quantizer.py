import pytest
import torch
from quantization.test_products import SPILL, assert_near, matrix_of, stored

from headrace.errors import OptionError
from headrace.quantization import products, quantizer, storage_dtype
from headrace.quantization.packed import packed_form
from headrace.tensors.layout import CPU, Layout
from headrace.tensors.lazy import from_source

ERRORS = {torch.int8: 0.007, torch.int4: 0.09, torch.float8_e4m3fn: 0.03, torch.float8_e5m2: 0.06, torch.half: 3e-4}


def in_a_file(weight):
    return from_source(stored(weight), Layout.of(weight), CPU, SPILL)


@pytest.mark.parametrize("kind", ERRORS, ids=str)
def test_weights_are_rounded_alike_from_files_and_memory_and_multiply_packed(kind):
    torch.manual_seed(0)
    weight = torch.randn(70, 288)
    source, layout = storage_dtype.quantize(weight, torch.float32, kind, SPILL)
    assert torch.equal(source.read(), storage_dtype.quantize(in_a_file(weight), torch.float32, kind, SPILL)[0].read())
    values = layout.view(source.read())
    assert 0 < (values - weight).norm() < ERRORS[kind] * weight.norm()
    matrix, packed = matrix_of(source, layout)
    for x in (torch.randn(1, 288).bfloat16(), torch.randn(30, 288)):
        assert_near(products.linear(x, matrix, packed), x, values)


@pytest.mark.parametrize(("kind", "bits"), [(torch.int8, 8.5), (torch.int4, 4.5)], ids=str)
def test_integers_hold_any_finite_weight_of_any_shape(kind, bits):
    torch.manual_seed(0)
    for size in (1e-30, 1, 1e30):
        weight = torch.randn(32, 5, 3, 3) * size
        weight[:8] = 0
        assert storage_dtype.can_quantize("weight", weight, torch.float32, kind)
        source, layout = storage_dtype.quantize(weight, torch.float32, kind, SPILL)
        assert packed_form(source)[0].nbytes == weight.numel() * bits / 8
        assert (layout.view(source.read()).double() - weight).norm() < ERRORS[kind] * weight.double().norm()
    assert not storage_dtype.can_quantize("weight", torch.randn(33, 33), torch.float32, kind)
    weight[9] = torch.inf
    with pytest.raises(OptionError, match="infinite or huge"):
        quantizer.quantized(stored(weight), torch.float32, 32, kind).read()
