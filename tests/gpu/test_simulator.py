"""The simulated GPU behaves like CUDA wherever the engine's tests depend on it."""

import copy
import ctypes
import io
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import simgpu
import torch
from simgpu import ledger
from torch import nn

from headrace.backends import backend_for, resolve_device

if torch.cuda.is_available():  # Installing a second accelerator would break CUDA's backward passes.
    pytest.skip("torch has one accelerator for each process, and here that is CUDA", allow_module_level=True)

SIM = simgpu.install()
api = torch.get_device_module(SIM)
KIB = 1024


@pytest.fixture(autouse=True)
def _fresh_device():
    simgpu.reset()
    torch.manual_seed(0)


@pytest.fixture
def backend():
    return backend_for(resolve_device("sim"), pin=True)


def in_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def assert_close(on_device, expected):
    assert on_device.device == SIM
    torch.testing.assert_close(on_device.cpu(), expected, atol=1e-4, rtol=1e-4)


LAYERS = {
    "linear": lambda: (nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.GELU()), (2, 3, 8)),
    "conv": lambda: (nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.GroupNorm(2, 4)), (2, 2, 6, 6)),
    "attention": lambda: (nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True), (2, 3, 8)),
    "lstm": lambda: (nn.LSTM(8, 8), (3, 2, 8)),
    "gru": lambda: (nn.GRU(8, 8), (3, 2, 8)),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", LAYERS)
def test_layers_agree_with_the_cpu(name, mode):
    plain, shape = LAYERS[name]()
    moved, x = copy.deepcopy(plain).to(SIM), torch.randn(shape)
    with mode():
        expected, result = (y[0] if isinstance(y, tuple) else y for y in (plain(x), moved(x.to(SIM))))
    assert_close(result, expected)
    if mode is torch.enable_grad:
        expected.sin().sum().backward()
        result.sin().sum().backward()
        for ours, theirs in zip(moved.parameters(), plain.parameters(), strict=True):
            assert_close(ours.grad, theirs.grad)
    assert simgpu.races() == []


@pytest.mark.parametrize("kind", ["llama", "mixtral", "t5"])
def test_language_models_generate(kind):
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM

    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    if kind == "t5":
        config = AutoConfig.for_model(kind, d_ff=32, num_decoder_layers=2, decoder_start_token_id=0, **sizes)
        model = AutoModelForSeq2SeqLM.from_config(config).eval()
    else:
        config = AutoConfig.for_model(kind, intermediate_size=32, num_key_value_heads=2, **sizes)
        model = AutoModelForCausalLM.from_config(config).eval()
    prompt = torch.tensor([[3, 4, 5]])
    expected = model.generate(prompt, max_new_tokens=4)
    assert_close(model.to(SIM).generate(prompt.to(SIM), max_new_tokens=4), expected)
    model.generate(prompt.to(SIM), max_new_tokens=2, do_sample=True, top_p=0.9)


@torch.no_grad()
@pytest.mark.parametrize("kind", ["unet", "flux"])
def test_diffusion_models_run(kind):
    from diffusers import FluxTransformer2DModel, UNet2DModel

    if kind == "unet":
        blocks = {"down_block_types": ["DownBlock2D"] * 2, "up_block_types": ["UpBlock2D"] * 2}
        model = UNet2DModel(block_out_channels=(8, 8), norm_num_groups=2, layers_per_block=1, **blocks)
        inputs = [torch.randn(1, 3, 8, 8), torch.tensor([5])]
    else:
        widths = {"in_channels": 4, "attention_head_dim": 8, "joint_attention_dim": 8, "pooled_projection_dim": 8}
        model = FluxTransformer2DModel(num_layers=1, num_single_layers=1, axes_dims_rope=(2, 2, 4), **widths)
        inputs = [torch.rand(shape) for shape in [(1, 4, 4), (1, 3, 8), (1, 8), (1,), (4, 3), (3, 3)]]
    expected = model(*inputs).sample
    assert_close(model.to(SIM)(*(x.to(SIM) for x in inputs)).sample, expected)


def test_moving_a_module_keeps_its_parameters():
    layer = nn.Linear(2, 2)
    weight = layer.weight
    assert layer.to(SIM).weight is weight and weight.device == SIM
    assert layer.cpu().weight is weight and weight.is_cpu
    assert api.memory_allocated() == 0


