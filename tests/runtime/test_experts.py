"""Experts and embedding rows on demand."""

import itertools
import random
from unittest.mock import Mock

import pytest
import torch
import transformers
from helpers import LAYER, WIDTH, Layer, Net, budgets, same, save, size_of
from torch import nn

import headrace
from headrace.backends import host

EXPERTS = 16


class FusedExperts(nn.Module):
    """Uses the experts that `picks` names, in one of the ways that real models do."""

    def __init__(self, how):
        super().__init__()
        self.how, self.picks = how, [0, 1]
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 20)
        self.down = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 20)

    def forward(self, x):
        picks = torch.tensor(self.picks, device=x.device)
        if self.how == "loop":
            return x + sum(x @ self.up[pick].t() @ self.down[pick].t() for pick in picks)
        if self.how == "gather":
            return x + (x @ self.up[picks] @ self.down[picks]).sum(0)
        if self.how == "all":
            return x + (x @ self.up @ self.down)[picks].sum(0)
        ends = (torch.bincount(picks.cpu(), minlength=EXPERTS).cumsum(0) * len(x)).to(x.device, torch.int32)
        hidden = nn.functional.grouped_mm(x.repeat(len(picks), 1), self.up.transpose(1, 2), offs=ends)
        return x + nn.functional.grouped_mm(hidden, self.down, offs=ends).view(len(picks), *x.shape).sum(0)


