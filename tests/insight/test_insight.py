"""`stats()`, logging, the profiler and `trace()`."""

import gc
import json
import logging
import time
import weakref
from collections import Counter
from itertools import pairwise
from xml.etree import ElementTree

import pytest
import torch
from helpers import Layer, Net, size_of
from PIL import Image

import headrace
from benchmarks import browser, pictures
from headrace.insight.timeline import verdict
from headrace.planning.sizes import format_size
from headrace.transfer.journal import Span
from headrace.transfer.reader import Reader

NAP = 0.004


class Slow(Layer):
    def forward(self, x):
        time.sleep(NAP)
        return super().forward(x)


def slow_disk(monkeypatch):
    read = Reader._read_direct
    monkeypatch.setattr(Reader, "_read_direct", lambda *args: (time.sleep(NAP), read(*args))[1])


def traced(pair, path, times=4):
    with pair.handle.trace() as trace:
        pair.agree(times=times)
    trace.save(path)
    return trace


def test_stats_account_for_every_byte_and_call(twins):
    pair = twins()
    pair.agree(times=5)
    stats, fixed = pair.handle.stats(), sum(pair.handle.plan.fixed.values())
    held = stats.ram_bytes if pair.device.type == "cpu" else stats.vram_bytes
    assert stats.bytes_loaded + stats.bytes_deferred + fixed == size_of(pair.plain)
    assert 0 < stats.bytes_saved == size_of(pair.plain) - held < stats.bytes_deferred
    assert stats.passes == 5 and {stats.blocks[name].calls for name in stats.bytes_by_module} == {5}
    on_disk = [stats.blocks[name] for name, tiers in stats.bytes_by_module.items() if tiers["disk"]]
    assert on_disk and all(each.read_seconds > 0 and each.bytes_read for each in on_disk)
    assert stats.bytes_read - pair.budget <= sum(each.bytes_read for each in stats.blocks.values()) <= stats.bytes_read


