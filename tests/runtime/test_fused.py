"""Products on packed bytes inside a model: near the fp64 result, and the same in every tier."""

import copy

import pytest
import torch
import transformers
from helpers import LAYER, WIDTH, Layer, Net, budgets, same
from quantization.test_packed import load, plain_with, write_gguf
from torch import nn

import headrace
from headrace.quantization.packed import Packing

MODES = [torch.no_grad, torch.inference_mode, torch.enable_grad]


class Products(Layer):
    """Multiplies by its weights in each of the ways that models do."""

    def forward(self, x):
        up, down = self.up.weight, self.down.weight
        x = torch.addmm(self.up.bias, super().forward(x), down) + (up @ x.t()).t() + torch.mv(down, x[0])
        return x + (x[:, None].expand(-1, 2, -1).transpose(0, 1) @ up.t())[0] + x @ up[64:].t() @ down[:128]


@pytest.fixture
def packed(device, tmp_path):
    def make(budget, build=Net, **options):
        torch.manual_seed(0)
        values = write_gguf(tmp_path / "model", build().state_dict(), "Q4_0")
        model = load(tmp_path / "model", device, budget, build, fused=True, **options)
        return model, plain_with(values, device, next(model.parameters()).dtype, build), values

    return make


@pytest.fixture
def never_dequantized(monkeypatch):
    monkeypatch.setattr(Packing, "dequantize", lambda *args: pytest.fail("a whole weight was dequantized"))


def distance(actual, exact):
    return ((actual.detach().cpu().double() - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layer", [Layer, Products])
def test_as_near_as_the_plain_model_and_the_same_at_every_budget(packed, device, never_dequantized, layer, dtype):
    def build():
        return Net(3, layer).to(dtype)

    x, results = torch.randn(5, WIDTH).to(dtype), []
    for budget in ("min", LAYER, "8MB"):
        model, plain, values = packed(budget, build)
        for mode in MODES:
            with mode():
                results.append(model(x.to(device)).detach())
        stats, limits = headrace.handle(model).stats(), headrace.handle(model).plan.budgets
        assert stats.peak_ram_bytes <= limits["ram"] and stats.peak_vram_bytes <= limits.get("vram", 0)
    same(results, results[: len(MODES)] * 3)
    exact = plain_with(values, "cpu", torch.float64, lambda: Net(3, layer))(x.double()).detach()
    assert all(distance(result, exact) <= 1.3 * distance(plain(x.to(device)), exact) for result in results)


def test_the_smallest_budget_has_no_room_for_values(packed):
    model, _, _ = packed("min")
    plan = headrace.handle(model).plan
    assert plan.budgets[plan.device_tier] - sum(plan.fixed.values()) < LAYER / 4


@pytest.mark.parametrize("autocast", [False, True])
def test_training_a_lora_holds_no_values(packed, device, never_dequantized, autocast):
    peft, gradients, x = pytest.importorskip("peft"), [], torch.randn(4, WIDTH).to(device)
    for model in packed("min", lambda: Net(3))[:2]:
        torch.manual_seed(1)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["up"], init_lora_weights=False))
        with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss = model(x).float().square().mean()
            with torch.no_grad():
                assert model(x).dtype == (torch.bfloat16 if autocast else torch.float32)
        loss.backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad]))
    assert distance(gradients[0], gradients[1].cpu().double()) < (0.1 if autocast else 1e-5)


def test_a_tied_embedding_gives_exact_rows(packed, device, never_dequantized):
    def build():
        model = nn.Sequential(nn.Embedding(512, WIDTH), nn.Linear(WIDTH, 512, bias=False))
        model[1].weight = model[0].weight
        return model

    model, plain, _ = packed("min", build)
    ids = torch.tensor([[511, 0, 7, 7]], device=device)
    same(model[0](ids), plain[0](ids))
    torch.testing.assert_close(model(ids), plain(ids), rtol=1e-4, atol=1e-4)
    with pytest.raises(IndexError):
        model.cpu()(ids.cpu() + 1)


def test_convolutions_edits_and_copies_of_a_fused_model(packed, device):
    def build():
        return nn.Sequential(nn.Conv1d(WIDTH, 96, 32), nn.Flatten(), nn.Linear(96, 256), nn.Linear(256, 256))

    model, plain, _ = packed("min", build)
    x = torch.randn(2, WIDTH, 32).to(device)
    for net in (model, plain):
        net[2].weight.data[3].neg_()
    with torch.no_grad():
        same(model[:3](x), plain[:3](x))
        same(copy.deepcopy(model)(x), model(x))
    same(dict(model.state_dict()), dict(plain.state_dict()))


def test_compiled_blocks_of_a_packed_model(tmp_path):
    values = write_gguf(tmp_path / "model", Net(3).state_dict())
    model = load(tmp_path / "model", torch.device("cpu"), 5 * LAYER, lambda: Net(3), fused=True)
    torch.compiler.reset()
    for layer in model.layers:
        layer.compile(backend="aot_eager", fullgraph=True)
    with torch.no_grad():
        x, plain = torch.randn(3, WIDTH), plain_with(values, "cpu", build=lambda: Net(3))
        torch.testing.assert_close([model(x), model(x)], [plain(x)] * 2)
    assert headrace.handle(model).stats().peak_ram_bytes <= 5 * LAYER


@pytest.mark.parametrize("name", ["Qwen3MoeForCausalLM", "GptOssForCausalLM"])
def test_packed_experts_give_the_same_tokens_at_every_budget(device, tmp_path, name):
    cls = getattr(transformers, name)
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size"], 128)
    counts = {"num_experts" if "Qwen" in name else "num_local_experts": 16, "num_experts_per_tok": 4}
    config = cls.config_class(
        **sizes, **counts, num_attention_heads=2, num_key_value_heads=2, head_dim=64, num_hidden_layers=2
    )
    cls(config).save_pretrained(tmp_path)
    results = []
    for budget, fused in [("min", True), (1_200_000, True), ("50MB", True), ("50MB", False)]:
        options = {"storage_dtype": "fp8", "fused": fused, "cpu_experts": False, **budgets(device, budget)}
        model = headrace.from_pretrained(tmp_path, **options)
        with torch.no_grad():
            results.append([model(torch.arange(3, 3 + count, device=device)[None]).logits for count in (9, 1, 2, 1)])
    same(results[1:3], results[:1] * 2)
    torch.testing.assert_close(results[0], results[3], rtol=1e-4, atol=1e-5)


def test_copies_of_a_packed_weight_are_their_own(packed):
    model, plain, _ = packed("min")
    x, results = torch.randn(2, WIDTH), []
    for net in (model, plain):
        with pytest.raises(RuntimeError):
            nn.init.uniform_(net.head.weight, 1, 0)
        on_cpu, written = net.head.weight.detach().cpu(), net.head.weight.detach().cpu().double()
        written.numpy()[:9] = 0
        results.append((x @ on_cpu.t(), x.double() @ written.t()))
    torch.testing.assert_close(*results)


def test_a_call_in_the_middle_of_a_save_changes_nothing(packed):
    model, _, _ = packed(LAYER)
    x, handle = torch.randn(2, WIDTH).to(model.head.weight.device), headrace.handle(model)
    with torch.no_grad():
        expected, reads = model(x), handle.plan.disk_bytes_per_pass
        storages = [value.untyped_storage() for value in model.state_dict().values()]
        same(model(x), expected)
        del storages
        same(model(x), expected)
    assert handle.plan.disk_bytes_per_pass == reads and handle.stats().peak_ram_bytes <= LAYER
