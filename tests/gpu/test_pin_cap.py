from types import SimpleNamespace

from simgpu import ledger

from headrace.backends import backend_for, cuda, host


def test_windows_pins_less_than_half_of_ram(sim, monkeypatch):
    taken, size = sum(map(len, cuda._pinned.values())), 1 << 20
    monkeypatch.setattr(host, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(host.psutil, "virtual_memory", lambda: SimpleNamespace(total=2.5 * taken + 6 * size))
    held = [backend_for(sim, pin=True).allocate_host(size) for _ in range(3)]
    assert ledger.pinned == 2 * size
    held[0] = None
    held[0] = backend_for(sim, pin=True).allocate_host(size)
    assert ledger.pinned == 2 * size
