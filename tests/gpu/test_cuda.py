"""What only a real GPU can show: delays, its allocator, its compilers and its kernels."""

import pytest
import torch
from helpers import LAYER, WIDTH, Layer, Net, same, save
from runtime.test_compile import compile_in_place
from torch import nn

import headrace
from headrace.backends import CudaBackend

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs CUDA")

DELAY = 2_000_000
"""In cycles: about a millisecond, in which the host queues several blocks."""
MIB = 1 << 20


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("slow", ["computation", "copies"])
@pytest.mark.parametrize("budget", ["min", 0.3])
def test_no_delay_changes_a_result(twins, monkeypatch, slow, budget):
    class Slow(Layer):
        def forward(self, x):
            torch.cuda._sleep(DELAY * (slow == "computation"))
            return super().forward(x)

    def slow_copy(backend, pairs, after, copy=CudaBackend.copy):
        with torch.cuda.stream(backend._copies):
            torch.cuda._sleep(DELAY * (slow == "copies"))
        return copy(backend, pairs, after)

    monkeypatch.setattr(CudaBackend, "copy", slow_copy)
    pair = twins(lambda: Net(16, Slow), budget=budget)
    with torch.no_grad():
        results = [pair.model(pair.x) for _ in range(6)]
        same(results, [pair.plain(pair.x)] * 6)


def test_a_model_may_run_on_a_stream_of_the_users(twins):
    pair = twins(lambda: Net(16), budget=0.3)
    with torch.no_grad():
        expected, results = pair.plain(pair.x), []
        torch.cuda.synchronize()
        for stream in [torch.cuda.Stream(), torch.cuda.Stream()] * 3:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(10 * DELAY)
                results.append(pair.model(pair.x))
    torch.cuda.synchronize()
    same(results, [expected] * 6)


@pytest.mark.parametrize("vram", ["auto", 480 * MIB])
def test_weights_give_way_when_the_allocator_runs_out(device, vram):
    class Hungry(nn.Linear):
        def forward(self, x):
            torch.empty(len(x) * 10 * MIB, dtype=torch.uint8, device=x.device)
            return super().forward(x)

    model = nn.Sequential(*(Hungry(2048, 2048) for _ in range(40))).to(device).requires_grad_(False).eval()
    inputs = [torch.randn(rows, 2048, device=device) for rows in (1, 1, 30, 30, 1)]
    expected = [model(x) for x in inputs]
    model.cpu()
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info(device)[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 520 * MIB) / total)
    try:
        handle = headrace.offload(model, vram=vram, headroom=0)
        held = []
        for x, wanted in zip(inputs, expected, strict=True):
            same(model(x), wanted)
            held.append(handle.stats().vram_bytes)
        assert held[1] > 350 * MIB and held[3] < 220 * MIB
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("budget", [0.4, 1.0])
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_blocks(twins, mode, budget):
    pair = twins(budget=budget)
    for model in pair:
        compile_in_place(model, mode=mode)
    with torch.no_grad():
        for _ in range(5):
            x = torch.randn(3, WIDTH, device=pair.device)
            results = []
            for model in pair:
                torch.compiler.cudagraph_mark_step_begin()
                results.append(model(x).clone())
            torch.testing.assert_close(*results)


@pytest.mark.parametrize("budget", [0.4, 1.0])
def test_a_captured_graph_is_right_or_refused(twins, budget):
    pair, graph = twins(budget=budget), torch.cuda.CUDAGraph()
    pair.agree(times=3)
    with torch.no_grad():
        try:
            with torch.cuda.graph(graph):
                result = pair.model(pair.x)
        except headrace.HeadraceError as error:
            assert budget < 1 and "CUDA graph" in str(error)
        else:
            for _ in range(3):
                pair.x.normal_()
                graph.replay()
                same(result, pair.plain(pair.x))
    pair.agree()


@pytest.mark.parametrize("vram", ["min", "auto"])
def test_generating_with_a_static_cache(device, tmp_path, vram):
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=512, hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=4
    )
    plain = LlamaForCausalLM(config).eval()
    plain.save_pretrained(tmp_path)
    model, ids = headrace.from_pretrained(tmp_path, vram=vram), torch.arange(3, 11, device=device)[None]
    settings = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False}
    expected = plain.to(device).generate(ids, **settings)
    for _ in range(2):
        same(model.generate(ids, cache_implementation="static", **settings), expected)


def test_a_dtensor_streams_on_a_mesh_of_one_gpu(device, tmp_path):
    from torch.distributed import tensor
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plain, x = Net(), torch.randn(3, WIDTH, device=device)
    torch.distributed.init_process_group("nccl", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        with headrace.empty_weights():
            model = Net()
        styles = {"layers.*.up": ColwiseParallel(), "layers.*.down": RowwiseParallel()}
        parallelize_module(model, tensor.init_device_mesh("cuda", (1,)), styles)
        handle = headrace.offload(model, checkpoint=save(plain, tmp_path / "net"), vram=6 * LAYER, ram=6 * LAYER)
        with torch.no_grad():
            torch.testing.assert_close([model(x), model(x)], [plain.to(device)(x)] * 2)
        assert handle.stats().bytes_to_device > 24 * LAYER >= 4 * handle.stats().peak_vram_bytes
    finally:
        torch.distributed.destroy_process_group()
