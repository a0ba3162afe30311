"""Code written for CUDA, on the CPU. tests/gpu/mps runs the tests that take a `device` on MPS too."""

import io
import pickle
import runpy
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
import pytest
import torch
from helpers import WIDTH, Net, same, save
from safetensors.torch import load_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import headrace

SCRIPTS = Path(__file__).parents[1] / "scripts"


@pytest.fixture
def redirected(device):
    with headrace.redirect_cuda(device):
        yield device


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["infer", "train"])
def test_a_cuda_script_equals_its_ported_twin(name, device, tmp_path, monkeypatch):
    def run(kind):
        monkeypatch.setattr(sys, "argv", ["", str(tmp_path / kind), str(device)])
        runpy.run_path(str(SCRIPTS / f"{name}_{kind}.py"))
        return torch.load(tmp_path / kind)

    monkeypatch.syspath_prepend(SCRIPTS)
    with headrace.redirect_cuda(device):
        result = run("cuda")
    if device.type == "sim":  # torch's scaler avoids float64 only on a device that is named "mps".
        monkeypatch.setattr(torch.Tensor, "double", torch.Tensor.float)
    if device.type == "cpu":  # CUDA's autocast normalizes in float32, and the CPU's does not.
        layer_norm = nn.functional.layer_norm
        monkeypatch.setattr(nn.functional, "layer_norm", lambda x, *args: layer_norm(x.float(), *args))
    same(result, run("ported"))


@pytest.mark.parametrize("cuda", ["cuda", "cuda:0", "cuda:1", 0, torch.device("cuda"), torch.device("cuda", 0)])
def test_every_spelling_in_every_place(cuda, redirected, tmp_path):
    x = torch.ones(2)
    made = [
        x.to(cuda),
        x.to(cuda, torch.half, True),
        x.to(device=cuda, non_blocking=True),
        x.cuda(cuda, non_blocking=True),
        x.cuda().copy_(x, True),
        x.new_zeros(2, device=cuda),
        torch.ones_like(x, device=cuda),
        torch.tensor([1], device=cuda),
        torch.as_tensor(x, device=cuda),
        torch.arange(3, device=cuda),
        torch.hann_window(4, device=cuda),
        torch.rand(2, device=cuda, generator=torch.Generator(cuda)),
        nn.Linear(1, 1, device=cuda).weight,
        nn.Linear(1, 1).to(cuda).weight,
        nn.Linear(1, 1).cuda(cuda).weight,
        nn.Linear(1, 1, device="meta").to_empty(device=cuda).weight,
        load_file(save({"x": x}, tmp_path / "x.safetensors"), device=cuda if cuda == 0 else str(cuda))["x"],
    ]
    with torch.device(cuda):
        made.append(torch.ones(1))
    torch.set_default_device(cuda)
    made.append(torch.ones(1))
    assert {tensor.device for tensor in made} == {redirected} == {torch.device(cuda)}
    assert torch.ones(1, device="cpu", pin_memory=True).is_cpu
    assert x.to("meta").is_meta


def test_numbers_from_numpy_and_rare_statistics(redirected):
    assert torch.ones(2).to(numpy.int64(0)).sum() == 2
    assert torch.cuda.memory_stats()["num_alloc_retries"] == 0


def test_the_old_tensor_types(redirected):
    x = torch.ones(2)
    made = [torch.cuda.HalfTensor([1, 1]), x.type(torch.cuda.HalfTensor), x.type("torch.cuda.HalfTensor")]
    same(made, [x.to(redirected, torch.half)] * 3)
    assert isinstance(made[0], torch.cuda.HalfTensor)
    torch.set_default_tensor_type("torch.cuda.FloatTensor")
    assert torch.ones(1).device == redirected


@pytest.mark.parametrize("where", [None, "cuda:0", {"cuda:1": "cuda:0"}, lambda storage, _: storage.cuda(0)])
def test_loading_a_file_that_was_saved_on_cuda(where, redirected, monkeypatch):
    values, file = torch.arange(6.0, dtype=torch.float64)[1::2], io.BytesIO()
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:1")
        torch.save([values, values.half()], file)
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=where)
    assert [(each.device, each.tolist()) for each in loaded] == [(redirected, [1, 3, 5])] * 2


