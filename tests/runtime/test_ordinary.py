"""An offloaded model behaves like the plain one: using, editing, casting, copying and saving its weights."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from helpers import LAYER, WIDTH, Layer, Net, same, size_of
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrizations

import headrace

BUDGETS = pytest.mark.parametrize("budget", ["min", 0.5, 1.0])


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, 4, batch_first=True)

    def forward(self, x):
        return self.attention(x[None], x[None], x[None])[0][0]


class Encoder(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(WIDTH, 4, WIDTH, dropout=0.0, batch_first=True)

    def forward(self, x):
        return super().forward(x[None])[0]


class ReachesIn(Layer):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(WIDTH, WIDTH))

    def forward(self, x):
        x = functional.linear(x, torch.cat([self.up.weight[:80], self.down.weight[80:]])) + self.table[3]
        return super().forward(x.to(self.up.weight.device, self.up.weight.dtype))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(WIDTH, WIDTH)

    def forward(self, x):
        return self.lstm(x)[0]


class Convolution(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(WIDTH, WIDTH, 3, padding=1).to(memory_format=torch.channels_last)

    def forward(self, x):
        return self.conv(x[:, :, None, None].expand(-1, -1, 2, 2)).mean((2, 3))


class LargeBuffer(Layer):
    def __init__(self):
        super().__init__()
        self.register_buffer("stored", torch.randn(WIDTH, WIDTH) / 10)
        self.register_buffer("built", torch.arange(WIDTH) / WIDTH, persistent=False)
        self.batch_norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x):
        self.stored.mul_(0.99)
        return self.batch_norm(super().forward(x @ self.stored + self.built))


class WritesItself(Layer):
    """Only from its third call on, and in each way that bumps no version on a plain parameter."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        if self.calls > 2:
            self.up.weight.data.mul_(0.9)
            self.down.weight.data = self.down.weight.data.clamp(-0.05, 0.05) * 1.1
            self.down.weight.data[0] += 0.01
        return super().forward(x)


class Renormalised(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(WIDTH, WIDTH, max_norm=1.0)

    def forward(self, x):
        return x + self.table(x.argmax(-1))


def tied():
    net = Net()
    net.head.weight = net.layers[0].up.weight
    net.layers[5].down.weight = net.layers[2].down.weight
    net.layers[7] = net.layers[6]
    return net


KINDS = {
    "attention": lambda: Net(4, Attention).eval(),
    "encoder": lambda: Net(4, Encoder).eval(),
    "reaches in": lambda: Net(4, ReachesIn),
    "recurrent": lambda: Net(4, Recurrent),
    "channels last": lambda: Net(4, Convolution),
    "buffers": lambda: Net(4, LargeBuffer),
    "writes itself": lambda: Net(4, WritesItself),
    "max norm": lambda: Net(6, Renormalised),
    "parametrized": lambda: Net(6, lambda: parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))),
    "tied": tied,
}


@BUDGETS
@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_unusual_modules(twins, kind, budget, loaded):
    pair = twins(KINDS[kind], budget=budget, loaded=loaded)
    pair.agree(times=4)
    same(pair.model(pair.x), pair.plain(pair.x))
    pair.agree_on_state()
    assert [each.stride() for each in pair.model.parameters()] == [each.stride() for each in pair.plain.parameters()]


@BUDGETS
def test_ties_hold_and_count_once(twins, budget):
    pair = twins(tied, budget=budget)
    assert pair.model.head.weight is pair.model.layers[0].up.weight
    assert sum(pair.handle.plan.bytes_by_tier().values()) == size_of(pair.plain)
    for model in pair:
        model.head.weight.data.mul_(2)
        model.bfloat16()
    assert pair.model.head.weight is pair.model.layers[0].up.weight
    pair.agree(pair.x.bfloat16())


def test_parameters_that_share_a_storage_still_do(device):
    def build():
        torch.manual_seed(1)
        net = Net().to(device)
        net.head.weight = nn.Parameter(net.layers[0].up.weight.data.t())
        return net

    model, plain = build(), build()
    headrace.offload(model, device=device, ram="min", vram="min")
    for each in (model, plain):
        each.head.weight.data[3].zero_()
    same(dict(model.state_dict()), dict(plain.state_dict()))


