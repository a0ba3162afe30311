"""The engine on any device: equal results, budgets kept, bytes really moved."""

import os
import random
import re
import time

import pytest
import torch
from helpers import LAYER, WIDTH, Layer, Net, budgets, same, save, size_of
from torch import nn

import headrace
from headrace.transfer.reader import Reader


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("budget", ["min", 0.2, 0.5, 0.9, 1.0, "auto"])
def test_equal_to_plain_at_every_budget(twins, budget, loaded):
    pair = twins(budget=budget, loaded=loaded)
    pair.agree(times=3)
    pair.agree(pair.x[:1])  # A matrix-vector product, whose last bits depend on where the weight lies.
    with torch.inference_mode():
        same(pair.model(pair.x), pair.plain(pair.x))
    same(pair.model(pair.x), pair.plain(pair.x))
    pair.within_budget()


def test_a_pass_moves_what_the_plan_says_and_nothing_is_written(twins):
    pair = twins(lambda: Net(24))
    pair.agree()
    before, moved = pair.handle.stats(), pair.moved()
    pair.agree(times=20)
    after, plan = pair.handle.stats(), pair.handle.plan
    assert (after.bytes_read - before.bytes_read) / 20 == pytest.approx(plan.disk_bytes_per_pass, rel=0.05)
    assert (pair.moved() - moved) / 20 >= size_of(pair.plain) - pair.budget - LAYER
    assert plan.disk_bytes_per_pass > 0
    assert after.misses == before.misses
    assert after.bytes_spilled == 0


def test_a_model_that_fits_reads_nothing_after_loading(twins):
    pair = twins(budget=1.0)
    moved = pair.moved()
    assert moved >= 17 * LAYER
    pair.agree(times=3)
    assert pair.moved() == moved
    assert pair.handle.plan.disk_bytes_per_pass == 0


def test_a_loaded_model_is_spilled_once_to_a_file_with_no_name(twins, tmp_path):
    pair = twins(loaded=True, budget=0.25, spill_dir=tmp_path / "spill")
    spilled = pair.handle.stats().bytes_spilled
    pair.agree(times=5)
    assert 0 < spilled == pair.handle.stats().bytes_spilled < size_of(pair.plain)
    assert os.name == "nt" or os.listdir(tmp_path / "spill") == []  # There, the name goes with the last handle.


def test_a_loaded_model_that_fits_is_not_written(twins):
    assert twins(loaded=True, budget=1.0).handle.stats().bytes_spilled == 0


def test_the_smallest_budget_is_the_one_that_the_error_names(twins, device):
    option = "ram" if device.type == "cpu" else "vram"
    with pytest.raises(headrace.BudgetError, match=option) as caught:
        twins(**{option: 1000})
    least = caught.value.minimum
    assert str(least) in str(caught.value)
    pair = twins(**{option: least})
    pair.agree()
    pair.within_budget()
    assert twins(**{option: "min"}).handle.plan.budgets[option] == least
    with pytest.raises(headrace.BudgetError):
        twins(**{option: least - 1})


def test_a_refused_budget_leaves_the_model_as_it_was(device):
    model = Net()
    with pytest.raises(headrace.BudgetError):
        headrace.offload(model, dtype="bfloat16", **budgets(device, 10))
    assert {(type(each), each.dtype) for each in model.parameters()} == {(nn.Parameter, torch.float32)}
    assert headrace.handle(model) is None


@pytest.mark.parametrize("order", [[7, 6, 5, 4, 3, 2, 1, 0], [0, 2, 4, 6], [0, 1, 0, 1, 5, 5, 3], [3, 0, 7, 1, 6, 2]])
def test_a_new_order_is_learned(twins, order):
    pair = twins(budget=0.35)
    pair.agree(times=2)
    pair.agree(order=order, times=8)
    misses = pair.handle.stats().misses
    pair.agree(order=order, times=4)
    assert pair.handle.stats().misses == misses
    pair.within_budget()


def test_blocks_that_are_never_used_give_up_their_memory(twins):
    pair = twins(lambda: Net(24), budget=0.5)
    pair.agree(order=range(4), times=4)
    moved = pair.moved()
    pair.agree(order=range(4), times=3)
    assert pair.moved() == moved


def test_slow_and_uneven_reads_change_nothing(twins, monkeypatch):
    read, chance = Reader._read, random.Random(0)
    monkeypatch.setattr(Reader, "_read", lambda *args: (time.sleep(chance.random() / 300), read(*args)))
    pair = twins()
    for _ in range(6):
        pair.agree(order=chance.choices(range(8), k=8), times=1)
    pair.within_budget()


def test_reads_go_on_while_a_block_computes_and_past_the_end_of_a_pass(twins):
    pair = twins(lambda: Net(24))
    pair.agree()
    store = pair.handle._engine.store
    queued = []
    for layer in pair.model.layers:
        layer.register_forward_hook(lambda *_: queued.append(sum(load.started for load in store.tiers.ordered._queue)))
    pair.agree(times=1)
    assert min(queued) >= 1
    assert store.tiers.ordered._queue[0].started


@pytest.mark.parametrize("budget", ["min", 0.3, 1.0])
@pytest.mark.parametrize("loaded", [False, True])
def test_dtype_casts_as_to_does(twins, budget, loaded):
    pair = twins(budget=budget, loaded=loaded, dtype=torch.bfloat16)
    pair.plain.bfloat16()
    pair.agree(pair.x.bfloat16())
    pair.agree_on_state()
    pair.within_budget()


