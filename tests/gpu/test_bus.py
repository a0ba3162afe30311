"""Pinning, the three waits of a ring, and what crosses the bus."""

import threading

import pytest
import simgpu
import torch
from helpers import LAYER, Net, Twins, size_of
from runtime.test_turns import Parts

from headrace.backends import CudaBackend
from headrace.transfer.reader import Reader


def test_the_steady_state_has_no_host_synchronisation(sim, tmp_path):
    pair = Twins(sim, tmp_path, lambda: Net(16), budget=0.3)
    pair.agree(times=3)
    syncs, before = simgpu.ledger.syncs[threading.current_thread()], pair.handle.stats()
    with torch.no_grad():
        for _ in range(10):
            pair.model(pair.x)
    assert simgpu.ledger.syncs[threading.current_thread()] == syncs
    after = pair.handle.stats()
    assert after.bytes_to_device - before.bytes_to_device > after.bytes_read - before.bytes_read > 0


def _without_wait(monkeypatch, which):
    copy, read = CudaBackend.copy, Reader._read
    if which == "reads bytes":
        monkeypatch.setattr(CudaBackend, "wait_for", lambda self, event: None)
    elif which == "overwrites bytes":
        monkeypatch.setattr(CudaBackend, "copy", lambda self, pairs, after: copy(self, pairs, ()))
    else:
        monkeypatch.setattr(Reader, "_read", lambda *args: read(*args[:3], (), *args[4:]))


@pytest.mark.parametrize("race", ["reads bytes", "overwrites bytes", "host changed"])
def test_each_of_the_three_waits_is_needed(sim, tmp_path, monkeypatch, race):
    pair = Twins(sim, tmp_path, lambda: Net(16), budget=0.3)
    pair.agree()
    assert simgpu.races() == []
    with monkeypatch.context() as patch, torch.no_grad():
        _without_wait(patch, race)
        for _ in range(3):
            pair.model(pair.x)
        found = simgpu.races()
    assert any(race in each for each in found)
    del pair
    simgpu.reset()


def test_ram_is_pinned_at_its_exact_size_and_unpinned_afterwards(sim, tmp_path):
    pair = Twins(sim, tmp_path, vram=6 * LAYER, ram="auto")
    pageable = simgpu.ledger.to_device_pageable
    pair.agree()
    stats = pair.handle.stats()
    assert simgpu.ledger.to_device_pageable == pageable
    assert stats.ram_bytes <= simgpu.ledger.pinned <= stats.ram_bytes + 17 * 4096
    assert stats.ram_bytes + stats.vram_bytes <= size_of(pair.plain) + 6 * LAYER  # Nothing is held twice.
    read = stats.bytes_read
    pair.agree()
    assert pair.handle.stats().bytes_read == read
    del pair
    assert simgpu.ledger.pinned == 0


@pytest.mark.parametrize(("limit", "options"), [(3 * LAYER, {}), (None, {"pin_memory": False})])
def test_without_pinning_results_are_the_same(sim, tmp_path, limit, options):
    simgpu.reset(pin_limit=limit)
    Twins(sim, tmp_path, **options).agree()
    assert simgpu.ledger.pinned <= (limit or 0)


def test_a_second_prompt_reads_no_disk_and_nothing_is_copied_back(sim, tmp_path):
    parts = Parts(sim, tmp_path, device=sim, vram=20 * LAYER, ram=60 * LAYER)
    read = parts.handle.stats().bytes_read
    with torch.no_grad():
        to_host = simgpu.ledger.to_host
        for name in ["text", *["denoiser"] * 10, "vae"] * 2:
            parts.models[name](parts.x)
    assert (parts.handle.stats().bytes_read, simgpu.ledger.to_host) == (read, to_host)


def test_after_releasing_the_gpu_the_next_call_reads_no_disk(sim, tmp_path):
    pair = Twins(sim, tmp_path, budget="auto")
    pair.agree()
    read = pair.handle.stats().bytes_read
    assert pair.handle.release(tier="vram") == 17 * LAYER
    pair.agree()
    stats = pair.handle.stats()
    assert (stats.bytes_read, stats.ram_bytes) == (read, 0)