READS = {
    "sum": lambda w: w.sum(),
    "index": lambda w: w[torch.tensor([5, 1])],
    "slice": lambda w: w[3:9, ::2] + 0,
    "item": lambda w: w[2, 3].item(),
    "tolist": lambda w: w[1].tolist(),
    "numpy": lambda w: torch.from_numpy(w.detach().cpu().numpy()),
    "bits": lambda w: w.detach().view(torch.int32).clone(),
    "cast of a transpose": lambda w: w.t().contiguous().half(),
    "chunks": lambda w: torch.stack(w.chunk(2, dim=1)),
    "reshape": lambda w: w.t().reshape(-1),
    "like": lambda w: torch.ones_like(w) + w.new_zeros(1),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "pickle": lambda w: pickle.loads(pickle.dumps(w.cpu())),
    "print": lambda w: torch.tensor(list(f"{w!r} {w[0, 0]:.3f}".encode())),
    "assigned": lambda w: setattr(other := nn.Parameter(w.new_zeros(1)), "data", w.data) or other + 1,
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("read", READS)
def test_reading_a_weight_from_outside(twins, read, mode):
    pair = twins(budget="min")
    with mode():
        same(*(READS[read](model.layers[3].up.weight) for model in pair))
    weight = pair.model.layers[3].up.weight
    assert (weight.device, weight.dtype, isinstance(weight, nn.Parameter)) == (pair.device, torch.float32, True)
    pair.agree()


def _through_numpy(linear):
    if linear.weight.device.type == "cpu":
        linear.weight.detach().numpy()[2] = 0.5


EDITS = {
    "in place": lambda m: m.weight.mul_(1.5),
    "through data": lambda m: m.weight.data.add_(0.01),
    "rows": lambda m: [m.weight[row].fill_(row / 50) for row in range(5)],
    "set item": lambda m: m.weight.__setitem__((slice(None), 3), 0.25),
    "through a view": lambda m: m.weight.t()[4:8].neg_(),
    "out": lambda m: torch.mul(m.weight, 3, out=m.weight),
    "new data": lambda m: setattr(m.weight, "data", m.weight.data * 2),
    "new parameter": lambda m: setattr(m, "weight", nn.Parameter(m.weight.flip(0))),
    "init": lambda m: nn.init.eye_(m.weight),
    "copy": lambda m: m.weight.copy_(m.weight.t().clone()),
    "transposed in place": lambda m: m.weight.t_(),
    "state dict": lambda m: m.state_dict()["weight"].zero_(),
    "load": lambda m: m.load_state_dict({name: value * 2 for name, value in m.state_dict().items()}),
    "load, assign": lambda m: m.load_state_dict({k: v * 2 for k, v in m.state_dict().items()}, assign=True),
    "foreach": lambda m: torch._foreach_mul_(list(m.parameters()), 0.5),
    "numpy": _through_numpy,
}


@BUDGETS
@pytest.mark.parametrize("edit", EDITS)
def test_edits_survive_eviction(twins, edit, budget):
    pair = twins(budget=budget)
    before = pair.path.read_bytes()
    pair.agree(times=1)
    for model in pair:
        with torch.no_grad():
            for layer in model.layers:
                EDITS[edit](layer.up)
    pair.agree()
    stats, limits = pair.handle.stats(), pair.handle.plan.budgets
    assert stats.ram_bytes <= limits["ram"]
    assert stats.vram_bytes <= limits.get("vram", 0)
    pair.handle.resize(ram="min", vram="min")
    pair.agree()
    pair.agree_on_state()
    assert pair.path.read_bytes() == before


def test_editing_every_weight_stays_in_the_budget(twins):
    pair = twins(lambda: Net(16), budget=0.3)
    for model in pair:
        for weight in model.parameters():
            weight.data.mul_(1.25)
    pair.agree()
    pair.within_budget()
    assert pair.handle.stats().bytes_spilled > 0


@BUDGETS
def test_a_copy_of_a_weight_keeps_its_values(twins, budget):
    pair = twins(budget=budget)
    weight = pair.model.head.weight
    copies = [weight.clone(), weight.double(), weight.t().contiguous().t(), copy.deepcopy(weight)]
    weight.data.zero_()
    for each in copies:
        same(each.float(), pair.plain.head.weight.detach())


class Escapes(Layer):
    def forward(self, x):
        if "kept" not in vars(self):
            self.kept = self.up.weight.t()[:, :]
        self.returned = self.down.weight[5]
        return super().forward(x) + x @ self.kept


@BUDGETS
def test_views_that_outlive_their_block_stay_right(twins, budget):
    pair = twins(lambda: Net(6, Escapes), budget=budget)
    pair.agree(times=3)
    for model in pair:
        model.layers[1].up.weight.data.mul_(2)
        with torch.no_grad():
            model.layers[2].returned.zero_()
    pair.agree()
    for model in pair:
        for layer in model.layers:
            del layer.kept, layer.returned
    pair.agree_on_state()


@BUDGETS
@pytest.mark.parametrize("loaded", [False, True])
@pytest.mark.parametrize("cast", [nn.Module.half, nn.Module.bfloat16, lambda m: m.half().float()])
def test_casts(twins, cast, budget, loaded):
    pair = twins(budget=budget, loaded=loaded)
    pair.agree(times=1)
    weight, moved = pair.model.head.weight, pair.moved()
    for model in pair:
        cast(model)
    assert pair.model.head.weight is weight
    assert loaded or pair.moved() == moved
    pair.agree(pair.x.to(weight.dtype))
    pair.agree_on_state()
    if budget != "min":
        pair.within_budget()


@pytest.mark.parametrize("loaded", [False, True])
def test_a_wider_dtype_stays_in_the_budget(twins, loaded):
    pair = twins(budget=1.0, loaded=loaded)
    for model in pair:
        model.double()
    pair.agree(pair.x.double())
    stats = pair.handle.stats()
    assert max(stats.ram_bytes, stats.vram_bytes) <= pair.budget


def test_memory_format(twins):
    pair = twins(lambda: Net(4, Convolution), budget=0.6)
    for model in pair:
        model.to(memory_format=torch.contiguous_format)
    assert pair.model.layers[0].conv.weight.is_contiguous()
    pair.agree()


@pytest.mark.parametrize("loaded", [False, True])
def test_moves_follow_the_user_and_keep_the_budgets(twins, device, loaded):
    pair = twins(loaded=loaded)
    for target in ("cpu", device, device):
        for model in pair:
            model.to(target)
        assert {each.device for each in pair.model.parameters()} == {torch.device(target)}
        pair.agree(pair.x.to(target))
        stats = pair.handle.stats()
        assert max(stats.peak_ram_bytes, stats.peak_vram_bytes) <= pair.budget


@BUDGETS
@pytest.mark.parametrize("edited", [False, True])
def test_saving_in_every_way(twins, tmp_path, budget, edited):
    pair = twins(budget=budget)
    for model in pair if edited else ():
        model.layers[2].up.weight.data.mul_(2)
        model.layers[3].half().float()
    expected = {name: value.cpu() for name, value in pair.plain.state_dict().items()}
    torch.save(pair.model.state_dict(), tmp_path / "state.pt")
    same(dict(torch.load(tmp_path / "state.pt", map_location="cpu", weights_only=True)), expected)
    save_file(pair.model.state_dict(), pair.path)  # Over the file that it streams from.
    same(load_file(pair.path), expected)
    whole = io.BytesIO()
    torch.save(pair.model, whole)
    assert b"headrace." not in whole.getvalue()
    loaded = torch.load(io.BytesIO(whole.getvalue()), map_location="cpu", weights_only=False)
    assert {type(each) for each in loaded.parameters()} == {nn.Parameter}
    same(dict(loaded.state_dict()), expected)
    pair.agree()


def test_state_dict_is_lazy_and_outlives_the_model(twins):
    pair = twins(loaded=True)
    moved = pair.moved()
    state = pair.model.state_dict()
    assert pair.moved() == moved
    del pair.model
    same(dict(state), dict(pair.plain.state_dict()))


@pytest.mark.parametrize("loaded", [False, True])
def test_a_deep_copy_is_independent_and_offloaded_too(twins, loaded):
    pair = twins(loaded=loaded)
    pair.agree()
    twin = copy.deepcopy(pair.model)
    pair.model.head.weight.data.zero_()
    with torch.no_grad():
        same(twin(pair.x), pair.plain(pair.x))
    assert headrace.handle(twin) not in (None, pair.handle)
    assert headrace.handle(twin).plan.disk_bytes_per_pass > 0


def test_hooks_and_wrappers_see_real_weights(twins):
    pair = twins(budget="min")
    seen = {model: [] for model in pair}
    for model in pair:
        layer = model.layers[2].up
        layer.register_forward_pre_hook(lambda module, _, into=seen[model]: into.append(module.weight.sum()))
        layer.register_forward_hook(lambda module, _, out: out + module.weight[0])
        model.layers[4].forward = lambda x, inner=model.layers[4].forward: inner(x) * 2
    pair.agree()
    same(*seen.values())
    assert inspect.signature(pair.model.forward) == inspect.signature(pair.plain.forward)
    same(pair.model.layers[1].forward(pair.x), pair.plain.layers[1].forward(pair.x))


@BUDGETS
def test_autocast_and_modes_mixed(twins, budget):
    pair = twins(budget=budget)
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad, torch.inference_mode):
        with mode(), torch.autocast(pair.device.type, torch.bfloat16):
            for _ in range(2):
                same(pair.model(pair.x), pair.plain(pair.x))
    pair.within_budget()


