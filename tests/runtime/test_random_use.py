"""Random things are done to an offloaded model and to its plain twin. After each they agree, and the budget holds.

The model has every kind of weight. `HEADRACE_SEQUENCES=2000` runs that many sequences in place of a few.
"""

import contextlib
import copy
import ctypes
import io
import os
import random
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from helpers import LAYER, WIDTH, budgets, same, save
from quantization.test_packed import to_fp8, write_gguf
from safetensors.torch import load_file, save_file
from torch import nn

import headrace

SEQUENCES, STEPS = int(os.environ.get("HEADRACE_SEQUENCES", "12")), 12
ORIGINS = ["file", "loaded", "fp8", "gguf", "storage_dtype", "loaded storage_dtype"]
LINEARS = ["plain", "transposed", "tied", "fused", "permuted", "head"]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = (nn.Parameter(torch.randn(8, 64, WIDTH) / 20) for _ in range(2))

    def forward(self, x, picks):
        return x + sum(x @ self.up[pick].t() @ self.down[pick] for pick in picks)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        for name in LINEARS:
            setattr(self, name, nn.Linear(WIDTH, WIDTH))
        self.transposed.weight = nn.Parameter(self.transposed.weight.detach().t().contiguous().t())
        self.tied.weight = self.head.weight
        self.conv = nn.Conv2d(64, 64, 3, padding=1).to(memory_format=torch.channels_last)
        self.experts = Experts()

    def forward(self, x, order=(*LINEARS, "conv", "experts"), picks=(1, 6)):
        for name in order:
            if name == "conv":
                x = self.conv(x.view(-1, 64, 3, 1)).reshape(-1, WIDTH)
            else:
                x = (self.experts(x, picks) if name == "experts" else getattr(self, name)(x)).tanh()
        return x


def rearranged(state):
    """One weight is fused from two in the file, and one has its rows in another order, as in a GGUF llama."""
    state = dict(state)
    state["fused.weight"] = torch.cat([state["head.weight"][:64], state["fused.weight"][64:]])
    state["permuted.weight"] = state["permuted.weight"].view(2, -1, 2, WIDTH).transpose(1, 2).reshape(WIDTH, WIDTH)
    state["tied.weight"] = state["head.weight"]
    return state


