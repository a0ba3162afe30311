"""Streaming to MPS. The simulator fails a test that pins, makes a stream, or uses the device from a worker."""

import pytest
import simgpu
import torch
from backends.test_platforms import test_all_fp8_codes  # noqa: F401
from simgpu import ledger

from headrace.backends import backend_for, host, probe, resolve_device

MB = 1 << 20


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("budget", ["min", 0.6, 1.5])
def test_a_streamed_model_equals_the_plain_one(budget, loaded, twins):
    pair = twins(budget=budget, loaded=loaded)
    pair.agree(times=3)
    pair.agree(pair.x, order=[5, 0, 0, 7])
    for model in pair:
        model(pair.x).sum().backward()
    torch.testing.assert_close(pair.model.layers[0].up.weight.grad, pair.plain.layers[0].up.weight.grad)
    pair.handle.remove()
    pair.agree_on_state()


def test_a_copy_is_made_by_the_thread_that_waits_for_it(device):
    backend = backend_for(device, pin=True)
    source, destination = backend.allocate_host(64).fill_(7), backend.allocate(64).zero_()
    event = backend.copy([(destination, source)], [])
    assert destination.sum().item() == 0
    backend.wait_for(event)
    source.zero_()
    backend.wait_for(event)
    assert destination.tolist() == [7] * 64


def test_memory_stays_under_the_recommended_size_and_free_ram(apple, monkeypatch):
    simgpu.reset(100 * MB, apple=True)
    backend = backend_for(apple, pin=True)
    held = [backend.allocate(30 * MB), backend.allocate(10 * MB)]
    held.pop()
    assert backend.memory() == (70 * MB, 100 * MB)
    monkeypatch.setattr(host, "memory", lambda: (5 * MB, 128 * MB))
    assert backend.memory() == (15 * MB, 100 * MB)


def test_dtypes_are_probed(apple):
    assert probe.computes_in(apple, torch.bfloat16) and not probe.computes_in(apple, torch.float64)
    ledger.missing_dtypes.add(torch.bfloat16)
    assert not probe.computes_in(apple, torch.bfloat16)


@pytest.mark.skipif(torch.cuda.is_available(), reason="CUDA comes first")
def test_auto_finds_mps_and_its_chip(monkeypatch):
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: "Apple M2")
    assert resolve_device("auto") == resolve_device("mps") == torch.device("mps", 0)
    assert probe.name_of(resolve_device("auto")) == "Apple M2"
