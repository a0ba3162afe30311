"""A simulated AMD card under Linux, whose driver leaves the desktop and games out of what it tells torch."""

import sys
from types import SimpleNamespace

import pytest
import simgpu
import torch
from simgpu import ledger

from headrace.backends import backend_for, cuda

MIB = 1 << 20


@pytest.mark.skipif(sys.platform == "win32", reason="a PCI address has colons, which no file name has there")
def test_sysfs_is_asked_what_other_programs_use(sim, tmp_path, monkeypatch):
    simgpu.reset(100 * MIB)
    simgpu.take_memory(30 * MIB)
    ledger.wddm, ledger.has_nvml = True, False
    card = SimpleNamespace(total_memory=100 * MIB, is_integrated=0, pci_domain_id=0, pci_bus_id=45, pci_device_id=0)
    monkeypatch.setattr(torch.get_device_module(sim), "get_device_properties", lambda device: card)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(cuda, "PCI_DEVICES", tmp_path)
    backend = backend_for(sim, pin=True)
    assert backend.used_by_all() is None and backend.memory()[0] > 99 * MIB

    (folder := tmp_path / "0000:2d:00.0").mkdir()
    (folder / "mem_info_vram_used").write_text(f"{30 * MIB}\n")
    assert backend.memory() == (70 * MIB, 100 * MIB)