class Sequence:
    def __init__(self, seed, device, folder):
        torch.manual_seed(seed)
        self.chance, self.device, self.folder = random.Random(seed), device, folder
        self.path, self.adapters, self.x = folder / "source", 0, torch.randn(3, WIDTH).to(device)
        origin, self.plain = ORIGINS[seed % len(ORIGINS)], Mixed()
        options = {**budgets(device, self.budget()), "fused": False}
        options["storage_dtype"] = "fp8" if "storage_dtype" in origin else None
        if "loaded" in origin:
            self.model = copy.deepcopy(self.plain)
        else:
            with headrace.empty_weights():
                self.model = Mixed()
            options["checkpoint"] = self.write(origin)
        headrace.offload(self.model, **options)
        if "storage_dtype" in origin:
            self.plain.load_state_dict({name: value.clone() for name, value in self.model.state_dict().items()})
        self.plain.to(device)

    def write(self, origin):
        values = stored = {name: value.contiguous() for name, value in self.plain.state_dict().items()}
        if origin == "gguf":
            values = write_gguf(self.path, stored)
        elif origin == "fp8":
            values = dict(stored)
            for name in ("plain.weight", "transposed.weight"):
                stored[name], stored[f"{name}_scale"], values[name] = to_fp8(stored[name])
        if origin != "gguf":
            save(stored, self.path)
        self.plain.load_state_dict(rearranged(values))
        return rearranged(headrace.open_checkpoint(self.path))

    def budget(self):
        return self.chance.choice(["min", 8 * LAYER, 12 * LAYER, 40 * LAYER])

    @property
    def both(self):
        return self.model, self.plain

    @property
    def inputs(self):
        names = self.chance.choices([*LINEARS, "conv", "experts"], k=self.chance.randrange(1, 9))
        return self.x.to(self.plain.conv.weight.dtype), names, self.chance.sample(range(8), 2)

    def call(self):
        inputs = self.inputs
        with self.chance.choice([torch.no_grad, torch.inference_mode, torch.enable_grad])():
            same(*(model(*inputs) for model in self.both))

    def call_from_threads(self):
        inputs = self.inputs
        with ThreadPoolExecutor(3) as pool:
            same(list(pool.map(torch.no_grad()(lambda _: self.model(*inputs)), range(3))), [self.plain(*inputs)] * 3)

    def train(self):
        inputs, foreach = self.inputs, self.chance.random() < 0.5
        optimizer = self.chance.choice([torch.optim.SGD, partial(torch.optim.Adam, eps=1e-3)])
        for model in self.both:
            model.requires_grad_()(*inputs).square().mean().backward()
            optimizer(model.parameters(), lr=0.01, foreach=foreach).step()
            model.zero_grad()

    @torch.no_grad()
    def edit(self):
        name = self.chance.choice([name for name, value in self.plain.named_parameters() if value.dim() > 1])
        edit = self.chance.choice(EDITS)
        for model in self.both:
            module, attribute = model.get_submodule(name.rpartition(".")[0]), name.rpartition(".")[2]
            edit(module, attribute, getattr(module, attribute))

    def cast(self):
        dtype = self.chance.choice([torch.bfloat16, torch.float32])
        for model in self.both:
            model.to(dtype)

    def read(self):
        name = self.chance.choice(list(self.plain.state_dict()))
        same(*(model.state_dict()[name].double().sum() for model in self.both))

    def save(self):
        how, path = self.chance.randrange(4), self.chance.choice([self.path, self.folder / "other"])
        state = self.model.state_dict()
        if how == 0:
            torch.save(state, path)
        elif how == 1:
            with open(path, "wb") as file:
                torch.save(state, file)
        elif how == 2:
            state.pop("tied.weight", None)
            state.pop("tied.base_layer.weight", None)
            save_file({name: value.contiguous() for name, value in state.items()}, path)
        else:
            torch.save(self.model, whole := io.BytesIO())
        if how == 3:
            saved = torch.load(io.BytesIO(whole.getvalue()), map_location="cpu", weights_only=False).state_dict()
        else:
            saved = load_file(path) if how == 2 else torch.load(path, map_location="cpu")
        same(dict(saved), {name: value.cpu() for name, value in self.plain.state_dict().items() if name in state})

    def deep_copy(self):
        self.model = copy.deepcopy(self.model)

    def add_adapter(self):
        peft, self.adapters = pytest.importorskip("peft"), self.adapters + 1
        for model in self.both:
            torch.manual_seed(self.adapters)
            config = peft.LoraConfig(r=2, target_modules=["plain", "permuted"], init_lora_weights=False)
            vars(model).pop("peft_config", None)
            peft.inject_adapter_in_model(config, model, f"adapter{self.adapters}")

    def merge_adapter(self):
        for model in self.both if self.adapters else ():
            for layer in (model.plain, model.permuted):
                layer.unmerge() if layer.merged else layer.merge()

    def fail_in_a_pass(self):
        error = self.chance.choice([ValueError, KeyboardInterrupt])

        def fail(*_):
            raise error

        with self.model.fused.register_forward_hook(fail), contextlib.suppress(error), torch.no_grad():
            self.model(self.inputs[0])

    def resize(self):
        if handle := headrace.handle(self.model):
            handle.resize(ram=(size := self.budget()), vram=size)

    def release(self):
        if handle := headrace.handle(self.model):
            handle.release(self.chance.choice([None, LAYER, 4 * LAYER]))

    @torch.no_grad()
    def agree(self):
        x = self.inputs[0]
        same(self.model(x), self.plain(x))
        handle = headrace.handle(self.model)
        limits, stats = handle.plan.budgets, handle.stats()
        assert stats.ram_bytes <= limits["ram"] and stats.vram_bytes <= limits.get("vram", 0)


EDITS = [
    lambda module, name, weight: weight.data.mul_(0.5),
    lambda module, name, weight: weight[0].data.neg_(),
    lambda module, name, weight: weight.__setitem__(1, 0.01),
    lambda module, name, weight: setattr(weight, "data", weight.data * -1),
    lambda module, name, weight: setattr(module, name, nn.Parameter(weight * 0.75)),
    lambda module, name, weight: module.load_state_dict({k: v * 0.9 for k, v in module.state_dict().items()}),
    lambda module, name, weight: (
        weight.is_cpu and weight.detach().view(torch.int16 if weight.itemsize == 2 else torch.int32).numpy()[1].fill(0)
    ),
    lambda module, name, weight: weight.is_cpu and ctypes.memset(weight.data_ptr(), 0, 64),
]
OPERATIONS = "call call_from_threads train edit edit cast read save save deep_copy add_adapter merge_adapter"
OPERATIONS = [*OPERATIONS.split(), "fail_in_a_pass", "resize", "release"]


@pytest.mark.parametrize("seed", range(SEQUENCES))
def test_random_use(device, tmp_path, seed):
    sequence = Sequence(seed, device, tmp_path)
    for name in sequence.chance.choices(OPERATIONS, k=STEPS):
        print(name)
        getattr(sequence, name)()
        if sequence.chance.random() < 0.5:  # Not always, so that steps also follow each other with no call between.
            sequence.agree()
    sequence.agree()
    same(dict(sequence.model.state_dict()), dict(sequence.plain.state_dict()))
