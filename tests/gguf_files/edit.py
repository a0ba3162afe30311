"""Variations on the converter's files."""

import functools
from pathlib import Path

import gguf
import numpy as np
import torch
from gguf_files import make

FILES = Path(__file__).parent


@functools.cache
def _expected(name, unit):
    return make.output_of(make.original(name, unit))


def check(model, name, unit=make.NARROW):
    """Not to the bit: decays were stored as exponentials, and products are summed in another order."""
    torch.testing.assert_close(make.output_of(model), _expected(name, unit), rtol=1e-4, atol=1e-4)


def edited(name, path, metadata=(), tensors=(), **options):
    """A copy of a file. None takes a key or a tensor out. A tensor is an array, or its bytes and their type."""
    reader = gguf.GGUFReader(FILES / f"{name}.gguf")
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    values |= dict(metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"), **options)
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for key, value in (
        {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors} | dict(tensors)
    ).items():
        if value is not None:
            data, kind = value if isinstance(value, tuple) else (value, None)
            writer.add_tensor(key, np.array(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
