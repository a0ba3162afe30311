"""Files from llama.cpp's own converter give the original's logits. `gguf_files/make.py` makes them."""

import os
from pathlib import Path

import pytest
import torch
from gguf_files import make
from safetensors.torch import load_file

import headrace

FILES = Path(make.__file__).parent
WIDE = os.environ.get("HEADRACE_WIDE_GGUF")
"""A folder that `make.py --wide` has filled."""


def expected(name, folder=FILES):
    return load_file(Path(folder) / "outputs.safetensors")[name]


def close(model, wanted):
    torch.testing.assert_close(make.output_of(model), wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", make.cases(4))
def test_a_file_alone_gives_the_originals_logits(name):
    close(headrace.from_pretrained(FILES / f"{name}.gguf", device="cpu", dtype="float32"), expected(name))
