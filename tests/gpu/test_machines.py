"""The GPUs that users have: behind Windows' driver, old, integrated, or Intel's. All are simulated."""

import errno
import mmap
from types import SimpleNamespace

import pytest
import simgpu
import torch
from helpers import LAYER, WIDTH, Net, Twins
from simgpu import ledger

import headrace
from headrace import backends
from headrace.backends import XpuBackend, backend_for, commit, host
from headrace.insight import doctor
from headrace.transfer.reader import BOUNCE

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture
def windows(sim, monkeypatch):
    def start(capacity):
        simgpu.reset(capacity)
        ledger.wddm = True
        monkeypatch.setattr(host, "has_wddm", lambda: True)

    return start


def run(model, device, times=3):
    with torch.no_grad():
        for _ in range(times):
            model(torch.ones(1, WIDTH, device=device))


def test_on_windows_other_programs_are_seen_and_nothing_is_paged(sim, windows):
    windows(40 * LAYER)
    simgpu.take_memory(15 * LAYER)
    handle = headrace.offload(model := Net(24), device=sim)
    run(model, sim)
    assert ledger.paged == 0
    assert 15 * LAYER < handle.stats().vram_bytes <= 20 * LAYER


def test_on_windows_weights_give_way_to_a_growing_cache_before_it_is_paged(sim, windows):
    def remember(layer, args):
        cache.append(args[0].clone())

    windows(100 * LAYER)
    headrace.offload(model := Net(60), device=sim)
    cache = []
    for layer in model.layers:
        layer.register_forward_pre_hook(remember)
    with torch.no_grad():
        model(torch.ones(WIDTH, WIDTH, device=sim))
    assert (len(cache), ledger.paged) == (60, 0)


def test_on_windows_an_8_gb_card_keeps_700_mib(sim, windows):
    windows(8 * GIB)
    handle = headrace.offload(model := Net(), device=sim)
    run(model, sim, times=1)
    assert 699 * MIB < 8 * GIB - handle._engine.governor.budgets.room({})["vram"] * 3 // 2 < 701 * MIB


def test_on_windows_the_size_of_the_card_as_a_budget_leaves_the_headroom_too(sim, windows):
    windows(40 * LAYER)
    handle = headrace.offload(model := Net(24), device=sim, vram=40 * LAYER)
    run(model, sim)
    assert 28 * LAYER < handle.stats().peak_vram_bytes <= 35 * LAYER


def test_the_doctor_tells_of_a_torch_that_cannot_use_the_card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("shutil.which", {"nvidia-smi": r"C:\Windows\System32\nvidia-smi.exe"}.get)
    assert any(finding.topic == "cuda" and finding.fix for finding in doctor._devices())


def test_the_doctor_tells_when_other_programs_cannot_be_seen(sim, windows):
    windows(GIB)
    assert not any(finding.fix for finding in doctor._device(sim))
    ledger.has_nvml = False
    assert [finding.topic for finding in doctor._device(sim) if finding.fix] == ["other programs"]


def test_vram_and_ram_together_stay_under_the_commit_limit(sim, tmp_path, monkeypatch):
    simgpu.reset(1 << 30)
    monkeypatch.setattr(commit, "spare", lambda: 30 * LAYER - ledger.pinned - simgpu.api.memory_allocated())
    pair = Twins(sim, tmp_path, lambda: Net(24), budget="auto", vram=10 * LAYER)
    stats = pair.handle.stats()
    assert 22 * LAYER < stats.peak_vram_bytes + stats.peak_ram_bytes <= 27 * LAYER
    pair.agree()  # The plain twin has taken all the rest.


@pytest.mark.parametrize(
    ("files", "disk_free", "expected"),
    [
        ([r"?:\pagefile.sys"], 500, 46),
        ([r"C:\pagefile.sys 0 0"], 5, 5),
        ([r"C:\pagefile.sys 1024 2048"], 500, 0),
        ([r"C:\pagefile.sys 1024 2048", r"D:\pagefile.sys 1024 8192"], 500, 8),
        ([""], 500, 0),
    ],
)
def test_paging_files_grow_as_far_as_their_settings_and_disks_allow(monkeypatch, files, disk_free, expected):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(total=1000 * GIB, free=disk_free * GIB))
    assert commit.growth(files, ram=16 * GIB, size_now=2 * GIB) == expected * GIB


