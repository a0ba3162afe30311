import sys

import platformdirs
import pytest
import torch
from hypothesis import HealthCheck, settings

from headrace.transfer.ring import Ring

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


KERNELS = platformdirs.user_cache_path("headrace") / "kernels"
"""All tests share the compiled kernels."""

NOT_ON_WINDOWS = (
    "ctrl_c",
    "forked",
    "read_error",
    "full_disk",
    "file_that_changes",
    "replaced_or_deleted",
    "deleting_the_model",
    "saving_over",
    "saving_in_every_way",
    "file_with_no_name",
    "link",
)
"""Tests of signals, forks, links, Unix's calls, and writing over a file that is in use."""


def pytest_runtest_setup(item):
    if sys.platform == "win32" and any(word in item.originalname for word in NOT_ON_WINDOWS):
        pytest.skip("it needs Unix")


@pytest.fixture
def device(monkeypatch):
    """The CPU, with ring memory poisoned as soon as it is free, so that a missed load cannot find old bytes."""
    sweep = Ring._sweep

    def poisoning_sweep(ring):
        for span in ring._live:
            if span.storage.expired():
                ring._buffer.numpy()[span.start : span.end] = 0xFF
        sweep(ring)

    monkeypatch.setattr(Ring, "_sweep", poisoning_sweep)
    return torch.device("cpu")


@pytest.fixture(autouse=True)
def _seeded_with_private_spill(tmp_path, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / "cache")
    monkeypatch.setattr("headrace.quantization.kernels.cpu.compiler.cache_folder", lambda: KERNELS)


@pytest.fixture
def twins(device, tmp_path):
    from helpers import Twins

    return lambda *args, **options: Twins(device, tmp_path, *args, **options)
