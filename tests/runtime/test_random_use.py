"""Random things are done to an offloaded model and to its plain twin. After each they agree, and the budget holds."""

import contextlib
import io
import random

import pytest
import torch
from helpers import LAYER, Net, same
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test
from torch import nn

DEPTH = 6
LAYERS = st.integers(0, DEPTH - 1)
ORDERS = st.lists(LAYERS, max_size=10)


def tied():
    net = Net(DEPTH)
    net.head.weight = net.layers[0].down.weight
    return net


@pytest.mark.parametrize("loaded", [False, True])
def test_random_use(twins, loaded):
    peft = pytest.importorskip("peft")

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.pair, self.adapters = twins(tied, loaded=loaded), 0

        @property
        def x(self):
            return self.pair.x.to(self.pair.plain.head.weight.dtype)

        @rule(order=ORDERS, mode=st.sampled_from([torch.no_grad, torch.inference_mode, torch.enable_grad]))
        def call(self, order, mode):
            with mode():
                same(*(model(self.x, order) for model in self.pair))

        @rule(order=ORDERS)
        def train(self, order):
            for model in self.pair:
                model(self.x, order).square().mean().backward()
                torch.optim.SGD(model.parameters(), lr=0.01).step()
                model.zero_grad()

        @rule(at=LAYERS, how=st.sampled_from(["data", "row", "assign", "parameter"]), scale=st.sampled_from([0.5, -1]))
        def edit(self, at, how, scale):
            for model in self.pair:
                linear = getattr(model.layers[at].up, "base_layer", model.layers[at].up)
                with torch.no_grad():
                    if how == "data":
                        linear.weight.data.mul_(scale)
                    elif how == "row":
                        linear.weight[at] *= scale
                    elif how == "assign":
                        linear.weight.data = linear.weight.data * scale
                    else:
                        linear.weight = nn.Parameter(linear.weight * scale)

        @rule(dtype=st.sampled_from([torch.bfloat16, torch.float32]))
        def cast(self, dtype):
            for model in self.pair:
                model.to(dtype)

        @rule()
        def save(self):
            torch.save(self.pair.model.state_dict(), file := io.BytesIO())
            saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
            same(dict(saved), {name: value.cpu() for name, value in self.pair.plain.state_dict().items()})

        @precondition(lambda self: self.adapters < 2)
        @rule()
        def add_adapter(self):
            self.adapters += 1
            for model in self.pair:
                torch.manual_seed(self.adapters)
                config = peft.LoraConfig(r=2, target_modules=["up"], init_lora_weights=False)
                peft.inject_adapter_in_model(config, model, f"adapter{self.adapters}")
                model.requires_grad_()

        @rule(at=LAYERS, error=st.sampled_from([ValueError, KeyboardInterrupt]))
        def fail_in_a_pass(self, at, error):
            def fail(*_):
                raise error

            hook = self.pair.model.layers[at].down.register_forward_pre_hook(fail)
            with contextlib.suppress(error), torch.no_grad():
                self.pair.model(self.x)
            hook.remove()

        @rule(matrices=st.integers(3, 16))
        def resize(self, matrices):
            self.pair.handle.resize(ram=matrices * LAYER, vram=matrices * LAYER)

        @rule(nbytes=st.none() | st.integers(0, 4 * LAYER))
        def release(self, nbytes):
            self.pair.handle.release(nbytes)

        @invariant()
        def agrees_within_the_budget(self):
            if random.random() < 0.7:  # Not always, so that steps also follow each other with no call between.
                self.pair.agree(self.x, times=1)
                stats, limits = self.pair.handle.stats(), self.pair.handle.plan.budgets
                assert stats.ram_bytes <= limits["ram"]
                assert stats.vram_bytes <= limits.get("vram", 0)

        def teardown(self):
            self.pair.agree(self.x)
            self.pair.agree_on_state()

    run_state_machine_as_test(Machine, settings=settings(max_examples=12, stateful_step_count=25))
