"""Small models, and an offloaded one beside its plain twin."""

import contextlib
import itertools
import os

import psutil
import torch
from safetensors.torch import save_file
from torch import nn

import headrace

WIDTH = 192
LAYER = WIDTH * WIDTH * 4
"""The bytes of one matrix: enough to be streamed."""

_numbers = itertools.count()


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, WIDTH)
        self.down = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(torch.relu(self.up(self.norm(x))))


class Net(nn.Module):
    def __init__(self, depth=8, layer=Layer):
        super().__init__()
        self.layers = nn.ModuleList(layer() for _ in range(depth))
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, order=None):
        for at in range(len(self.layers)) if order is None else order:
            x = self.layers[at](x)
        return self.head(x)


def size_of(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))


def save(model, path):
    state = model if isinstance(model, dict) else model.state_dict()
    save_file({name: tensor.detach().cpu().clone().contiguous() for name, tensor in state.items()}, path)
    return path


def budgets(device, size):
    """Options under which a GPU uses all three tiers. `size` is in bytes, or a word."""
    if device.type == "cpu":
        return {"device": device, "ram": size}
    return {"device": device, "vram": size, "ram": size}


def open_files():
    """How many descriptors this process has. Windows counts threads and locks among its handles, so each is tried."""
    if psutil.POSIX:
        return psutil.Process().num_fds()
    count = 0
    for fd in range(1024):
        with contextlib.suppress(OSError):
            count += bool(os.fstat(fd))
    return count


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=False)


class Twins:
    """`model` is offloaded and `plain` is not. `budget` is a share of the model's size, or a word."""

    def __init__(self, device, folder, build=Net, budget=0.4, loaded=False, **options):
        self.device, self.plain = device, build()
        self.path = save(self.plain, folder / f"model-{next(_numbers)}.safetensors")
        self.budget = int(budget * size_of(self.plain)) if isinstance(budget, float) else budget
        options = {**budgets(device, self.budget), **options}
        if loaded:
            self.model = build()
            self.model.load_state_dict(self.plain.state_dict())
            self.handle = headrace.offload(self.model, **options)
        else:
            with headrace.empty_weights():
                self.model = build()
            self.handle = headrace.offload(self.model, checkpoint=self.path, **options)
        self.plain.to(device)
        self.x = torch.randn(3, WIDTH).to(device)

    def __iter__(self):
        return iter((self.model, self.plain))

    def agree(self, *args, times=2, **kwargs):
        with torch.no_grad():
            for _ in range(times):
                same(self.model(*(args or [self.x]), **kwargs), self.plain(*(args or [self.x]), **kwargs))

    def agree_on_state(self):
        same(dict(self.model.state_dict()), dict(self.plain.state_dict()))

    def within_budget(self):
        stats, limits = self.handle.stats(), self.handle.plan.budgets
        assert stats.peak_ram_bytes <= limits["ram"]
        assert stats.peak_vram_bytes <= limits.get("vram", 0)

    def moved(self):
        """The bytes that have been brought to the device."""
        stats = self.handle.stats()
        return stats.bytes_read if self.device.type == "cpu" else stats.bytes_to_device
