"""What a step cache skips is not read."""

from itertools import islice

import pytest
import torch
from helpers import size_of

from headrace.planning.order import FORK_WINDOW, Order

tiny = pytest.importorskip("tiny_pipelines")
step_caches = pytest.importorskip("benchmarks.step_caches")


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    torch.manual_seed(0)
    model, folder = tiny.wan_denoiser(144, layers=24), tmp_path_factory.mktemp("wan")
    model.save_pretrained(folder)
    budget = size_of(model) // 2
    return folder, budget, step_caches.read_without_a_cache(folder, budget)


@pytest.mark.parametrize("cache", ["FirstBlockCache", "MagCache", "TaylorSeer, lite"])
def test_reads_fall_with_the_steps_that_are_skipped(wan, cache):
    folder, budget, uncached = wan
    reads = step_caches.measure(folder, budget, cache, 20, uncached, torch.float32)
    assert reads.identical and reads.needed < 0.2
    assert reads.read <= step_caches.SLACK * reads.needed


def forecast_after(*passes):
    """The next four blocks, once a further pass has begun with block 0."""
    order = Order(range(7))
    for blocks in (*passes, [0]):
        order.begin_pass()
        for block in blocks:
            order.see(block)
    return list(islice(order.upcoming(), 4))


def test_prefetching_waits_where_a_cache_decides_and_only_while_it_does():
    full, skipped, decoder = [0, 1, 2, 3, 4], [0, 1], [5, 6]
    cached = [full, full, skipped, full, full, full, full, skipped, full]
    assert forecast_after(*cached) == [1, None, None, None]
    assert forecast_after(*cached, *[full] * FORK_WINDOW) == [1, 2, 3, 4]
    prompts = [blocks for steps in (5, 7, 6, 9) for blocks in (*[full] * steps, decoder)]
    assert None not in forecast_after(*prompts, full)