def test_offloading_inside_inference_mode(twins):
    with torch.inference_mode():
        pair = twins(loaded=True)
    pair.agree()


def test_modules_added_and_removed_later(twins):
    pair = twins(budget=0.3)
    extra = [Layer().to(pair.device) for _ in range(6)]
    for model in pair:
        model.layers.extend(copy.deepcopy(extra))
        del model.layers[0]
    pair.agree()
    assert sum(pair.handle.plan.bytes_by_tier().values()) == size_of(pair.plain)
    stats = pair.handle.stats()
    assert max(stats.ram_bytes, stats.vram_bytes) <= pair.budget
    assert stats.bytes_spilled >= LAYER


def test_other_offloaders_are_refused_with_the_fix():
    accelerate = pytest.importorskip("accelerate")
    with pytest.raises(headrace.HeadraceError, match="remove_hook_from_module"):
        headrace.offload(accelerate.cpu_offload(Net(1), "cpu"))


class WritesThroughViews(Layer):
    def forward(self, x):
        self.up.weight[:10].data.mul_(0.5)
        if self.down.weight.is_cpu:
            self.down.weight.detach().numpy()[:] *= 0.9
        return super().forward(x)


@BUDGETS
def test_writes_that_bump_no_version_survive(twins, budget):
    pair = twins(lambda: Net(4, WritesThroughViews), budget=budget)
    pair.agree(times=3)
    pair.handle.release()
    pair.agree_on_state()


