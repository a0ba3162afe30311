"""Activations, other programs and running out of memory, on a GPU whose memory is capped."""

import random
from types import SimpleNamespace

import pytest
import simgpu
import torch
from helpers import LAYER, WIDTH, Layer, Net, Twins, same
from torch import nn

import headrace

ROOM = 40 * LAYER


class Hungry(Layer):
    """Needs a matrix's worth of memory for each row of its input, for a moment."""

    def forward(self, x):
        torch.empty(len(x) * LAYER, dtype=torch.uint8, device=x.device)
        return super().forward(x)


@pytest.fixture
def capped(sim, tmp_path):
    """Twins of 49 matrices, with room for 40 beside the plain one."""

    def make(layer=Hungry, net=Net, **options):
        simgpu.reset(capacity=1 << 30)
        plain = net(24, layer)
        pair = Twins(sim, tmp_path, lambda: net(24, layer), budget="min")
        pair.handle.remove()
        pair.plain.load_state_dict(plain.state_dict())
        inputs = {rows: torch.randn(rows, WIDTH).to(sim) for rows in (1, 2, 20, 30, 60)}
        with torch.no_grad():
            expected = {rows: pair.plain(x) for rows, x in inputs.items()}
        simgpu.reset(capacity=ROOM)
        handle = headrace.offload(plain, device=sim, **options)

        @torch.no_grad()
        def call(rows):
            same(plain(inputs[rows]), expected[rows])
            return handle.stats().vram_bytes / LAYER

        call.model, call.handle = plain, handle
        return call

    return make


def test_auto_starts_safely_then_fills_and_gives_way_to_larger_inputs(capped):
    call = capped()
    assert call(2) < 28
    assert 33 < call(2) < 38
    assert simgpu.ledger.empty_cache_calls == 0
    call(20)
    assert 12 < call(20) < 20
    assert call(2) < 20  # It may be alternating with the large one.
    assert [call(2) for _ in range(9)][-1] > 33


def test_weights_give_way_to_another_program_and_come_back(capped):
    pressure = []
    call = capped(on_pressure=lambda *args: pressure.append(args))
    full = [call(1), call(1)][-1]
    simgpu.take_memory(2 * LAYER)
    call.handle._engine.governor._next_look = 0
    assert call(1) <= full - 2
    assert pressure[0][0].type == "sim"
    assert pressure[0][1] >= LAYER
    simgpu.take_memory(0)
    call.handle._engine.governor._next_look = 0
    assert call(1) >= full - 1


def test_a_host_that_frees_memory_keeps_the_weights(capped):
    call = capped(on_pressure=lambda *_: simgpu.take_memory(0))
    full = [call(1), call(1)][-1]
    simgpu.take_memory(2 * LAYER)
    call.handle._engine.governor._next_look = 0
    assert call(1) == full


def test_separate_offloads_share_what_is_free(sim):
    simgpu.reset(capacity=ROOM)
    models = [Net(24), Net(24)]
    handles = [headrace.offload(model, device=sim) for model in models]
    for _ in range(3):
        for model in models:
            with torch.no_grad():
                model(torch.ones(1, WIDTH, device=sim))
    held = [handle.stats().vram_bytes for handle in handles]
    assert min(held) > ROOM / 4
    assert sum(handle.plan.budgets["vram"] for handle in handles) <= ROOM
    handles[0].release()
    handles[1]._engine.governor._next_look = 0
    with torch.no_grad():
        models[1](torch.ones(1, WIDTH, device=sim))
    assert handles[1].stats().vram_bytes > ROOM * 0.8


@pytest.mark.parametrize("vram", ["auto", ROOM])
def test_a_pure_call_is_run_again_after_shedding(capped, vram):
    call = capped(vram=vram)
    assert call(30) < 10
    assert simgpu.ledger.empty_cache_calls > 0
    emptied = simgpu.ledger.empty_cache_calls
    call(30)
    call(30)
    assert simgpu.ledger.empty_cache_calls <= emptied + 1


def test_a_random_draw_is_repeated_from_the_same_state(capped):
    class Noisy(Hungry):
        def forward(self, x):
            return super().forward(x + torch.rand_like(x) + random.random())

    class Seeded(Net):
        def forward(self, x):
            torch.manual_seed(1)
            random.seed(1)
            return super().forward(x)

    capped(Noisy, Seeded)(30)


def test_a_call_with_a_side_effect_is_not_repeated_but_the_next_one_fits(capped):
    class Caching(Hungry):
        def __init__(self):
            super().__init__()
            self.cache = []

        def forward(self, x):
            self.cache.append(len(x))
            return super().forward(x)

    call = capped(Caching)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        call(30)
    assert "Call the model again" in caught.value.__notes__[0]
    assert call.model.layers[0].cache == [30]
    del caught
    for _ in range(3):
        call(30)


SIDE_EFFECTS = {
    "object": (lambda layer: setattr(layer, "state", SimpleNamespace(n=0)), lambda layer: setattr(layer.state, "n", 1)),
    "number": (lambda layer: setattr(layer, "t", 0.5), lambda layer: setattr(layer, "t", layer.t * 0.5 + 1)),
    "weight": (lambda layer: None, lambda layer: layer.up.weight.mul_(1)),
    "buffer": (lambda layer: layer.register_buffer("n", torch.zeros(1)), lambda layer: layer.n.data.add_(1)),
    "hook": (lambda layer: layer.register_forward_pre_hook(lambda *_: None), lambda layer: None),
}


@pytest.mark.parametrize("effect", SIDE_EFFECTS)
def test_other_side_effects_are_not_repeated(capped, effect):
    class Stateful(Hungry):
        def __init__(self):
            super().__init__()
            SIDE_EFFECTS[effect][0](self)

        def forward(self, x):
            SIDE_EFFECTS[effect][1](self)
            return super().forward(x)

    with pytest.raises(torch.OutOfMemoryError):
        capped(Stateful)(30)


CALLS = 0


@pytest.mark.parametrize("where", ["generator", "global", "closure", "class"])
def test_state_outside_the_module_is_not_changed_twice(capped, where):
    noise, seen = torch.Generator(), []

    def count():
        global CALLS
        CALLS += 1

    class Counter:
        calls = 0

    def count_in_a_class():
        Counter.calls += 1

    effects = {"generator": lambda: torch.rand(1, generator=noise), "closure": lambda: seen.append(1)}
    effect = (effects | {"global": count, "class": count_in_a_class})[where]

    class Outside(Hungry):
        def forward(self, x):
            effect()
            return super().forward(x)

    with pytest.raises(torch.OutOfMemoryError):
        capped(Outside)(30)


def test_activations_that_cannot_fit_are_explained(capped):
    call = capped()
    with pytest.raises(headrace.BudgetError, match=r"Weights take .*Activations .* take .*smaller batch") as caught:
        call(60)
    assert isinstance(caught.value, torch.OutOfMemoryError)
    del caught
    call(2)
    assert call(2) > 25


def test_a_small_module_computes_on_the_cpu_as_a_last_resort(capped, caplog):
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.arange(WIDTH) / WIDTH, persistent=False)

        def forward(self, x):
            torch.empty(2 * ROOM, dtype=torch.uint8, device=x.device)
            return x + self.table

    class Rotated(Net):
        def __init__(self, *args):
            super().__init__(*args)
            self.rope = Rotary()

        def forward(self, x):
            return super().forward(self.rope(x))

    call = capped(Layer, Rotated)
    call(2)
    assert call(2) > 25
    assert call(2) > 25
    assert caplog.text.count("'rope' does not fit") == 1