class Apart(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name, self.picks = name, [0, 1]
        setattr(self, name, nn.ModuleList(Layer() for _ in range(EXPERTS)))

    def forward(self, x):
        return sum(getattr(self, self.name)[pick](x) for pick in self.picks) / len(self.picks)


KINDS = {
    **{how: lambda how=how: Net(3, lambda: FusedExperts(how)) for how in ("loop", "gather", "grouped")},
    **{name: lambda name=name: Net(3, lambda: Apart(name)) for name in ("experts", "branches")},
}


def route(pair, picks, times=1):
    """Returns the matrices that were moved."""
    moved = pair.moved()
    for model in pair:
        for layer in model.layers:
            layer.picks = sorted(picks)
    pair.agree(times=times)
    return (pair.moved() - moved) / LAYER


@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_only_routed_experts_are_read(twins, kind, loaded):
    pair, chance = twins(KINDS[kind], budget="min", loaded=loaded), random.Random(0)
    for _ in range(3):
        route(pair, chance.sample(range(EXPERTS), 2))
    assert 10 * 12 <= sum(route(pair, chance.sample(range(EXPERTS), 2)) for _ in range(10)) <= 10 * 14
    assert pair.handle.plan.budgets[pair.handle.plan.device_tier] < 6 * LAYER
    route(pair, range(EXPERTS))
    pair.agree_on_state()


@pytest.mark.parametrize("kind", KINDS)
def test_hot_experts_are_cached_and_a_long_prompt_does_not_flush_them(twins, kind):
    pair = twins(KINDS[kind], budget=0.3)
    route(pair, [3, 9], times=12)
    assert route(pair, [3, 9]) == 0
    assert route(pair, range(EXPERTS)) > 60
    assert route(pair, [3, 9]) == 0
    route(pair, [5, 12], times=24)
    assert route(pair, [5, 12]) == 0
    pair.within_budget()


def test_an_expert_that_enters_the_cache_takes_over_the_memory_of_one_that_leaves(twins, device, monkeypatch):
    if torch.device(device).type != "cpu":
        pytest.skip("a GPU's allocator keeps its memory")

    def layer():
        experts = FusedExperts("grouped")
        if next(wide):
            experts.up = nn.Parameter(torch.randn(EXPERTS, 2 * WIDTH, WIDTH) / 20)
            experts.down = nn.Parameter(torch.randn(EXPERTS, 2 * WIDTH, WIDTH) / 20)
        return experts

    wide, chance = itertools.cycle([False, True]), random.Random(0)
    pair = twins(lambda: Net(4, layer), budget=0.3)
    pair.handle.wait()
    route(pair, [3, 9], times=12)
    monkeypatch.setattr(host, "map_pages", fresh := Mock(wraps=host.map_pages))
    for _ in range(40):
        route(pair, chance.sample(range(EXPERTS), 2))
    route(pair, [5, 12], times=24)
    assert (route(pair, [5, 12]), fresh.call_count) == (0, 0)


def test_missing_experts_are_asked_for_before_the_first_is_used(twins):
    pair = twins(KINDS["grouped"], budget=0.3)
    route(pair, range(EXPERTS), times=2)
    misses = pair.handle.stats().misses
    route(pair, range(EXPERTS))
    assert pair.handle.stats().misses == misses


def test_a_stack_that_is_used_whole_becomes_an_ordinary_weight(twins):
    pair = twins(lambda: Net(6, lambda: FusedExperts("all")), budget=0.6)
    pair.agree(times=3)
    misses = pair.handle.stats().misses
    pair.agree()
    assert pair.handle.stats().misses == misses
    assert "layers.0.up" in pair.handle.plan.tiers


def test_a_stack_that_was_once_used_whole_is_refused_once(twins):
    pair = twins(KINDS["grouped"], budget="min")
    pair.handle.resize(ram=6 * LAYER, vram=6 * LAYER)
    with pair.model.register_forward_hook(lambda model, *_: model.layers[0].up.norm() and None):
        pair.agree(times=1)
    with pytest.raises(headrace.BudgetError, match="needed whole"):
        pair.agree()
    assert route(pair, [3, 4]) < 16


@pytest.mark.parametrize("kind", ["loop", "grouped"])
def test_experts_can_be_edited_cast_trained_and_removed(twins, kind):
    pair = twins(KINDS[kind], budget=0.3)
    route(pair, [1, 2], times=3)
    for model in pair:
        model.layers[1].up.data[2].mul_(2)
    route(pair, [1, 2])
    inputs = [pair.x.clone().requires_grad_() for _ in pair]
    for model, x in zip(pair, inputs, strict=True):
        model(x).sum().backward()
    same([inputs[0].grad, pair.model.layers[0].up.grad], [inputs[1].grad, pair.plain.layers[0].up.grad])
    for model in pair:
        model.bfloat16()
    pair.x = pair.x.bfloat16()
    assert route(pair, [4, 7], times=2) < 60
    pair.handle.remove()
    route(pair, [0, 5])


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_an_embedding_gives_its_rows(twins, dtype):
    pair = twins(lambda: nn.Sequential(nn.Embedding(8192, WIDTH, padding_idx=3), Net(2)), budget=0.2, dtype=dtype)
    pair.plain.to(dtype)
    ids = torch.tensor([[5, 8191, 6, 7, 5, 3]], device=pair.device)
    read = pair.handle.stats().bytes_read
    pair.agree(ids)
    assert pair.handle.stats().bytes_read - read == 2 * 5 * WIDTH * 4
    for model in pair:
        model(ids).sum().backward()
    same(pair.model[0].weight.grad, pair.plain[0].weight.grad)
    pair.within_budget()
    with pytest.raises(IndexError):
        pair.model(ids + 1)


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("name", ["Qwen3MoeForCausalLM", "GraniteMoeForCausalLM", "GptOssForCausalLM"])
def test_transformers_models_read_only_routed_experts(device, tmp_path, name, implementation):
    cls = getattr(transformers, name)
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size"], 128)
    counts = {"num_experts": EXPERTS} if "Qwen" in name else {"num_local_experts": EXPERTS}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    cls(cls.config_class(**sizes, **counts, **heads, num_hidden_layers=2, num_experts_per_tok=2)).save_pretrained(
        tmp_path
    )
    plain = cls.from_pretrained(tmp_path, experts_implementation=implementation).to(device)
    model = headrace.from_pretrained(tmp_path, experts_implementation=implementation, **budgets(device, "min"))
    with torch.no_grad():
        for ids in (torch.arange(40), torch.tensor([3]), torch.tensor([9])):
            read = headrace.handle(model).stats().bytes_read
            same(model(ids[None].to(device)).logits, plain(ids[None].to(device)).logits)
    assert headrace.handle(model).stats().bytes_read - read < size_of(plain) / 4


def test_small_experts_are_not_read_while_loading(tmp_path):
    cls, sizes = transformers.Qwen3MoeForCausalLM, {"hidden_size": 128, "moe_intermediate_size": 64, "vocab_size": 128}
    cls(cls.config_class(**sizes, num_experts=64, num_attention_heads=4, num_hidden_layers=2)).save_pretrained(tmp_path)
    plain, model = cls.from_pretrained(tmp_path), headrace.from_pretrained(tmp_path, ram="min", device="cpu")
    assert headrace.handle(model).stats().bytes_spilled == 0
    with torch.no_grad():
        same(model(torch.tensor([[3]])).logits, plain(torch.tensor([[3]])).logits)


def test_packed_tables_that_fit_are_widened_by_the_row(twins):
    def build():
        return nn.Sequential(nn.Embedding(8192, WIDTH), Net(1, lambda: FusedExperts("grouped")))

    pairs = []
    for budget in ("min", 0.3):
        torch.manual_seed(0)
        pairs.append(twins(build, budget=budget, storage_dtype="fp8"))
    ids, moved = torch.tensor([5, 6, 900], device=pairs[0].device), pairs[1].moved()
    with torch.no_grad():
        same(*(pair.model(ids) for pair in pairs))
    assert pairs[1].moved() == moved
    pairs[1].within_budget()


def test_editing_a_table_and_an_empty_lookup_keep_the_budget(twins):
    pair = twins(lambda: nn.Sequential(nn.Embedding(2048, WIDTH), Net(12)), budget=0.5)
    ids = torch.tensor([3, 4], device=pair.device)
    for model in pair:
        model[0].weight.data[3] = 0
    pair.agree(ids)
    pair.agree(ids[:0])
    pair.within_budget()
    pair.handle.resize(ram=4 * LAYER, vram=4 * LAYER)
    pair.agree(ids)


@pytest.mark.parametrize("name", ["JetMoeForCausalLM", "DbrxForCausalLM"])
def test_models_that_call_every_expert_or_store_them_flat(tmp_path, name):
    cls = getattr(transformers, name)
    experts = {"ffn_hidden_size": 128, "moe_num_experts": EXPERTS, "moe_top_k": 2}
    attention = {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8}
    dbrx = {"d_model": 128, "n_heads": 2, "n_layers": 2, "ffn_config": experts, "attn_config": attention}
    jet = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_local_experts": EXPERTS}
    options = dbrx if "Dbrx" in name else {**jet, "num_key_value_heads": 2, "kv_channels": 64}
    cls(cls.config_class(vocab_size=128, **options)).save_pretrained(tmp_path)
    plain, model = cls.from_pretrained(tmp_path), headrace.from_pretrained(tmp_path, ram="min", device="cpu")
    for mode in (torch.no_grad, torch.inference_mode):
        read = headrace.handle(model).stats().bytes_read
        with mode():
            same(model(torch.tensor([[3]])).logits, plain(torch.tensor([[3]])).logits)
        assert headrace.handle(model).stats().bytes_read - read < size_of(plain) / 4


def _reads_of_a_token(model, plain, device):
    with torch.no_grad():
        for ids in (torch.arange(5), torch.tensor([3]), torch.tensor([9])):
            read = headrace.handle(model).stats().bytes_read
            same(model(ids[None].to(device)).logits, plain(ids[None].to(device)).logits)
    return headrace.handle(model).stats().bytes_read - read


SMALL = {"hidden_size": 128, "vocab_size": 128, "num_hidden_layers": 2, "head_dim": 64}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 2}


