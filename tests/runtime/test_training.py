"""Gradients, optimizers and adapters on a streamed base."""

import copy

import pytest
import torch
from helpers import Layer, Net, budgets, same, size_of
from torch.utils.checkpoint import checkpoint

import headrace

BUDGETS = pytest.mark.parametrize("budget", ["min", 0.5, 1.0])


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters()}


@BUDGETS
def test_gradients_of_weights_and_inputs(twins, budget):
    pair = twins(budget=budget)
    inputs = [pair.x.clone().requires_grad_() for _ in pair]
    for _ in range(2):
        for model, x in zip(pair, inputs, strict=True):
            model(x).square().sum().backward()
    same(gradients(pair.model), gradients(pair.plain))
    same(inputs[0].grad, inputs[1].grad)
    pair.within_budget()


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_backward_streams_with_read_ahead(twins, reentrant):
    class Checkpointed(Layer):
        def forward(self, x):
            if reentrant is None:
                return super().forward(x)
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    pair = twins(lambda: Net(12, Checkpointed), budget=0.3)
    for step in range(6):
        misses, moved = pair.handle.stats().misses, pair.moved()
        results = []
        for model in pair:
            model.requires_grad_(step == 0)
            x = pair.x.clone().requires_grad_()
            model(x).sum().backward()
            results.append((x.grad, gradients(model)))
        same(*results)
    assert pair.handle.stats().misses == misses
    assert pair.moved() - moved > 1.2 * size_of(pair.plain)
    pair.within_budget()


@BUDGETS
@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}])
def test_optimizer_steps_on_streamed_weights(twins, budget, options):
    pair = twins(lambda: Net(3), budget=budget)
    if pair.device.type == "sim" and "fused" in options:
        pytest.skip("the simulated GPU has no fused optimizers")
    for model in pair:
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01, weight_decay=0.1, **options)
        for _ in range(3):
            optimizer.zero_grad()
            model(pair.x).square().mean().backward()
            optimizer.step()
    pair.agree_on_state()
    pair.within_budget()


def test_a_block_that_turns_gradients_on_by_itself(twins):
    class Guided(Layer):
        def forward(self, x):
            with torch.enable_grad():
                x = x.detach().requires_grad_()
                super().forward(x).square().sum().backward()
            return x.detach() - x.grad / 100

    pair = twins(lambda: Net(4, Guided), budget=1.0)
    pair.agree()
    same(gradients(pair.model), gradients(pair.plain))


def add_lora(model, name="default", rank=4, seed=1):
    peft = pytest.importorskip("peft")
    torch.manual_seed(seed)
    config = peft.LoraConfig(r=rank, target_modules=["up", "down"], init_lora_weights=False)
    if isinstance(model, peft.PeftModel):
        model.add_adapter(name, config)
        return model
    return peft.get_peft_model(model, config, name)


@BUDGETS
def test_lora_added_scaled_swapped_removed_and_merged(twins, budget):
    pair = twins(budget=0.6 if budget == 0.5 else budget)
    base = pair.plain(pair.x)
    pair.agree()
    pair.model, pair.plain = (add_lora(add_lora(model), "other", seed=2) for model in pair)
    assert headrace.handle(pair.model) is pair.handle
    pair.agree()
    assert not torch.equal(pair.model(pair.x), base)
    for step in (
        lambda model: [each.set_scale("default", 0.3) for each in model.modules() if hasattr(each, "set_scale")],
        lambda model: model.set_adapter("other"),
        lambda model: model.delete_adapter("default"),
    ):
        for model in pair:
            step(model)
        pair.agree()
    with pair.model.disable_adapter():
        same(pair.model(pair.x), base)
    assert pair.handle.stats().bytes_spilled == 0
    for step in (lambda model: model.merge_adapter(), lambda model: model.unmerge_adapter()):
        for model in pair:
            step(model)
        pair.agree()
    pair.model, pair.plain = (model.merge_and_unload(safe_merge=True) for model in pair)
    pair.agree()
    pair.agree_on_state()


@pytest.mark.parametrize("rank", [4, 128])
@pytest.mark.parametrize("first", [False, True])
def test_training_a_lora(twins, device, first, rank):
    pair = twins(loaded=True)
    if first:
        pair.model = add_lora(copy.deepcopy(pair.plain))
        pair.handle = headrace.offload(pair.model, **budgets(device, pair.budget))
    else:
        pair.model = add_lora(pair.model, rank=rank)
    pair.plain = add_lora(pair.plain, rank=4 if first else rank)
    for model in pair:
        optimizer = torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.01)
        for _ in range(3):
            optimizer.zero_grad()
            model(pair.x).square().mean().backward()
            optimizer.step()
    same(gradients(pair.model), gradients(pair.plain))
    pair.within_budget()
    pair.model, pair.plain = (model.merge_and_unload() for model in pair)
    pair.agree()
    assert headrace.handle(pair.model).plan.disk_bytes_per_pass > 0


def test_remove_between_forward_and_backward_loses_no_gradient(twins):
    pair = twins()
    losses = [model(pair.x).sum() for model in pair]
    pair.handle.remove()
    for loss in losses:
        loss.backward()
    same(gradients(pair.model), gradients(pair.plain))