def test_devices_mix_only_as_on_cuda():
    x = torch.arange(4.0, device=SIM)
    assert (x * torch.tensor(2.0))[torch.tensor([1, 3])].tolist() == [2, 6]
    for mixed in (lambda: x + torch.ones(4), lambda: torch.cat([x, torch.ones(4)]), lambda: torch.ones(4)[x.long()]):
        with pytest.raises(RuntimeError, match="same device"):
            mixed()


def test_autocast():
    layer, x = nn.Linear(4, 4).to(SIM), torch.ones(2, 4, device=SIM)
    with torch.autocast("sim", torch.bfloat16):
        y = layer(x)
        assert y.dtype == torch.bfloat16
        assert nn.functional.layer_norm(y, [4]).dtype == torch.float32
    y.sum().backward()
    assert layer.weight.grad.dtype == torch.float32
    with torch.autocast("cpu"):
        assert layer(x).dtype == torch.float32


def test_the_device_has_its_own_random_state():
    host, state = torch.get_rng_state(), api.get_rng_state()
    first = nn.functional.dropout(torch.rand(64, device=SIM))
    api.set_rng_state(state)
    assert torch.equal(nn.functional.dropout(torch.rand(64, device=SIM)), first)
    assert torch.equal(torch.get_rng_state(), host)


def test_tensors_can_be_copied_and_saved():
    x, file = torch.arange(4.0, device=SIM), io.BytesIO()
    torch.save(copy.deepcopy(x), file)
    file.seek(0)
    assert_close(torch.load(file), torch.arange(4.0))


def test_a_storage_slice_is_a_storage_of_its_own():
    whole = torch.zeros(2 * KIB, dtype=torch.uint8, device=SIM)
    part = whole.untyped_storage()[KIB : 2 * KIB]
    idle = torch._C._storage_Use_Count(part._cdata)
    view = torch.empty(0, dtype=torch.uint8, device=SIM).set_(part).view(torch.float32).as_strided((2, 2), (1, 2))
    version = view._version
    in_thread(view.add_, 1)
    assert view._version == version + 1
    assert view.data_ptr() == whole.data_ptr() + KIB
    assert whole.view(torch.float32).sum().item() == 4
    assert torch._C._storage_Use_Count(part._cdata) > idle
    del view
    assert torch._C._storage_Use_Count(part._cdata) == idle

    view, alive = torch.empty(0, dtype=torch.uint8, device=SIM).set_(part), weakref.ref(part)
    del whole, part
    assert alive() is not None and api.memory_allocated() == 2 * KIB
    del view
    assert alive() is None and api.memory_allocated() == 0


def test_subclasses():
    class Ones(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args, kwargs=None):
            return op(*(torch.ones(a.shape, device=SIM) if isinstance(a, cls) else a for a in args), **kwargs or {})

        __torch_function__ = torch._C._disabled_torch_function_impl

    class Tagged(torch.Tensor):
        pass

    wrapper = torch.Tensor._make_wrapper_subclass(Ones, (2,), device="sim:0")
    result = torch.ones(2, device=SIM).as_subclass(Tagged) * 2
    assert type(result) is Tagged
    assert (result + wrapper).tolist() == [3, 3]


def test_fresh_and_freed_memory_is_poisoned():
    x = torch.empty(4, device=SIM)
    assert x.isnan().all()
    address = x.zero_().data_ptr()
    del x
    assert api.memory_allocated() == 0
    assert ctypes.string_at(address, 16) == b"\xff" * 16


def test_memory_is_capped(backend):
    simgpu.reset(capacity=8 * KIB)
    held = backend.allocate(6 * KIB)
    with pytest.raises(torch.OutOfMemoryError):
        held + 1
    del held
    assert backend.memory() == (8 * KIB, 8 * KIB)
    assert (api.max_memory_allocated(), api.mem_get_info()[0]) == (6 * KIB, 2 * KIB)
    api.empty_cache()
    assert (api.memory_reserved(), ledger.empty_cache_calls) == (0, 1)
    simgpu.take_memory(5 * KIB)
    assert backend.memory()[0] == 3 * KIB
    with pytest.raises(torch.OutOfMemoryError):
        backend.allocate(4 * KIB)


def test_a_refusal_to_pin_is_raised_by_the_next_kernel():
    simgpu.reset(pin_limit=0)
    assert api.cudart().cudaHostRegister(torch.empty(KIB).data_ptr(), KIB, 0) != 0
    with pytest.raises(RuntimeError, match="pin"):
        torch.ones(1, device=SIM)
    torch.ones(1, device=SIM)


