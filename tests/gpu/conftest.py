"""These tests run on CUDA where there is one, and otherwise on the simulated GPU."""

import gc
from weakref import WeakSet

import pytest
import simgpu
import torch

from headrace.runtime.engine import all_engines

REAL = torch.cuda.is_available()


@pytest.fixture
def device(request):
    return torch.device("cuda", 0) if REAL else request.getfixturevalue("sim")


@pytest.fixture
def sim(monkeypatch):
    """The simulated GPU, for tests that need its caps and counters. The test fails if there was a race."""
    if REAL:
        pytest.skip("torch has one accelerator for each process, and here that is CUDA")
    device = simgpu.install()
    simgpu.reset()
    gc.freeze()  # Each test collects garbage, which need not look at what earlier ones have imported and cached.
    monkeypatch.setattr("headrace.runtime.policy.budgets._all", WeakSet())  # Their models would take shares.
    all_engines().clear()
    yield device
    assert simgpu.races() == []
