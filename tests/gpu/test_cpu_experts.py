"""Experts that are computed on the CPU while others are uploaded. The simulated GPU reports any race between them."""

import random

import pytest
import torch
from helpers import LAYER
from runtime.test_experts import EXPERTS, KINDS

from headrace.runtime.experts import on_cpu
from headrace.runtime.experts.on_cpu import Speeds


def uploads(twins, **options):
    """The matrices that are uploaded in ten passes, whose results are near the plain model's."""
    torch.manual_seed(0)
    pair, chance = twins(KINDS["grouped"], vram=6 * LAYER, ram="50MB", **options), random.Random(0)
    pair.plain.load_state_dict({name: value.clone() for name, value in pair.model.state_dict().items()})
    before = pair.moved()
    for _ in range(10):
        for picks, *layers in zip(
            iter(lambda: sorted(chance.sample(range(EXPERTS), 6)), None), *(m.layers for m in pair), strict=False
        ):
            layers[0].picks = layers[1].picks = picks
        with torch.no_grad():
            torch.testing.assert_close(pair.model(pair.x), pair.plain(pair.x), rtol=1e-3, atol=1e-3)
    return pair.moved() - before


@pytest.mark.parametrize("storage_dtype", [None, "fp8"])
def test_the_cpu_takes_its_share_of_the_misses(twins, monkeypatch, storage_dtype):
    alone = uploads(twins, storage_dtype=storage_dtype, cpu_experts=False)
    monkeypatch.setattr(on_cpu, "speeds", lambda *_: Speeds(upload=1, first_token=1, further_token=0, round_trip=0))
    assert 0.3 * alone < uploads(twins, storage_dtype=storage_dtype, cpu_experts=True) < 0.75 * alone
    by_default = uploads(twins, storage_dtype=storage_dtype)
    assert by_default < 0.75 * alone if storage_dtype else by_default == alone


def test_speeds_are_measured_once(twins, monkeypatch):
    measure, measured = on_cpu._measure, []
    monkeypatch.setattr(on_cpu, "_measured", {})
    monkeypatch.setattr(on_cpu, "_measure", lambda *args: measured.append(measure(*args)) or measured[-1])
    uploads(twins, storage_dtype="fp8")
    assert len(measured) == 1 and measured[0].upload > 0 and measured[0].first_token > 0


def test_the_choice_ends_a_layer_soonest():
    counts = {5: 1, 2: 40, 9: 2, 4: 1}
    assert on_cpu.choose(counts, 4, Speeds(upload=10, first_token=1, further_token=1, round_trip=0)) == {5, 4, 9}
    assert on_cpu.choose(counts, 4, Speeds(upload=1, first_token=1, further_token=1, round_trip=0)) == {5, 4}
    assert on_cpu.choose(counts, 4, Speeds(upload=1, first_token=1, further_token=1, round_trip=9)) == set()
