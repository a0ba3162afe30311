"""With no options, on a machine whose free memory is a fixed amount less what the kernel counts for this process."""

import gc
import re
import sys
from pathlib import Path
from weakref import WeakSet

import pytest
import torch
from helpers import save
from runtime.test_experts import KINDS, route
from torch import nn

import headrace
from headrace.backends import host

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux can restart a process's peak")

MIB = 1 << 20
ROOM, WIDTH, DEPTH = 100 * MIB, 512, 48


class Caching(nn.Module):
    """Keeps a copy of its input, as a KV cache would. It computes only one row, to be quick."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x, cache):
        cache.append(x.clone())
        return x + self.down(self.up(x[:1]).relu())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(64, WIDTH)
        self.layers = nn.ModuleList([Caching() for _ in range(DEPTH)])

    def forward(self, x):
        cache = []
        for layer in self.layers:
            x = layer(x, cache)
        return x


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Twice the room, and what the plain model gives for a short and a long input."""
    plain, inputs = Model(), {rows: torch.randn(rows, WIDTH) for rows in (1, 512)}
    with torch.no_grad():
        results = {rows: (x, plain(x)) for rows, x in inputs.items()}
    return save(plain, tmp_path_factory.mktemp("small") / "model.safetensors"), results


class Machine:
    def __init__(self, path, results):
        self.taken, self._path, self._results = 0, path, results
        self.call(self.load(ram="min")[0], 1)  # The first use of torch's kernels takes memory too.
        gc.collect()
        host.trim_heap()
        self._before = host.resident()
        self.restart_peak()

    def load(self, **options):
        with headrace.empty_weights():
            model = Model()
        return model, headrace.offload(model, checkpoint=self._path, device="cpu", **options)

    @torch.no_grad()
    def call(self, model, rows):
        x, expected = self._results[rows]
        assert model(x).equal(expected)

    def memory(self):
        return max(ROOM - self.taken - (host.resident() - self._before), 0), 2 * ROOM

    def restart_peak(self):
        Path("/proc/self/clear_refs").write_text("5")

    def peak(self):
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 - self._before


@pytest.fixture
def machine(checkpoint, monkeypatch):
    monkeypatch.setattr("headrace.runtime.policy.budgets._all", WeakSet())  # Earlier tests' models would take shares.
    machine = Machine(*checkpoint)
    monkeypatch.setattr(host, "memory", machine.memory)
    return machine


def test_weights_fill_the_room_and_give_way_during_a_long_input(machine):
    model, handle = machine.load()
    machine.call(model, 1)
    assert handle.stats().ram_bytes > 0.7 * ROOM
    for _ in range(2):
        machine.call(model, 512)
    assert machine.peak() < ROOM
    assert handle.stats().ram_bytes < ROOM - DEPTH * MIB
    for _ in range(10):
        handle._engine.governor._next_look = 0
        machine.call(model, 1)
    assert handle.stats().ram_bytes > 0.65 * ROOM


def test_weights_give_way_to_a_program_that_grows_during_a_pass(machine, monkeypatch):
    def grow(*_):
        left.append(machine.memory()[0])
        machine.taken += MIB

    monkeypatch.setattr("headrace.runtime.policy.lookout.LOOK_EVERY", 0)
    (model, _), left = machine.load(), []
    for layer in model.layers:
        layer.register_forward_pre_hook(grow)
    machine.call(model, 1)
    assert min(left) > 5 * MIB


def test_weights_give_way_before_an_embedding_makes_its_rows(machine):
    model, _ = machine.load()
    with torch.no_grad():
        model.embed(torch.zeros(40 * MIB // (4 * WIDTH), dtype=torch.long))
    assert machine.peak() < ROOM


@pytest.mark.parametrize(
    ("shapes", "mask"),
    [
        ([], torch.ones(1, 1, 64, 4096, dtype=torch.bool)),
        ([], torch.ones(1, 32768, dtype=torch.long)),
        ([(16384, 1, 4)], None),
        ([(4096, 1, 4)], torch.ones(1, 1, 64, 2048)),
        ([(4096, 4), (4, 4096)], None),
    ],
    ids=["bool mask", "integer mask", "depthwise convolution", "that with a float mask", "LoRA"],
)
def test_a_model_that_fits_with_its_activations_is_not_evicted(monkeypatch, shapes, mask):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.matrices = nn.ParameterList(torch.ones(shape) for shape in [(WIDTH, WIDTH), *shapes])

        def forward(self, x, mask):
            return x @ self.matrices[0]

    monkeypatch.setattr("headrace.runtime.policy.budgets._all", WeakSet())
    monkeypatch.setattr(host, "memory", lambda: (ROOM, 2 * ROOM))
    handle = headrace.offload(model := Masked(), device="cpu", blocks=Masked)
    before = handle.plan
    with torch.no_grad():
        model(torch.ones(1, 64, WIDTH), mask)
    assert handle.plan is before


def test_three_equal_models_get_equal_shares(machine):
    loaded = [machine.load() for _ in range(3)]
    for _ in range(2):
        shares = [handle.plan.budgets["ram"] for _, handle in loaded]
        assert 0.2 * ROOM < min(shares) <= max(shares) < 1.3 * min(shares)  # Readers' buffers come and go.
        for model, _ in loaded:
            machine.call(model, 1)
    assert machine.peak() < ROOM


def test_experts_leave_before_the_new_plan_is_made_and_the_hot_ones_stay(twins, monkeypatch):
    def fit(*args):
        held.append(pair.handle.stats().ram_bytes)
        return real_fit(*args)

    pair, held = twins(KINDS["grouped"], budget=0.6), []
    route(pair, [3, 9], times=12)
    governor, room = pair.handle._engine.governor, pair.budget * 3 // 4
    real_fit = governor.fit
    monkeypatch.setattr(governor, "fit", fit)
    with pair.handle._engine.working():
        governor.replan({governor.budgets.top: room})
    assert held[0] <= room
    assert route(pair, [3, 9]) == 0