def test_llama_4_multiplies_every_expert_but_reads_only_the_picked(device, tmp_path):
    cls = transformers.Llama4ForCausalLM
    cls(cls.config_class(**SMALL, intermediate_size=128, num_local_experts=EXPERTS)).save_pretrained(tmp_path)
    plain, model = (
        cls.from_pretrained(tmp_path).to(device),
        headrace.from_pretrained(tmp_path, **budgets(device, "min")),
    )
    assert _reads_of_a_token(model, plain, device) < 1.3 * headrace.handle(model).plan.disk_bytes_per_pass
    assert headrace.handle(model).plan.disk_bytes_per_pass < size_of(plain) / 3


def test_experts_that_are_stored_transposed_are_read_one_by_one(device, tmp_path):
    plain = KINDS["grouped"]()
    save({key: value.mT if value.dim() == 3 else value for key, value in plain.state_dict().items()}, tmp_path / "file")
    state = headrace.open_checkpoint(tmp_path / "file")
    with headrace.empty_weights():
        model = KINDS["grouped"]()
    state = {key: value.mT.contiguous() if value.dim() == 3 else value for key, value in state.items()}
    handle, x = headrace.offload(model, checkpoint=state, **budgets(device, "min")), torch.randn(3, WIDTH).to(device)
    with torch.no_grad():
        same(model(x), plain.to(device)(x))
    assert handle.stats().bytes_read <= 16 * LAYER