def test_dtype_by_module(twins):
    pair = twins(dtype={"default": "bf16", "head": torch.float32})
    assert (pair.model.head.weight.dtype, pair.model.layers[0].up.bias.dtype) == (torch.float32, torch.bfloat16)


def test_resize_changes_what_is_read(twins):
    pair = twins(lambda: Net(16), budget="min")
    total, reads = size_of(pair.plain), []
    for share in (0.2, 0.5, 0.8, 1.0, 0.2):
        pair.handle.resize(ram=int(share * total), vram=int(share * total))
        pair.agree()
        stats = pair.handle.stats()
        assert max(stats.ram_bytes, stats.vram_bytes) <= share * total
        moved = pair.moved()
        pair.agree(times=4)
        reads.append(pair.moved() - moved)
    assert reads[0] > reads[1] > reads[2] > reads[3] == 0 < reads[4]
    with pytest.raises(headrace.BudgetError):
        pair.handle.resize(ram=1, vram=1)
    pair.agree()


def test_the_plan_prints_as_a_table(twins):
    text = str(twins().handle.plan)
    assert re.search(r"ram +disk\nweights .*B\nrings .*\nbudget .*\nA pass reads \d", text)


def test_stats_tell_where_each_block_is(twins):
    pair = twins()
    by_module = pair.handle.stats().bytes_by_module
    assert sum(sum(tiers.values()) for tiers in by_module.values()) == 17 * LAYER
    assert sum(tiers["disk"] for tiers in by_module.values()) == pair.handle.plan.bytes_by_tier()["disk"] > 0
    assert "head" in by_module


@pytest.mark.parametrize("loaded", [False, True])
def test_remove_leaves_a_plain_model_that_needs_no_file(twins, loaded):
    pair = twins(loaded=loaded)
    pair.agree()
    weight = pair.model.head.weight
    pair.handle.remove()
    os.truncate(pair.path, 0)
    assert pair.model.head.weight is weight
    assert {type(each) for each in pair.model.parameters()} == {nn.Parameter}
    assert all(
        vars(ours).keys() == vars(theirs).keys() for ours, theirs in zip(*(m.modules() for m in pair), strict=True)
    )
    assert vars(weight) == {}
    assert headrace.handle(pair.model) is None
    pair.agree()
    pair.handle.remove()


def test_remove_refuses_what_does_not_fit(twins, monkeypatch):
    pair = twins()
    with monkeypatch.context() as patch:
        patch.setattr(pair.handle._engine.store.backend, "memory", lambda: (LAYER, 100 * LAYER))
        with pytest.raises(headrace.BudgetError, match="stays offloaded"):
            pair.handle.remove()
    assert headrace.handle(pair.model) is pair.handle
    pair.agree()


@pytest.mark.parametrize("loaded", [False, True])
def test_a_second_offload_replaces_the_options(twins, device, loaded):
    pair = twins(budget="min", loaded=loaded)
    pair.agree()
    assert headrace.offload(pair.model, **budgets(device, "auto")) is pair.handle
    assert pair.handle.plan.disk_bytes_per_pass == 0
    pair.agree()
    headrace.offload(pair.model, **budgets(device, "min"))
    pair.agree()
    assert pair.handle.plan.disk_bytes_per_pass > 0
    with pytest.raises(headrace.HeadraceError, match="already offloaded"):
        headrace.offload(pair.model.layers[0])


def test_blocks_can_be_named(twins):
    pair = twins(budget="min", blocks=Layer)
    assert "layers.3" in pair.handle.stats().bytes_by_module
    pair.agree()
    pair.within_budget()


def test_a_single_layer_and_a_model_with_no_large_weights(twins):
    twins(lambda: nn.Linear(WIDTH, WIDTH), budget="min").agree()
    twins(lambda: nn.LayerNorm(WIDTH), budget="min").agree()


def test_a_dict_of_modules_shares_one_budget(device, tmp_path):
    plain = {"a": Net(), "b": Net(4)}
    with headrace.empty_weights():
        models = {"a": Net(), "b": Net(4)}
    files = {name: save(model, tmp_path / name) for name, model in plain.items()}
    handle = headrace.offload(models, checkpoint=files, **budgets(device, 8 * LAYER))
    x = torch.randn(2, WIDTH).to(device)
    with torch.no_grad():
        for name in "abba":
            same(models[name](x), plain[name].to(device)(x))
    assert headrace.handle(models) is headrace.handle(models["b"]) is handle
    assert max(handle.stats().peak_ram_bytes, handle.stats().peak_vram_bytes) <= 8 * LAYER


def test_a_slow_disk_gets_a_lean_ring_until_computation_takes_the_time(twins, monkeypatch):
    monkeypatch.setattr("headrace.runtime.policy.waiting.SHORTEST_LOOK", 0)
    pair = twins(lambda: Net(32), budget=0.5)
    if pair.device.type != "cpu":
        pytest.skip("a GPU's rings are lean whenever a disk feeds it")
    ledger, deep = pair.handle._record.ledger, pair.handle.plan.disk_bytes_per_pass
    monkeypatch.setattr(ledger.disk_speed, "is_below", lambda speed: True)

    def wait(*_):
        ledger.stall_seconds += 100

    with pair.model.register_forward_hook(wait):
        pair.agree(times=3)
    assert pair.handle.plan.disk_bytes_per_pass <= deep - 4 * LAYER
    ledger.stall_seconds, pair.handle._engine.governor._waiting._seconds[1] = 0.0, 0.0
    with pair.model.register_forward_hook(lambda *_: time.sleep(0.2)):
        pair.agree(times=3)
    assert pair.handle.plan.disk_bytes_per_pass == deep
    pair.within_budget()