def test_autocast_is_on_and_says_so(redirected):
    class Double(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="cuda", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    x = torch.ones(2, 2).cuda()
    with torch.autocast("cuda"):
        assert (x @ x).dtype == torch.float16
        assert Double.apply(x.half()).dtype == torch.float32
        with torch.autocast(device_type="cuda", dtype=torch.bfloat16):
            assert (torch.is_autocast_enabled(), torch.get_autocast_dtype("cuda")) == (True, torch.bfloat16)
        with torch.autocast("cuda", enabled=False):
            assert ((x @ x).dtype, torch.is_autocast_enabled()) == (torch.float32, False)
    assert not torch.is_autocast_enabled()
    assert torch.amp.GradScaler("cuda").scale(x.sum()).item() == 4 * 2**16


def test_seeds_and_random_state(redirected):
    torch.cuda.manual_seed(5)
    state, first = torch.cuda.get_rng_state_all(), torch.rand(3, device="cuda")
    assert torch.cuda.initial_seed() == 5
    torch.cuda.seed()
    assert not torch.equal(torch.rand(3, device="cuda"), first)
    torch.cuda.set_rng_state_all(state)
    with torch.random.fork_rng(devices=[0], device_type="cuda"):
        torch.rand(3, device="cuda")
    same(torch.rand(3, device="cuda"), first)
    assert pickle.loads(pickle.dumps(torch.Generator("cuda").manual_seed(6))).initial_seed() == 6
    assert isinstance(torch.default_generator, torch.Generator)


def test_events_measure_time(redirected):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.device(0), torch.cuda.Stream() as stream, torch.cuda.nvtx.range("work"):
        stream.record_event(start)
        torch.ones(1).cuda().record_stream(stream)
        time.sleep(0.03)
        end.record()
    assert end.query() and isinstance(stream, torch.cuda.Stream)
    assert 10 < start.elapsed_time(end) < 10_000
    with pytest.raises(ValueError, match="enable_timing"):
        start.elapsed_time(torch.cuda.Event())


def test_memory_figures_are_the_targets(redirected):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    block = torch.ones(64 << 20, dtype=torch.uint8, device="cuda")
    assert torch.cuda.memory_allocated() - before == pytest.approx(block.nbytes, rel=0.2)
    del block
    assert torch.cuda.memory_stats()["allocated_bytes.all.peak"] == torch.cuda.max_memory_allocated() > before + 50e6
    free, total = torch.cuda.mem_get_info()
    assert 0 < free <= total == torch.cuda.get_device_properties("cuda").total_memory


def test_a_graph_replays_a_training_step_and_its_capture_changes_nothing(redirected):
    def step(model, x):
        loss = nn.functional.dropout(model(x.clone().t_())).square().mean()
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
        return loss

    model, twin, x = nn.Linear(4, 4).cuda(), nn.Linear(4, 4).cuda(), torch.zeros(4, 3, device="cuda")
    twin.load_state_dict(model.state_dict())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        loss = step(model, x)
    for seed in range(3):
        x.normal_()
        torch.manual_seed(seed)
        graph.replay()
        torch.manual_seed(seed)
        twin.zero_grad()
        same(loss, step(twin, x))
    same(model.weight, twin.weight)


@pytest.mark.parametrize("reentrant", [False, True])
def test_code_that_runs_during_backward(reentrant, redirected):
    x = torch.ones(2, device="cuda", requires_grad=True)
    x.register_hook(lambda grad: grad + torch.ones(2).cuda())
    checkpoint(lambda x: x * torch.full((2,), 3.0, device="cuda"), x, use_reentrant=reentrant).sum().backward()
    assert x.grad.tolist() == [4, 4]


def test_threads_are_covered_until_the_exit(device):
    def where():
        return torch.ones(1).to(torch.device("cuda")).device

    with ThreadPoolExecutor(1) as pool:
        with headrace.redirect_cuda(device):
            assert pool.submit(where).result() == device
        assert pool.submit(torch.device, "cuda").result().type == "cuda"


def test_it_nests_and_is_wholly_undone(device):
    def state():
        owners = torch, torch.cuda, torch.cuda.nvtx, torch.amp, torch.autograd, torch.serialization, torch._utils
        classes = torch.autocast, torch.GradScaler, torch.Tensor, torch.UntypedStorage, threading.Thread
        kept = [{name: value for name, value in vars(each).items() if callable(value)} for each in owners + classes]
        return kept, torch.overrides._get_current_function_mode_stack(), torch.cuda.is_available()

    before = state()
    with pytest.raises(KeyError), headrace.redirect_cuda(device):
        from torch.cuda import is_available

        with headrace.redirect_cuda("cpu"):
            assert torch.ones(1).cuda().is_cpu
        assert is_available() and torch.ones(1).cuda().device == device
        torch.set_default_device("cuda")
        raise KeyError
    assert state() == before
    assert is_available() == before[-1]


def test_redirects_of_two_threads_may_overlap(device):
    outer, available = headrace.redirect_cuda(device), torch.cuda.is_available
    with ThreadPoolExecutor(1) as pool:
        pool.submit(outer.__enter__).result()
        with headrace.redirect_cuda(device):
            pool.submit(outer.__exit__, None, None, None).result()
            assert torch.cuda.is_available() and torch.ones(1).cuda().device == device
    assert torch.cuda.is_available is available


def test_with_offload(redirected, tmp_path):
    plain, model, x = Net(), Net(), torch.randn(3, WIDTH, device="cuda")
    path = save(plain, tmp_path / "net.safetensors")
    handle = headrace.offload(model, checkpoint=path, device="cuda", ram="1.5MB", vram="1.5MB")
    with torch.no_grad():
        for _ in range(2):
            same(model.cuda().to("cuda:0")(x), plain.cuda()(x))
    assert handle.stats().bytes_read > path.stat().st_size


@pytest.mark.parametrize("spell", [str, torch.device])
def test_moves_across_the_bus_copy(spell, redirected):
    data, array = torch.ones(4), torch.ones(4).numpy()
    moved = [data[:2].cuda(), (data + 0).to(spell("cuda")), data.to(device=spell("cuda:0"))]
    moved += [data.to(moved[0].device), data.to(moved[0])]
    moved += [data.type(torch.cuda.FloatTensor), *(torch.as_tensor(x, device=spell("cuda")) for x in (data, array))]
    for x in moved:
        snapshots = [x.cpu(), x.detach().to(spell("cpu"))]
        x.zero_()
        assert all(each.all() for each in snapshots)
    assert data.all() and array.all()


def test_moves_within_one_side_do_not_copy(redirected):
    host, there = torch.ones(2), torch.ones(2, device="cuda")
    for x in (there, there[:1], host.cuda(), (there * 2).requires_grad_()):
        assert x.cuda() is x and x.to(torch.device("cuda")) is x and x.to(x.device) is x
    for x in (host, there.cpu()):
        assert x.cpu() is x and x.to("cpu") is x


@pytest.mark.parametrize(
    "move", [nn.Module.cuda, lambda model: model.to("cuda"), lambda model: model.to(torch.ones(1).cuda().device)]
)
def test_a_module_that_moves_keeps_its_parameters_and_leaves_snapshots_alone(move, redirected):
    model = move(nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(2)))[0]
    weight = model.weight
    snapshots = [weight.detach().cpu(), model.to("cpu").state_dict()["weight"]]
    address = move(model).weight.data_ptr()
    nn.init.zeros_(move(model).weight)
    assert model.weight is weight and weight.data_ptr() == address
    assert all(each.any() for each in snapshots)


def test_moving_an_offloaded_model_reads_nothing(redirected, tmp_path):
    model = Net()
    path = save(model, tmp_path / "net.safetensors")
    handle = headrace.offload(model, checkpoint=path, device="cuda", ram="1.5MB", vram="1.5MB")
    before = handle.stats().bytes_read, [type(each) for each in model.parameters()]
    model.cuda()
    assert (handle.stats().bytes_read, [type(each) for each in model.parameters()]) == before


def test_other_names_for_cudas_functions(redirected):
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    start.record()
    torch.Stream("cuda").record_event(end)
    assert start.elapsed_time(end) >= 0
    same(torch.cuda.random.get_rng_state(), torch.cuda.get_rng_state())
    assert torch.cuda.memory.max_memory_allocated() >= 0
