"""Loading returns at once, and resident weights arrive while the model is used."""

import contextlib
import errno
import gc
import itertools
import os
import signal
import threading
import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from helpers import LAYER, WIDTH, Layer, Net, same, size_of
from runtime.test_experts import EXPERTS, KINDS, route
from torch import nn

import headrace
from headrace.backends import disk, host
from headrace.transfer.background import Backlog
from headrace.transfer.workers import Job


class Disk:
    """The loading threads read only what is let through, and all their reads are counted."""

    def __init__(self, monkeypatch):
        self.offsets, self.is_broken, self._turns, read_at = [], False, threading.Semaphore(0), disk.read_at

        def held_read_at(fd, buffers, offset):
            if threading.current_thread().name == "headrace-load":
                assert self._turns.acquire(timeout=60)
                if self.is_broken:
                    raise OSError(errno.EIO, "Input/output error")
                self.offsets.append(offset)
            return read_at(fd, buffers, offset)

        monkeypatch.setattr(disk, "read_at", held_read_at)

    def let_through(self):
        self._turns.release(100_000)

    @contextlib.contextmanager
    def trickling(self):
        """One read every two milliseconds, so that what is done meanwhile meets weights in every state."""
        stop = threading.Event()

        def trickle():
            while not stop.wait(0.002):
                self._turns.release()

        (thread := threading.Thread(target=trickle)).start()
        try:
            yield
        finally:
            stop.set()
            thread.join()


def wait_for_loading():
    for thread in threading.enumerate():
        if thread.name == "headrace-load":
            thread.join()


@pytest.fixture
def held(monkeypatch):
    wait_for_loading()
    yield (held := Disk(monkeypatch))
    held.let_through()
    wait_for_loading()


@pytest.mark.parametrize("budget", [2.0, 0.6])
def test_loading_does_not_wait_and_no_resident_weight_is_read_twice(twins, held, budget):
    pair = twins(budget=budget)
    resident = pair.handle.stats().bytes_read
    assert (held.offsets, resident > 4 * LAYER) == ([], True)
    with held.trickling():
        pair.agree(times=1)
    assert len(held.offsets) == len(set(held.offsets)) == resident // LAYER
    stats = pair.handle.stats()
    ahead = sum(pair.handle.plan.rings["ram"])
    assert stats.bytes_read <= 17 * LAYER + ahead
    assert stats.blocks["(loading)"].bytes_read == resident
    pair.within_budget()


@pytest.fixture
def slow_pages(monkeypatch):
    """The loading threads get four weights' pages slowly, and then no more until the event is set."""
    wait_for_loading()
    touch, count, go_on = host.touch, itertools.count(), threading.Event()

    def slow_touch(data):
        if threading.current_thread().name == "headrace-load":
            until = time.thread_time() + 0.1
            while time.thread_time() < until:
                torch.empty(1 << 20).fill_(0)
            assert next(count) < 4 or go_on.wait(60)
        touch(data)

    monkeypatch.setattr(host, "touch", lambda data: touch(data) if go_on.is_set() else slow_touch(data))
    yield go_on
    go_on.set()
    wait_for_loading()


class Counting(Layer):
    def forward(self, x):
        self.down.weight.data.add_(1e-3)
        return super().forward(x)


@pytest.mark.parametrize("budget", [2.0, 0.8])
def test_where_fresh_pages_are_slow_passes_stream_what_has_not_arrived(twins, slow_pages, budget):
    pair = twins(lambda: Net(depth=16), budget=budget)
    pair.agree()
    same(*(torch.autograd.grad(model(x := pair.x.clone().requires_grad_()).sum(), x) for model in pair))
    assert host.Unwritten.total > 10 * LAYER
    slow_pages.set()
    pair.handle.wait()
    pair.agree(times=1)
    before = pair.moved()
    pair.agree(times=1)
    assert pair.moved() - before <= pair.handle.plan.disk_bytes_per_pass + 2 * LAYER * (budget < 1)
    pair.within_budget()


def test_a_loading_thread_that_is_only_kept_waiting_causes_no_second_read(twins, monkeypatch):
    touch = host.touch
    monkeypatch.setattr(host, "touch", lambda data: time.sleep(0.02) or touch(data))
    pair = twins(lambda: Net(depth=16), budget=2.0)
    pair.agree(times=1)
    assert pair.moved() <= size_of(pair.plain)


class Looping(Net):
    def forward(self, x):
        for _ in range(10):
            x = super().forward(x).tanh()
        return x


def test_a_pass_that_uses_its_weights_again_streams_them_only_once(twins, slow_pages):
    pair = twins(lambda: Looping(depth=16), budget=2.0)
    pair.model.head.register_forward_hook(lambda *_: slow_pages.set())
    pair.agree(times=1)
    assert 1.5 * size_of(pair.plain) < pair.moved() <= 2 * size_of(pair.plain)


def test_the_ring_of_such_a_pass_goes_when_the_budget_shrinks(twins, slow_pages):
    pair = twins(lambda: Net(depth=16), budget=2.0)
    pair.agree(times=1)
    loader = pair.model.head.weight._storage.arrival._loader
    assert loader._ring
    threading.Timer(0.1, slow_pages.set).start()
    pair.handle.resize(ram="min")
    assert (loader._ring, loader.backlog.bytes_left) == (None, 0)
    pair.agree()


def test_a_write_in_such_a_pass_lasts(twins, slow_pages):
    pair = twins(lambda: Net(16, Counting), budget=2.0)
    threading.Timer(0.3, slow_pages.set).start()
    pair.agree()
    pair.agree_on_state()


