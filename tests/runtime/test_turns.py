"""Several components under one budget, choices by hand, and what host applications can ask for."""

import pytest
import torch
from helpers import LAYER, WIDTH, Layer, Net, budgets, same, save

import headrace


class Parts:
    """Three components of 17 matrices each, beside their plain twins."""

    def __init__(self, device, folder, /, **options):
        self.device, self.x = device, torch.randn(2, WIDTH).to(device)
        self.plain = {name: Net().to(device) for name in ("text", "denoiser", "vae")}
        with headrace.empty_weights():
            self.models = {name: Net() for name in self.plain}
        files = {name: save(model, folder / name) for name, model in self.plain.items()}
        self.handle = headrace.offload(self.models, checkpoint=files, **options)

    @torch.no_grad()
    def call(self, *names):
        """Returns the matrices that were moved to the device."""
        before = self.handle.stats()
        for name in names:
            same(self.models[name](self.x), self.plain[name](self.x))
        after = self.handle.stats()
        field = "bytes_read" if self.device.type == "cpu" else "bytes_to_device"
        return (getattr(after, field) - getattr(before, field)) / LAYER

    def on_device(self, name):
        tier = "ram" if self.device.type == "cpu" else "vram"
        blocks = self.handle.stats().bytes_by_module
        return sum(tiers[tier] for block, tiers in blocks.items() if block.startswith(name)) / LAYER


@pytest.fixture
def parts(device, tmp_path):
    return lambda matrices, **options: Parts(device, tmp_path, **{**budgets(device, matrices * LAYER), **options})


def test_the_running_component_gets_the_memory(parts):
    each = parts(24)
    assert [each.on_device(name) for name in each.models] == [0, 0, 0]
    for name in each.models:
        each.call(name, name)
        assert each.on_device(name) == 17
        assert each.call(*[name] * 10) == 0
    stats = each.handle.stats()
    assert max(stats.peak_ram_bytes, stats.peak_vram_bytes) <= 24 * LAYER
    assert stats.bytes_spilled == 0


def test_a_component_that_runs_once_does_not_push_the_denoiser_out(parts):
    each = parts(24)
    prompt = ["text", *["denoiser"] * 10, "vae"]
    each.call(*prompt, *prompt)
    misses = each.handle.stats().misses
    assert each.call(*prompt) <= 2 * 17
    assert each.on_device("denoiser") == 17
    assert each.handle.stats().misses == misses  # Each next component was read ahead.


@pytest.mark.parametrize("step", [("text", "denoiser"), ("text", "text", "denoiser", "denoiser")])
def test_components_that_alternate_share_the_memory(parts, step):
    each = parts(24)
    each.call(*step * 6)
    held = [each.on_device(name) for name in ("text", "denoiser")]
    assert sum(held) >= 15
    assert min(held) >= 6  # Half, give or take a block of two.
    assert each.call(*step * 10) <= 10 * len(step) / 2 * (34 - sum(held)) + 5


def test_three_components_that_alternate_settle_too(parts):
    each = parts(24)
    step = [name for name in each.models for _ in range(2)]
    each.call(*step * 3)
    assert each.call(*step * 5) <= 10 * (51 - 14)


def test_keep_and_stream(twins):
    pair = twins(budget=0.7, keep=["layers.[01]", "head"], stream="layers.[5-7].up")
    pair.agree()
    tiers = pair.handle.plan.tiers
    top = pair.handle.plan.device_tier
    assert all(tiers[f"{name}.weight"] == top for name in ("layers.0.up", "layers.1.down", "head"))
    assert all(tiers[f"layers.{at}.up.weight"] != top for at in (5, 6, 7))
    pair.within_budget()
    everything = twins(budget="auto", stream=Layer)
    assert everything.handle.plan.bytes_by_tier()[top] < 2 * LAYER
    with pytest.raises(headrace.BudgetError):
        twins(keep="Layer")