@pytest.mark.parametrize("grad", [False, True])
def test_time_goes_to_waiting_or_to_computing(twins, monkeypatch, grad):
    slow_disk(monkeypatch)
    pair = twins(budget="min")
    with torch.set_grad_enabled(grad):
        pair.model(pair.x)
        before = pair.handle.stats().blocks
        pair.model(pair.x)
    after = pair.handle.stats().blocks
    names = [name for name in after if after[name].calls]
    waits = sorted(after[name].wait_seconds - before[name].wait_seconds for name in names)
    computes = sorted(after[name].compute_seconds - before[name].compute_seconds for name in names)
    assert waits[len(names) // 2] > NAP / 2 > computes[len(names) // 2] > 0


def test_a_trace_is_perfetto_json_whose_lanes_do_not_overlap(twins, tmp_path):
    pair = twins(lambda: Net(layer=Slow), blocks=Slow)
    trace = traced(pair, tmp_path / "run.json")
    count = len(trace.spans)
    pair.agree()
    assert len(trace.spans) == count
    events = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
    spans = [each for each in events if each["ph"] == "X"]
    assert Counter(each["cat"] for each in spans)["pass"] == 4
    assert sum(each["dur"] for each in spans if (each["cat"], each["name"]) == ("compute", "layers.3")) >= 4e6 * NAP
    for lane in ("pass", "wait", "compute"):
        own = [each for each in spans if each["cat"] == lane]
        assert own and all(0 <= a["ts"] + a["dur"] <= b["ts"] + 0.01 for a, b in pairwise(own))
    levels = [each["args"] for each in events if each["ph"] == "C"]
    assert levels and all(0 < each["held"] <= each["budget"] == pair.budget for each in levels)
    with pytest.raises(headrace.OptionError, match=r"\.html or \.json"):
        trace.save(tmp_path / "run.txt")


def test_the_page_names_the_disk_when_that_is_slow(twins, tmp_path, monkeypatch):
    slow_disk(monkeypatch)
    traced(twins(budget="min"), tmp_path / "run.html", times=1)
    assert '"verdict">The disk ' in (tmp_path / "run.html").read_text()


@pytest.mark.parametrize(
    ("seconds", "start"),
    [
        ({}, "The model was not called"),
        ({"pass": 1, "compute": 0.95, "wait": 0.05, "disk": 0.9}, "Computation limits"),
        ({"pass": 1, "compute": 0.4, "wait": 0.6, "disk": 0.9, "bus": 0.3}, "The disk limits"),
        ({"pass": 0.1, "compute": 0.4, "wait": 0.6, "disk": 0.3, "bus": 0.9}, "The bus limits"),
        ({"pass": 1, "compute": 0.5, "wait": 0.5, "disk": 0.5}, "The disk and the computation take turns"),
    ],
)
def test_the_sentence_follows_the_times(seconds, start):
    assert verdict([Span(lane, "", 0, length, 10**9) for lane, length in seconds.items()]).startswith(start)


def test_a_long_trace_keeps_its_end_and_makes_a_small_page(twins, tmp_path, monkeypatch):
    for module in ("runtime.trace", "insight.page"):
        monkeypatch.setattr(f"headrace.{module}.MOST_SPANS", 300)
    monkeypatch.setattr("headrace.insight.timeline.MOST_BARS", 20)
    trace = traced(twins(), tmp_path / "run.html", times=20)
    page = (tmp_path / "run.html").read_text()
    assert len(trace.spans) == 300 and "Only the end" in page and "% busy" in page and len(page) < 400_000


def test_a_trace_ends_with_an_interruption_and_keeps_no_model_alive(twins, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    pair = twins()
    hook = pair.model.layers[3].up.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt), pair.handle.trace() as trace:
        pair.agree()
    hook.remove()
    pair.agree()
    handle, model = pair.handle, weakref.ref(pair.model)
    del pair, hook
    gc.collect()
    trace.save(tmp_path / "run.html")
    assert model() is None and handle.stats().passes == 2 and not any(each.lane == "pass" for each in trace.spans)


def test_the_peak_is_shown_against_the_budget_of_its_time(twins, tmp_path):
    pair = twins()
    before = pair.handle.plan.budgets[tier := pair.handle.plan.device_tier]
    with pair.handle.trace() as trace:
        pair.agree()
        pair.handle.resize(**{tier: "min"})
        pair.agree()
    trace.save(tmp_path / "run.html")
    assert f"<br>of {format_size(before)}" in (tmp_path / "run.html").read_text()


def test_the_logger_is_silent_until_asked(twins, caplog, capsys):
    pair = twins(budget="min")
    pair.agree(times=1)
    assert not caplog.records and capsys.readouterr() == ("", "")
    with caplog.at_level(logging.INFO, "headrace"):
        pair.agree(times=1)
    assert "After pass 2" in caplog.text and "Swapped" not in caplog.text
    with caplog.at_level(logging.DEBUG, "headrace"):
        pair.agree(times=1)
    assert "Swapped in 'layers.3.up'" in caplog.text


def test_blocks_show_by_name_in_the_profiler(twins):
    pair = twins()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        pair.agree(times=1)
    assert {each.name for each in profile.events()} >= pair.handle.stats().bytes_by_module.keys()


@pytest.mark.skipif(not browser.CHROMIUM, reason="Chromium is not installed")
def test_the_page_shows_in_a_browser_with_names_as_text(twins, tmp_path):
    def build():
        model = type("<em>Net</em>", (torch.nn.Sequential,), {})(*(Layer() for _ in range(6)))
        model.add_module('"><em>é&amp;</em>', Layer())
        return model

    traced(twins(build), tmp_path / "run.html")
    document = browser.render(tmp_path / "run.html", tmp_path / "run.png", 1080, 1000)
    assert "<h1>&lt;em&gt;Net&lt;/em&gt;</h1>" in document and '"&gt;&lt;em&gt;é&amp;amp;&lt;/em&gt;' in document
    assert "</em></" not in document and "<script" not in document and "http" not in document.replace("http-equiv", "")
    colours = {colour: count for count, colour in Image.open(tmp_path / "run.png").convert("RGB").getcolors(1 << 20)}
    disk, compute, ram = (0xE6, 0x9F, 0), (0, 0x72, 0xB2), (0x56, 0xB4, 0xE9)
    assert all(colours.get(each, 0) > 200 for each in (disk, compute, ram))


def test_the_chart_is_drawn_from_saved_figures(tmp_path):
    case = {"workload": "<Big> & slow", "case": "A token", "seconds": {"headrace": 0.5, "peer": 2.0}, "limit": 0.4}
    (tmp_path / "figures.json").write_text(json.dumps([case]))
    pictures.chart([tmp_path / "figures.json"], tmp_path / "chart.svg")
    root = ElementTree.parse(tmp_path / "chart.svg").getroot()
    _, peer, ours = (each.get("width") for each in root.findall("{*}rect"))
    assert float(peer) == 4 * float(ours) and "<Big> & slow" in "".join(root.itertext())