@pytest.mark.parametrize(("number", "winerror"), [(errno.ENOMEM, None), (errno.EINVAL, 1455)])
def test_a_load_survives_a_refused_mapping(tmp_path, monkeypatch, number, winerror):
    class Scarce(mmap.mmap):
        left = 12 * LAYER

        def __new__(cls, file, nbytes, **options):
            if nbytes == BOUNCE:
                return mmap.mmap(file, nbytes, **options)
            if nbytes > Scarce.left:
                error = OSError(number, "The paging file is too small for this operation to complete")
                error.winerror = winerror
                raise error
            Scarce.left -= nbytes
            pages = super().__new__(cls, file, nbytes, **options)
            pages.nbytes = nbytes
            return pages

        def __del__(self):
            Scarce.left += self.nbytes

    monkeypatch.setattr(host, "mmap", SimpleNamespace(**{**vars(mmap), "mmap": Scarce}))
    pair = Twins(torch.device("cpu"), tmp_path, budget="auto")
    assert 0 < pair.handle.stats().ram_bytes <= 12 * LAYER
    pair.agree()


def test_rings_are_pinned_before_weights(sim, tmp_path):
    def rings_are_pinned():
        start, end = simgpu.tensors.span(pair.handle._engine.store.tiers.ordered._staging._buffer)
        return simgpu.pinned.covers(start, end)

    simgpu.reset(pin_limit=10 * LAYER)
    pair = Twins(sim, tmp_path, lambda: Net(24), vram=8 * LAYER, ram=24 * LAYER)
    pair.agree()
    assert rings_are_pinned()
    assert ledger.pinned > 8 * LAYER
    pair.handle.resize(ram="auto")  # No ring in RAM is needed, and weights take its share.
    pair.handle.resize(ram=30 * LAYER)
    pair.agree()
    assert rings_are_pinned()


def test_pinning_resumes_after_a_refusal(sim):
    simgpu.reset(pin_limit=2 * MIB)
    backend = backend_for(sim, pin=True)
    held = [backend.allocate_host(MIB) for _ in range(3)]
    held[0] = None
    assert ledger.pinned == MIB
    held[0] = backend.allocate_host(MIB)
    assert ledger.pinned == 2 * MIB


@pytest.mark.parametrize(("capability", "dtype", "warnings"), [(7, "bf16", 1), (7, "fp16", 0), (8, "bf16", 0)])
def test_bf16_before_ampere_is_warned_of(sim, caplog, capability, dtype, warnings):
    ledger.capability = capability, 5
    headrace.offload(model := Net(), device=sim, dtype=dtype).resize(vram="min")
    del model
    assert caplog.text.count("attention in bfloat16") == warnings
    assert [finding.topic for finding in doctor._device(sim) if finding.fix] == ["attention"] * (capability < 8)


def test_an_integrated_gpu_has_one_budget_that_includes_the_page_cache(sim, tmp_path, monkeypatch):
    def memory():
        return 30 * LAYER - ledger.reserved - ledger.pinned, 40 * LAYER

    simgpu.reset(40 * LAYER)
    ledger.integrated, ledger.page_cache = True, 38 * LAYER
    monkeypatch.setattr(host, "memory", memory)
    handle = headrace.offload(model := Net(24), device=sim)
    run(model, sim)
    stats = handle.stats()
    assert 20 * LAYER < stats.vram_bytes + stats.ram_bytes <= 26 * LAYER


def test_an_integrated_gpu_computes_the_same_in_any_order(sim, tmp_path):
    ledger.integrated = True
    pair = Twins(sim, tmp_path, lambda: Net(16), budget=0.4)
    for order in (range(16), range(0, 16, 3), range(15, -1, -1)):
        pair.agree(order=order)
        pair.handle.release()


def test_memory_that_the_firmware_set_aside_is_the_gpus_own(sim):
    simgpu.reset(1 << 50)
    ledger.integrated = True
    assert not backend_for(sim, pin=True).shares_ram


def test_intel_gpus_are_served_though_their_driver_does_not_tell_what_is_free(sim, tmp_path):
    ledger.intel, backends.BACKENDS["sim"] = True, XpuBackend
    Twins(sim, tmp_path).agree()
    ledger.capacity = simgpu.api.memory_allocated() + 20 * LAYER
    handle = headrace.offload(model := Net(24), device=sim)
    run(model, sim)
    assert 12 * LAYER < handle.stats().vram_bytes < 20 * LAYER


def test_auto_takes_an_intel_gpu_before_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.xpu, "is_available", lambda: True)
    monkeypatch.setattr(torch.xpu, "device_count", lambda: 1)
    assert backends.resolve_device("auto") == torch.device("xpu", 0)
