import pytest
import torch
from helpers import same
from torch._dynamo.testing import CompileCounter
from torch._inductor import config as inductor_config


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compile_in_place(model, **options):
    for layer in model.layers:
        layer.compile(**options)


def compile_wrapped(model, **options):
    for at, layer in enumerate(model.layers):
        model.layers[at] = torch.compile(layer, **options)


def compile_forward(model, **options):
    for layer in model.layers:
        layer.forward = torch.compile(layer.forward, **options)


@pytest.mark.parametrize("budget", [0.3, 1.0])
@pytest.mark.parametrize("how", [compile_in_place, compile_wrapped, compile_forward])
def test_compiled_blocks_share_one_graph(twins, how, budget):
    pair, counter = twins(budget=budget), CompileCounter()
    how(pair.model, backend=counter, fullgraph=True)
    pair.agree(times=4)
    assert counter.frame_count == 1
    pair.within_budget()


# Trying out vector instructions and precompiling their headers would take the C++ compiler half a minute.
@inductor_config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False})
def test_inductor(twins):
    pair = twins()
    for model in pair:
        compile_in_place(model, fullgraph=True)
    pair.agree(times=3)


@pytest.mark.parametrize("budget", ["min", 0.4, 1.0])
@pytest.mark.parametrize("in_place", [False, True])
def test_a_whole_compiled_model(twins, budget, in_place):
    pair = twins(budget=budget)
    if in_place:
        pair.model.compile(backend="aot_eager")
    else:
        pair.model = torch.compile(pair.model, backend="aot_eager")
    pair.agree(times=3)
    for model in pair:
        model.head.weight.data.mul_(2)
    pair.agree()
    same(pair.model(pair.x), pair.plain(pair.x))


def test_gradients_through_compiled_blocks(twins):
    pair = twins()
    compile_in_place(pair.model, backend="aot_eager")
    for model in pair:
        model(pair.x).sum().backward()
    torch.testing.assert_close(*([each.grad for each in model.parameters()] for model in pair))
