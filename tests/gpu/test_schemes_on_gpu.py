"""Quantized safetensors files again on the GPU: the schemes whose steps are not all derived from a description."""

import pytest
from integrations import test_quantized_models
from quantization import test_schemes


@pytest.mark.parametrize("scheme", ["awq", "gptq", "compressed-act-order", "rotated"])
def test_every_tier(device, tmp_path, scheme):
    test_schemes.test_each_scheme_stays_packed_and_gives_the_plain_result_in_every_tier(device, tmp_path, scheme)


def test_gpt_oss(device, tmp_path):
    test_quantized_models.test_gpt_oss(device, tmp_path, "from_pretrained")
