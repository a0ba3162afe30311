"""A second GPU as a tier. The tests of experts and of random use run with one too."""

from pathlib import Path

import pytest
import simgpu
import torch
from doc_examples import examples_in
from doc_stand_ins import chat_model
from helpers import LAYER, Net, Twins, same, size_of
from runtime.test_experts import *  # noqa: F403
from runtime.test_experts import KINDS, route
from runtime.test_random_use import *  # noqa: F403
from runtime.test_turns import Parts

import headrace
from headrace.runtime.options import Options

del test_editing_a_table_and_an_empty_lookup_keep_the_budget  # noqa: F821  It expects the table to go to a file.
del test_a_lora_on_the_experts_reads_only_the_picked_also_in_training  # noqa: F821  Slow, and no different here.
del test_llama_4_multiplies_every_expert_but_reads_only_the_picked  # noqa: F821

REAL = torch.cuda.is_available()


@pytest.fixture
def device(request):
    if REAL:
        if torch.cuda.device_count() < 2:
            pytest.skip("it needs two GPUs")
        return torch.device("cuda", 0)
    device = request.getfixturevalue("sim")
    simgpu.reset(second=1 << 30)
    return device


@pytest.fixture(autouse=True)
def _with_a_second_gpu(device, monkeypatch):
    """Gives it half the first one's budget, wherever a test does not speak of it."""
    parse = Options.parse

    def parse_with_second(given):
        if "offload_device" not in given and isinstance(vram := given.get("vram"), int):
            given = {**given, "offload_device": 1, "vram": {0: vram, 1: vram // 2}}
        return parse(given)

    monkeypatch.setattr(Options, "parse", parse_with_second)


def four_tiers(device, folder, second=10, ram=8, **options):
    """Twins of 33 matrices. Budgets are in matrices."""
    vram = {0: 8 * LAYER, 1: second * LAYER}
    return Twins(device, folder, lambda: Net(16), offload_device=1, vram=vram, ram=ram * LAYER, **options)


@pytest.mark.parametrize("loaded", [False, True])
def test_each_tier_holds_its_share_and_a_pass_moves_what_the_plan_says(device, tmp_path, loaded):
    pair = four_tiers(device, tmp_path, loaded=loaded)
    pair.agree(times=3)
    plan, before = pair.handle.plan, pair.handle.stats()
    held = plan.bytes_by_tier()
    assert all(held.values()) and sum(held.values()) == size_of(pair.plain)
    assert held["vram2"] == before.vram2_bytes == before.peak_vram2_bytes == 10 * LAYER
    assert sum(tiers["vram2"] for tiers in before.bytes_by_module.values()) == 10 * LAYER
    assert "vram2" in str(plan)
    pair.agree(times=10)
    after = pair.handle.stats()
    assert (after.bytes_read - before.bytes_read) / 10 == pytest.approx(plan.disk_bytes_per_pass, rel=0.1)
    assert (after.bytes_to_device - before.bytes_to_device) / 10 == pytest.approx(plan.bus_bytes_per_pass, rel=0.1)
    pair.within_budget()


def test_nothing_is_pinned_or_read_for_what_the_second_gpu_holds(sim, device, tmp_path):
    pair = Twins(device, tmp_path, offload_device="sim:1", vram=6 * LAYER, ram="auto")
    pair.agree()
    read, crossed = pair.handle.stats().bytes_read, simgpu.ledger.between_devices
    pair.agree(times=4)
    stats = pair.handle.stats()
    assert (stats.bytes_read, stats.ram_bytes, simgpu.ledger.pinned) == (read, 0, 0)
    assert simgpu.ledger.between_devices - crossed >= 4 * 11 * LAYER
    assert stats.vram2_bytes <= torch.sim.memory_allocated(1) < stats.vram2_bytes + 1024
    del pair
    assert torch.sim.memory_allocated(1) == 0


def test_an_auto_budget_gives_way_to_another_program(sim, device, tmp_path):
    simgpu.reset(second=10 * LAYER)
    pressure = []
    pair = Twins(sim, tmp_path, offload_device=1, vram=6 * LAYER, ram="auto", on_pressure=lambda *a: pressure.append(a))
    pair.agree()
    assert pair.handle.stats().vram2_bytes == 9 * LAYER
    simgpu.ledger.second.taken = LAYER
    pair.handle._engine.governor._next_look = 0
    pair.agree()
    assert pair.handle.stats().vram2_bytes == 8 * LAYER and pressure[0][0] == torch.device("sim", 1)


def test_edits_follow_weights_from_tier_to_tier(device, tmp_path):
    pair = four_tiers(device, tmp_path)
    with torch.no_grad():
        for model in pair:
            for parameter in model.parameters():
                parameter.mul_(0.9)
    for second in (10, 2, 30, 0):
        pair.handle.resize(vram=f"1={second * LAYER}")
        pair.agree()
        assert min(second, 20) * LAYER <= pair.handle.stats().vram2_bytes <= second * LAYER
    pair.agree_on_state()
    assert pair.handle.plan.budgets["vram"] == 8 * LAYER


def test_a_cast_of_experts_keeps_every_budget(twins):
    pair = twins(KINDS["grouped"], budget=0.3)
    route(pair, range(16), times=2)
    for model in pair:
        model.half()
    pair.x = pair.x.half()
    route(pair, range(16), times=2)
    pair.within_budget()
    assert pair.handle.stats().peak_vram2_bytes <= pair.handle.plan.budgets["vram2"]


def test_releasing_saving_and_removing(device, tmp_path):
    pair = four_tiers(device, tmp_path)
    pair.agree()
    torch.save(pair.model.state_dict(), tmp_path / "saved.pt")
    saved = torch.load(tmp_path / "saved.pt")
    same(dict(saved), dict(pair.plain.state_dict()))
    assert pair.handle.release(tier="ram") and pair.handle.stats().vram2_bytes == 10 * LAYER
    assert pair.handle.release(tier="vram") >= 15 * LAYER and pair.handle.stats().vram2_bytes == 0
    pair.agree()
    assert pair.handle.stats().vram2_bytes == 10 * LAYER
    pair.handle.remove()
    pair.agree()
    assert pair.handle.stats().vram2_bytes == 0


def test_components_take_turns_out_of_the_second_gpu(device, tmp_path):
    parts = Parts(device, tmp_path, device=device, offload_device=1, vram={0: 20 * LAYER, 1: "auto"}, ram="min")
    read = parts.handle.stats().bytes_read
    with torch.no_grad():
        for name in ["text", *["denoiser"] * 6, "vae"] * 2:
            same(parts.models[name](parts.x), parts.plain[name](parts.x))
    assert parts.handle.stats().bytes_read == read


def test_the_example_in_the_docs(device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chat_model(tmp_path / "MODEL")
    names = {}
    examples = examples_in((Path(__file__).parents[2] / "docs/platforms.md").read_text("utf-8"))
    (example,) = (example for example in examples if example.is_python)
    exec(example.text.replace("cuda:", f"{device.type}:"), names)
    assert list(headrace.handle(names["model"]).plan.budgets) == ["vram", "vram2", "ram"]
    assert names["model"](torch.tensor([[1]], device=device)).logits.isfinite().all()


@pytest.mark.parametrize("to", ["cpu", 1])
def test_a_model_may_move_away_and_back(device, tmp_path, to):
    pair = four_tiers(device, tmp_path)
    for place in (torch.device(device.type, to) if to == 1 else to, device):
        for model in pair:
            model.to(place)
        pair.agree(pair.x.to(place))
        assert pair.handle.plan.budgets.get("vram") == {"cpu": None, f"{device.type}:1": 10 * LAYER}.get(
            str(place), 8 * LAYER
        )
    assert pair.handle.stats().vram2_bytes == 10 * LAYER


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"offload_device": 0}, "must be a second GPU beside"),
        ({"offload_device": 99}, "offload_device=.* does not exist"),
        ({"offload_device": "cpu"}, "RAM and disk are always used"),
        ({"offload_device": "second"}, "offload_device='second' is not a device"),
        ({"offload_device": None, "vram": {0: "1GB", 1: "1GB"}}, "Pass offload_device="),
        ({"offload_device": 1, "vram": "0=1GB,1"}, "is not a size for each GPU"),
        ({"offload_device": 1, "vram": {0: "1GB", "cpu": "2GB"}}, "ram='2GB'"),
    ],
)
def test_bad_devices_are_refused_before_anything_changes(device, options, message):
    model = Net()
    with pytest.raises(headrace.OptionError, match=message):
        headrace.offload(model, device=device, **options)
    assert headrace.handle(model) is None and type(model.head.weight) is torch.nn.Parameter
