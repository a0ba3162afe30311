"""Writes that torch does not see, memory that others share, and addresses or identities as keys."""

import ctypes
import os

import numpy as np
import pytest
import torch
from helpers import LAYER, WIDTH, Layer, Net, same
from torch import nn

import headrace

pytestmark = pytest.mark.parametrize("budget", ["min", 0.5, 1.0])


@pytest.fixture(params=[None, "fp8"])
def pair(twins, budget, request):
    """Plain or packed. The plain twin has the same values."""

    def make(build=Net):
        result = twins(build, budget=budget, storage_dtype=request.param, fused=False)
        result.plain.load_state_dict({name: value.clone() for name, value in result.model.state_dict().items()})
        return result

    return make


def _swap_rows(weight):
    array = weight.detach().numpy()
    array[[3, 7]] = array[[7, 3]]


def _through_storage(weight):
    torch.empty(0).set_(weight.untyped_storage(), weight.storage_offset(), (5,), (1,)).neg_()


WRITES = {
    "a row's data": lambda weight: weight[3].data.add_(0.01),
    "one element": lambda weight: weight.detach().numpy().__setitem__((5, 9), weight[9, 5].item() + 1),
    "rows swapped": _swap_rows,
    "all negated": lambda weight: np.negative(array := weight.detach().numpy(), out=array),
    "pointer": lambda weight: ctypes.memmove(weight.data_ptr() + 400, weight.data_ptr(), 8),
    "storage": _through_storage,
    "dlpack": lambda weight: torch.from_dlpack(weight.detach())[1].neg_(),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_in_a_later_call_or_between_calls_lasts(pair, write):
    class Writes(Layer):
        calls = 0

        def forward(self, x):
            self.calls += 1
            self.down.weight.data_ptr()
            if self.calls == 3:
                WRITES[write](self.up.weight)
            return super().forward(x)

    pair = pair(lambda: Net(4, Writes))
    pair.agree(times=5)
    for model in pair:
        WRITES[write](model.head.weight)
        WRITES[write](model.layers[0].down.weight)
    pair.agree()
    pair.handle.release()
    pair.agree_on_state()


@pytest.mark.parametrize("share", ["numpy", "storage"])
def test_what_shares_a_weight_does_so_for_as_long_as_it_lives(pair, share):
    pair, views = pair(), []
    for weight in (model.layers[2].up.weight for model in pair):
        if share == "numpy":
            views.append(torch.from_numpy(weight.detach().numpy()))
        else:
            views.append(torch.empty(0).set_(weight.untyped_storage(), weight.storage_offset(), weight.shape))
    for step in range(3):
        pair.agree()
        for model, view in zip(pair, views, strict=True):
            view[step] = 0.25
            model.layers[2].up.weight.data[9].add_(0.5) if step else None
        same(*views)
    del view, views
    pair.handle.release()
    pair.agree()


def test_a_storage_that_is_kept_stays_the_weights(pair):
    pair = pair()
    storages = [model.layers[2].up.weight.untyped_storage() for model in pair]
    pair.agree()
    for storage in storages:
        storage.fill_(0)
    pair.agree()


def test_a_flat_buffer_stays_the_weights_and_counts(pair):
    pair, flats = pair(), []
    for model in pair:
        weights = [weight for weight in model.parameters() if weight.dim() == 2]
        flats.append(nn.utils.parameters_to_vector(weights).detach())
        nn.utils.vector_to_parameters(flats[-1], weights)
    pair.agree()
    assert pair.handle.stats().ram_bytes >= 17 * LAYER
    for flat in flats:
        flat.mul_(0.5)
    pair.agree()
    del flat, flats
    pair.agree()
    assert pair.handle.stats().ram_bytes <= pair.handle.plan.budgets["ram"]


def test_a_state_dict_from_before_still_shares_the_weights(budget):
    model, plain, x = Net(), Net(), torch.randn(2, WIDTH)
    plain.load_state_dict(model.state_dict())
    states = model.state_dict(), plain.state_dict()
    headrace.offload(model, ram=budget if budget == "min" else int(budget * 18 * LAYER), device="cpu")
    model(x)
    for state in states:
        state["layers.3.up.weight"].mul_(3)
    same(model(x), plain(x))


@pytest.mark.parametrize("key", [id, torch.Tensor.data_ptr, lambda weight: weight.data_ptr()])
def test_identities_and_addresses_tell_weights_apart(pair, key):
    def build():
        cache = {}

        class Caching(nn.Linear):
            def forward(self, x):
                return x @ cache.setdefault(key(self.weight), self.weight.t().clone())

        return Net(6, lambda: Caching(WIDTH, WIDTH))

    pair(build).agree(times=4)


def test_swap_tensors(pair):
    pair = pair()
    pair.agree()
    others = [nn.Parameter(torch.eye(WIDTH)) for _ in pair]
    for model, other in zip(pair, others, strict=True):
        torch.utils.swap_tensors(model.layers[1].up.weight, other)
        torch.utils.swap_tensors(model.layers[2].up.weight, model.layers[5].down.weight)
    pair.agree(times=3)
    same(*others)


def test_shared_memory_from_before_is_kept_and_later_is_refused(twins, budget):
    with pytest.raises(headrace.HeadraceError, match=r"share_memory.*remove\(\)"):
        twins(budget=budget).model.share_memory()
    model, plain, x = Net(2).share_memory(), Net(2), torch.randn(2, WIDTH)
    plain.load_state_dict(model.state_dict())
    headrace.offload(model, ram="min" if budget == "min" else int(budget * 8 * LAYER), device="cpu")
    model(x)
    if (child := os.fork()) == 0:
        try:
            model.head.weight.data[0].zero_()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    plain.head.weight.data[0].zero_()
    same(model(x), plain(x))


def test_cpp_code_that_is_no_operator_gets_an_address(twins, budget):
    class Extension(Layer):
        def forward(self, x):
            torch.from_dlpack(torch.utils.dlpack.to_dlpack(self.up.weight.data))[0].zero_()
            return super().forward(x)

    twins(lambda: Net(4, Extension), budget=budget, blocks=Extension).agree(times=3)


def test_addresses_are_good_until_the_module_returns(twins, budget):
    class Collects(Net):
        def forward(self, x):
            addresses = [layer.up.weight.data_ptr() for layer in self.layers]
            return super().forward(x) + sum(ctypes.c_float.from_address(address).value for address in addresses)

    pair = twins(Collects, budget=budget)
    pair.agree(times=3)