@pytest.mark.parametrize("adapters", [1, 2])
def test_a_lora_on_the_experts_reads_only_the_picked_also_in_training(device, tmp_path, adapters):
    peft, cls = pytest.importorskip("peft"), transformers.Qwen3MoeForCausalLM
    if adapters > 1:
        pytest.importorskip("peft", "0.20")  # Earlier ones allow one adapter on parameters.
    config = cls.config_class(**SMALL, moe_intermediate_size=128, num_experts=2 * EXPERTS, num_experts_per_tok=2)
    cls(config).save_pretrained(tmp_path)
    options = {"experts_implementation": "grouped_mm"}
    models = [headrace.from_pretrained(tmp_path, **budgets(device, "3MB"), **options)]
    models.append(cls.from_pretrained(tmp_path, **options).to(device))
    size, handle, gradients = size_of(models[1]), headrace.handle(models[0]), []
    for model in models:
        torch.manual_seed(1)
        lora = peft.LoraConfig(
            r=1, target_modules=[], target_parameters=["gate_up_proj", "down_proj"], init_lora_weights=False
        )
        for name in "ab"[:adapters]:
            model.add_adapter(lora, name)
        model.set_adapter(list("ab"[:adapters]))
    assert _reads_of_a_token(*models, device) < size / 5
    read = handle.stats().bytes_read
    for model in models:
        model(torch.tensor([[7]], device=device)).logits.square().mean().backward()
        gradients.append([weight.grad for weight in model.parameters() if weight.requires_grad])
    same(*gradients)
    assert handle.stats().bytes_read - read < size / 3
    assert max(handle.stats().peak_ram_bytes, handle.stats().peak_vram_bytes) <= 3_000_000


class AdaptedExperts(nn.Module):
    """Adds a LoRA to its stack as peft does, and calls `between` with the sum before using it."""

    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 20)
        self.a, self.b = (nn.Parameter(torch.randn(EXPERTS * 2, WIDTH) / 20) for _ in range(2))
        self.between = lambda stack: None

    def forward(self, x):
        stack = torch.baddbmm(self.up, self.a.view(EXPERTS, 2, -1).mT, self.b.view(EXPERTS, 2, -1))
        self.between(stack)
        return (x @ stack[torch.tensor([1, 4], device=x.device)]).sum(0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_lora_on_the_experts_is_copied_only_if_its_sum_outlives_the_pass(twins, monkeypatch, mode):
    pair, copies, clone = twins(lambda: Net(2, AdaptedExperts), budget=0.4), [], torch.Tensor.clone
    monkeypatch.setattr(torch.Tensor, "clone", lambda x, **kwargs: copies.append(x.shape) or clone(x, **kwargs))
    with mode():
        pair.agree()
    assert (EXPERTS, 2, WIDTH) not in copies

    sums = []
    for model in pair:
        model.layers[0].between = sums.append
        with mode():
            model(pair.x)
        model.layers[0].b.data.zero_()
    assert copies.count((EXPERTS, 2, WIDTH)) == 1
    same(sums[0][3], sums[1][3])

    layer = pair.model.layers[1]
    layer.between = lambda stack: layer.b.zero_()
    with mode(), pytest.raises(headrace.HeadraceError, match="clone"):
        pair.model(pair.x)


def test_experts_that_are_in_no_file_need_no_larger_budget(twins):
    pair = twins(KINDS["grouped"], budget=1.0, loaded=True)
    for model in pair:
        model.layers[1].up.data[2].mul_(2)
    pair.handle.resize(ram=6 * LAYER, vram=6 * LAYER)
    assert route(pair, [2, 5]) < 16
    assert route(twins(KINDS["grouped"], budget=6 * LAYER, loaded=True), [2, 5]) < 16
