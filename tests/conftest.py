import gc
import os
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

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on being imported, which transformers brings about.
gc.set_threshold(*gc.get_threshold()[:2], 200)  # Full collections would take a tenth of the time of the imports.


KERNELS = platformdirs.user_cache_path("headrace") / "kernels"
"""All tests share the compiled kernels."""

NOT_ON_WINDOWS = {
    "test_ctrl_c_at_any_moment": "it has no timer signal",
    "forked": "it has no fork",
    "shared_memory_from_before": "it has no fork",
    "file_that_changes": "it refuses the writer",
}
"""Parts of the names of tests, and why Windows cannot run them."""


def pytest_collection_finish():
    gc.freeze()  # Later collections need not look at the imported libraries again.


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton's bindings report what was frozen as leaked.


def pytest_runtest_setup(item):
    for words, reason in NOT_ON_WINDOWS.items():
        if sys.platform == "win32" and words in item.originalname:
            pytest.skip(f"not on Windows: {reason}")


@pytest.fixture
def symlinks(tmp_path):
    try:
        (tmp_path / "trial").symlink_to(__file__)
    except OSError:
        pytest.skip("Windows allows symbolic links to few users")
    (tmp_path / "trial").unlink()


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