def test_inside_a_call_a_weight_has_its_gradient_and_version(twins):
    pair, seen = twins(budget="min"), []
    linear = pair.model.layers[1].up
    pair.model(pair.x).sum().backward()
    linear.register_forward_hook(lambda module, *_: seen.append((module.weight.grad, module.weight._version)))
    with torch.no_grad():
        pair.model(pair.x)
        linear.weight.mul_(2)
        pair.model(pair.x)
    assert seen[0][0] is linear.weight.grad
    assert seen[0][1] != seen[1][1]


def test_function_transforms(twins):
    pair = twins(budget="min")
    results = []
    for model in pair:
        scale = torch.ones((), device=pair.device, requires_grad=True)
        state = {name: each.detach() * scale for name, each in model.named_parameters()}
        torch.func.functional_call(model, state, pair.x).sum().backward()
        with torch.no_grad():
            results.append((scale.grad, torch.vmap(model)(pair.x[None])))
    torch.testing.assert_close(*results)
    pair.agree()


def test_tracing_is_refused_with_the_fix(twins):
    pair = twins()
    with pytest.raises(headrace.HeadraceError, match=r"remove\(\)"):
        torch.jit.trace(pair.model, pair.x)
    pair.agree()


def test_another_offloader_added_later_gets_real_weights(twins):
    accelerate = pytest.importorskip("accelerate")
    pair = twins()
    if pair.device.type == "cpu":
        accelerate.cpu_offload(pair.model, pair.device)
    pair.agree()


@pytest.mark.parametrize("change", ["hook", "global hook", "wrapper", "class", "parametrized", "no parameter"])
def test_a_resident_linear_layer_follows_changes_to_its_call(twins, monkeypatch, request, change):
    pair = twins(budget="auto")
    pair.agree()
    before, forward = pair.plain(pair.x), nn.Linear.forward
    if change == "class":
        monkeypatch.setattr(nn.Linear, "forward", lambda self, x: -forward(self, x))
    elif change == "global hook":
        request.addfinalizer(nn.modules.module.register_module_forward_hook(lambda _, __, out: out / 2).remove)
    for linear in (model.layers[2].up for model in pair):
        if change == "hook":
            linear.register_forward_pre_hook(lambda _, args: -args[0])
        elif change == "wrapper":
            linear.forward = lambda x, inner=linear.forward: -inner(x)
        elif change == "parametrized":
            nn.utils.parametrize.register_parametrization(linear, "weight", nn.ReLU())
        elif change == "no parameter":
            del linear.bias
            linear.bias = torch.ones(WIDTH, device=pair.device)
    assert not torch.equal(pair.plain(pair.x), before)
    pair.agree()
