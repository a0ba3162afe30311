"""Timing by the device's events, and planning and the doctor on a GPU."""

import threading
import time

import pytest
import simgpu
import torch
from insight.test_insight import test_stats_account_for_every_byte_and_call  # noqa: F401
from insight.test_plan import llama, test_the_forecast_is_the_plan_that_runs  # noqa: F401
from simgpu.ledger import ledger
from simgpu.streams import Event

from headrace.insight import doctor, speeds
from headrace.transfer import journal


@pytest.fixture(autouse=True)
def _events_tell_the_time(device, monkeypatch):
    """As on CUDA, only once they have passed."""
    if device.type == "cuda":
        return
    record = Event.record

    def timed_record(event, stream=None):
        record(event, stream)
        event.at = time.perf_counter()

    def elapsed_time(event, later):
        assert event.query() and later.query()
        return (later.at - event.at) * 1000

    monkeypatch.setattr(Event, "record", timed_record)
    monkeypatch.setattr(Event, "elapsed_time", elapsed_time, raising=False)


def test_a_trace_has_every_lane_on_the_hosts_clock(twins, tmp_path):
    pair = twins(budget=0.3)
    pair.agree()
    with pair.handle.trace() as trace:
        pair.agree(times=3)
    spans = trace.snapshot()
    assert {span.lane for span in spans} == {"pass", "disk", "bus", "wait", "compute"}
    assert all(trace.start <= span.start <= span.end <= trace.end + 0.01 for span in spans)
    blocks = pair.handle.stats().blocks.values()
    assert all(each.compute_seconds > 0 for each in blocks if each.calls) and any(each.copy_seconds for each in blocks)
    trace.save(tmp_path / "run.html")
    assert 'aria-label="bus"' in (page := (tmp_path / "run.html").read_text()) and 'aria-label="vram"' in page


def test_timing_never_waits_for_the_device_and_is_mostly_skipped(sim, twins, monkeypatch):
    monkeypatch.setattr(journal, "MOST_PENDING", 50)
    pair = twins(budget=0.6)
    pair.agree()
    own, syncs = pair.handle._record.ledger.journal, ledger.syncs[threading.current_thread()]
    with torch.no_grad():
        for _ in range(journal.ALWAYS_TIMED + 4):
            pair.model(pair.x)
    assert pair.handle.stats().blocks["head"].calls == journal.ALWAYS_TIMED + 6
    assert own.tallies["head"].calls.due == journal.ALWAYS_TIMED and len(own._pending) <= 50
    assert ledger.syncs[threading.current_thread()] == syncs and simgpu.races() == []


def test_the_doctor_measures_the_bus_and_passes(device, tmp_path, monkeypatch):
    monkeypatch.setattr(speeds, "STRETCH", 1 << 20)
    findings = {each.topic: each for each in doctor.examine(tmp_path, device)}
    assert [each for each in findings.values() if each.failed] == []
    assert "pinning" in findings and f"GB/s to {device}" in findings["bus"].found
