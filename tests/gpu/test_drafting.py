"""Drafts, again on the GPU."""

import pytest
import simgpu
import torch
from gpu.conftest import REAL
from helpers import same
from integrations.test_drafts import FIXED, IDS, folder, load, passes, plain  # noqa: F401


@pytest.mark.parametrize(("kind", "most_passes"), [("small", 4), ("self", 3)])
def test_a_draft_samples_with_the_gpu_s_random_numbers(device, load, folder, kind, most_passes, monkeypatch):  # noqa: F811
    if not REAL:
        monkeypatch.setattr(torch, "Generator", simgpu.Generator)
    model, outputs = load(folder / kind if kind == "small" else kind), []
    for settings in ({"assistant_model": None}, FIXED):
        torch.manual_seed(0)
        outputs.append(passes(model, IDS.to(device), max_new_tokens=4, do_sample=True, temperature=9.0, **settings))
    (expected, _), (tokens, count) = outputs
    same(tokens, expected)
    assert count <= most_passes