@pytest.mark.parametrize(
    ("count", "outside", "matrices"), [(0, False, 0), (3, False, 6), (99, False, 16), (2, True, 5)]
)
def test_blocks_to_swap(twins, count, outside, matrices, caplog):
    pair = twins(budget="auto", blocks_to_swap=count, swap_io_components=outside)
    pair.agree()
    plan = pair.handle.plan
    assert sum(tier != plan.device_tier for tier in plan.tiers.values()) == matrices
    assert caplog.text.count("stream from disk") == (count > 0 and pair.device.type == "cpu")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": "layers.1", "stream": "layers.1.up"}, "both keep and stream"),
        ({"keep": Layer, "stream": Layer}, "both keep and stream"),
        ({"keep": "layer.1"}, "matches no module.*layers.1"),
        ({"blocks_to_swap": -1}, "0 or more"),
        ({"blocks_to_swap": "3"}, "number of blocks"),
        ({"pin_memory": "yes"}, "pin_memory"),
        ({"reader": "fast"}, "reader"),
        ({"device": "cuda:99"}, "does not exist"),
        ({"dtype": torch.int8}, "dtype"),
        ({"vrams": 1}, "Did you mean 'vram'"),
    ],
)
def test_bad_options_are_refused_before_anything_changes(options, message):
    model = Net(2)
    with pytest.raises(headrace.OptionError, match=message):
        headrace.offload(model, **options)
    assert {type(each) for each in model.parameters()} == {torch.nn.Parameter}


def held(pair):
    stats = pair.handle.stats()
    return stats.ram_bytes + stats.vram_bytes


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("budget", [0.4, 1.0])
def test_release_frees_what_it_says_and_the_next_call_resumes(twins, budget, loaded):
    pair = twins(budget=budget, loaded=loaded)
    pair.agree()
    full = held(pair)
    assert LAYER <= pair.handle.release(LAYER) == full - held(pair) < 3 * LAYER
    before = held(pair)
    assert pair.handle.release() == before - held(pair)
    assert pair.handle.plan.device_tier
    assert held(pair) < LAYER
    pair.agree()
    assert held(pair) == pytest.approx(full, abs=2 * LAYER)
    pair.within_budget()


def test_release_one_module(twins):
    pair = twins(budget=1.0)
    assert pair.handle.release(module=pair.model.layers[2]) == pytest.approx(2 * LAYER, rel=0.1)
    assert pair.handle.release(module="head") == pytest.approx(LAYER, rel=0.1)
    with pytest.raises(headrace.OptionError):
        pair.handle.release(tier="disk")
    pair.agree()


def test_resident(twins):
    pair = twins(budget=0.4)
    layer = pair.model.layers[3]
    with pytest.raises(ZeroDivisionError), pair.handle.resident(layer):
        pair.agree()
        pair.handle.release(LAYER * 99)
        pair.agree()
        with torch.no_grad():
            moved = pair.moved()
            same(layer(pair.x), pair.plain.layers[3](pair.x))
        assert pair.moved() == moved
        raise ZeroDivisionError
    on_device = pair.handle.plan.device_tier
    assert not any(
        tiers[on_device] for name, tiers in pair.handle.stats().bytes_by_module.items() if "layers.3" in name
    )
    with pytest.raises(headrace.BudgetError), pair.handle.resident(pair.model):
        pass
    pair.agree()
    pair.within_budget()


def test_a_pipeline_that_manages_itself():
    class Pipeline:
        def headrace_enable(self, **options):
            calls.append(options)

        def headrace_disable(self):
            calls.append("off")

    calls, pipeline = [], Pipeline()
    headrace.offload(pipeline, ram="1GB")
    handle = headrace.offload(pipeline, blocks_to_swap=3)
    assert headrace.handle(pipeline) is handle
    with pytest.raises(headrace.HeadraceError, match="manages its own"):
        handle.stats()
    handle.remove()
    assert calls == [{"ram": "1GB"}, "off", {"blocks_to_swap": 3}, "off"]
    assert headrace.handle(pipeline) is None