def test_the_backend_falls_back_to_pageable_memory(backend):
    simgpu.reset(pin_limit=6 * KIB)
    sources = [backend.allocate_host(4 * KIB), backend.allocate_host(4 * KIB)]
    target = backend.allocate(4 * KIB)
    backend.wait_for(backend.copy([(target, source) for source in sources], [backend.mark()]))
    assert not target.cpu().any()
    assert ledger.pinned == ledger.to_device_pinned == ledger.to_device_pageable == ledger.to_host == 4 * KIB
    del sources
    assert (ledger.pinned, simgpu.races()) == (0, [])


def test_a_copy_cannot_cross_the_edge_of_pinned_memory():
    source = torch.zeros(KIB, dtype=torch.uint8)
    api.cudart().cudaHostRegister(source.data_ptr(), KIB // 2, 0)
    with pytest.raises(RuntimeError, match="edge"):
        source.to(SIM)
    api.cudart().cudaHostUnregister(source.data_ptr())


def test_synchronisations_are_counted_by_thread():
    x = torch.ones(4, device=SIM)
    (x * 2)[x.long()].sum()
    in_thread(api.synchronize)
    assert (ledger.syncs[threading.current_thread()], ledger.syncs.total()) == (0, 1)
    x[0].item(), x.cpu(), x.nonzero(), x[x > 0], torch.ones(1).to(SIM)
    assert ledger.syncs[threading.current_thread()] == 5


@pytest.mark.parametrize(
    ("missing", "race"),
    [(None, None), ("compute", "reads bytes"), ("copy", "overwrites bytes"), ("host", "host changed")],
)
def test_a_ring_needs_each_of_its_three_waits(backend, missing, race):
    slots, staging = backend.allocate(2 * KIB).chunk(2), backend.allocate_host(2 * KIB).chunk(2)
    copied, computed = [None, None], [backend.mark()] * 2

    def fill(slot, step):
        if copied[slot] and missing != "host":
            copied[slot].synchronize()
        ctypes.memset(staging[slot].data_ptr(), step, KIB)
        copied[slot] = backend.copy([(slots[slot], staging[slot])], [] if missing == "copy" else [computed[slot]])

    for step in range(6):
        slot = step % 2
        in_thread(fill, slot, step)
        if missing != "compute":
            backend.wait_for(copied[slot])
        slots[slot].sum()
        computed[slot] = backend.mark()
    found = simgpu.races()
    assert bool(found) == bool(missing)
    assert all(race in text for text in found)


def test_waiting_for_an_unrecorded_event_does_nothing(backend):
    target, source, event = backend.allocate(KIB), backend.allocate_host(KIB), api.Event()
    backend.wait_for(event)
    with api.stream(api.Stream()):
        target.copy_(source, non_blocking=True)
        event.record()
    target.sum()
    assert not event.query()
    assert "reads bytes" in simgpu.races()[0]


def test_new_memory_may_still_be_in_use_by_the_computation(backend):
    torch.ones(KIB, device=SIM)
    backend.copy([(backend.allocate(KIB), backend.allocate_host(KIB))], [])
    assert "allocated" in simgpu.races()[0]


def test_memory_must_not_be_freed_under_a_copy(backend):
    source = backend.allocate_host(KIB)
    backend.copy([(backend.allocate(KIB), source)], [backend.mark()])
    torch.ones(1, device=SIM)
    assert "freed" in simgpu.races()[0]


def test_a_blocking_read_releases_only_the_copies_before_it(backend):
    target, source = backend.allocate(KIB), backend.allocate_host(KIB)
    for ordered in (True, False):
        event = backend.copy([(target, source)], [backend.mark()])
        backend.wait_for(event if ordered else None)
        torch.ones(1, device=SIM).item()
        source += 1
        assert bool(simgpu.races()) != ordered


def test_unpinning_under_a_copy_is_a_race():
    source = torch.zeros(KIB)
    api.cudart().cudaHostRegister(source.data_ptr(), source.nbytes, 0)
    source.to(SIM, non_blocking=True)
    api.cudart().cudaHostUnregister(source.data_ptr())
    assert "unpinned" in simgpu.races()[0]


def test_the_process_exits_cleanly_after_backward():
    script = "import simgpu, torch; x = torch.ones(2, device=simgpu.install(), requires_grad=True); x.sum().backward()"
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(Path(simgpu.__file__).parents[1]), *sys.path])}
    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")