def test_a_weight_that_is_used_goes_before_the_others(twins, held):
    pair = twins(lambda: Net(depth=64), budget=2.0)
    with held.trickling():
        same(*(model.layers[60].up.weight + 0 for model in pair))
        assert len(held.offsets) < 100


CHANGES = {
    "edit": lambda model, _: model.head.weight.data.mul_(2),
    "replace": lambda model, _: setattr(model.head.weight, "data", torch.ones(WIDTH, WIDTH)),
    "new parameter": lambda model, _: setattr(model.head, "weight", nn.Parameter(torch.ones(WIDTH, WIDTH))),
    "array": lambda model, _: model.head.weight.detach().numpy().fill(1),
    "cast": lambda model, _: model.half().float(),
    "shrink": lambda _, handle: handle and handle.resize(ram="min"),
    "release": lambda _, handle: handle and handle.release(),
    "remove": lambda _, handle: handle and handle.remove(),
    "offload again": lambda model, handle: handle and headrace.offload(model, ram=6 * LAYER, device="cpu"),
}


@pytest.mark.parametrize("budget", [2.0, 0.6])
@pytest.mark.parametrize("change", CHANGES)
def test_changes_while_weights_arrive(twins, held, change, budget):
    pair = twins(budget=budget)
    with held.trickling():
        CHANGES[change](pair.model, pair.handle)
        CHANGES[change](pair.plain, None)
        if change in ("shrink", "release"):
            assert pair.handle.stats().ram_bytes <= (2 * LAYER if change == "shrink" else LAYER)
        pair.agree()
        pair.agree_on_state()


def test_a_file_that_changes_before_its_weights_arrive_is_an_error(twins, held):
    pair = twins(budget=2.0)
    os.truncate(pair.path, 4096)
    held.let_through()
    wait_for_loading()
    for use in (pair.agree, pair.handle.wait, pair.agree, pair.handle.wait):
        with pytest.raises(headrace.CheckpointError, match=f"{pair.path.name}.*changed"):
            use()


def test_after_waiting_a_model_that_fits_does_without_the_file_that_changes(twins, held):
    pair = twins(budget=2.0)
    with held.trickling():
        pair.handle.wait()
    os.truncate(pair.path, 4096)
    pair.agree()


def test_reads_that_failed_in_the_background_are_made_again(twins, held):
    pair, held.is_broken = twins(budget=2.0), True
    held.let_through()
    wait_for_loading()
    held.is_broken = False
    pair.agree()
    before = pair.moved()
    pair.agree()
    assert pair.moved() == before
    pair.within_budget()


def test_an_error_from_a_signal_handler_ends_the_wait(twins, held, monkeypatch):
    pair = twins(budget=2.0)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError), held.trickling():
        patch.setattr(Job, "join", Mock(side_effect=[TimeoutError, *[None] * 1000]))
        pair.handle.wait()
    held.let_through()
    pair.agree()


def test_a_rank_takes_memory_that_is_about_to_be_filled_for_its_own(held, monkeypatch):
    def process(rss):
        return Mock(**{"memory_info.return_value": SimpleNamespace(rss=rss)})

    this = process(100 + 10)  # Each rank has 100 besides its weights, of which this one has read 10 out of 50.
    this.parent().children.return_value = [this, process(100 + 20)]
    monkeypatch.setattr(host.psutil, "Process", lambda: this)
    monkeypatch.setattr(host.Unwritten, "total", 40)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert host.held_by_other_ranks(50) == 20


def test_pages_that_are_written_while_the_system_is_asked_count_once(monkeypatch):
    wait_for_loading()
    monkeypatch.setattr(host.Unwritten, "total", 50)

    def memory_info():
        host.Unwritten.total = 20
        return SimpleNamespace(rss=100 + 30)

    monkeypatch.setattr(host.psutil, "Process", lambda: SimpleNamespace(memory_info=memory_info))
    assert host.resident() == 150


def test_memory_that_is_about_to_be_filled_is_not_free_and_goes_with_the_model(twins, held):
    pair = twins(lambda: Net(depth=32), budget=2.0)
    handle, size = pair.handle, size_of(pair.plain)
    assert host.Unwritten.total > 0.9 * size
    del pair
    gc.collect()
    held.let_through()
    wait_for_loading()
    assert (host.Unwritten.total, handle.stats().ram_bytes, len(held.offsets) <= 4) == (0, 0, True)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_shares_the_weights(twins, held):
    pair = twins(budget=2.0)
    with held.trickling():
        before = pair.moved()
        if not (child := os.fork()):
            try:
                pair.agree()
                os._exit(pair.moved() != before)
            finally:
                os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_reads_for_itself_if_ctrl_c_ended_the_wait(twins, held, monkeypatch):
    pair = twins(budget=2.0)
    monkeypatch.setattr(Backlog, "join", lambda self, cancel: None)
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            pair.agree()
            os._exit(0)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("budget", [2.0, 0.5])
@pytest.mark.parametrize("kind", KINDS)
def test_experts_that_are_on_their_way_are_not_read_again(twins, held, kind, budget):
    pair = twins(KINDS[kind], budget=budget)
    with held.trickling():
        route(pair, range(EXPERTS))
    assert pair.moved() <= size_of(pair.plain) + sum(pair.handle.plan.rings["ram"])
    pair.within_budget()


@pytest.mark.parametrize("build", [Net, *KINDS.values()])
def test_a_model_whose_file_failed_it_is_freed(twins, held, build):
    pair = twins(build, budget=0.5)
    with held.trickling():
        pair.handle.wait()
    os.truncate(pair.path, 4096)
    with pytest.raises(headrace.CheckpointError):
        pair.agree() if build is Net else route(pair, range(EXPERTS))
    handle = pair.handle
    del pair
    gc.collect()
    assert handle.stats().ram_bytes == 0
