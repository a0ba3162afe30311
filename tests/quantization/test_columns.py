"""Products with a packed matrix whose columns were put in another order, as Qwen3.5's are in GGUF."""

import pytest
import torch
from helpers import same
from quantization.test_packed import write_gguf

import headrace
from headrace.quantization import products
from headrace.quantization.packed import packed_form
from headrace.tensors.lazy import recipe_of


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_columns_in_another_order_are_multiplied_from_the_packed_bytes(tmp_path, dtype, transposed):
    def moved(value):
        value = value.unflatten(1, (1, 3, 2, -1)).transpose(2, 3).contiguous().view(value.shape).to(dtype)
        return value.T if transposed else value

    plain = moved(write_gguf(tmp_path / "file", {"w": torch.randn(40, 96)})["w"])
    source, layout = recipe_of(moved(headrace.open_checkpoint(tmp_path / "file")["w"]))
    stored, packing = packed_form(source)
    matrix, packed = packing.matrix(layout), stored.read()
    x, bias = torch.randn(2, plain.shape[1], dtype=dtype), torch.randn(len(plain), dtype=dtype)
    torch.testing.assert_close(products.linear(x, matrix, packed, bias), x @ plain.T + bias)
    products.grouped_linear(x, matrix, [(packed, 0, 2)], out := torch.empty(2, len(plain), dtype=dtype))
    torch.testing.assert_close(out, x @ plain.T)
    same(products.rows(matrix, packed, indexes := torch.tensor([33, 0, 17])), plain[indexes])
    assert packing.matrix(layout.narrow(0, 1, 4)) is None
