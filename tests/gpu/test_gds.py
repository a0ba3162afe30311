"""GPUDirect Storage. On a GPU these are skipped where cuFile refuses the temporary folder."""

import os
import sys

import pytest
import simgpu
import torch
from helpers import LAYER, Net, Twins

import headrace

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="cuFile needs Linux")


@pytest.fixture
def straight(device, tmp_path):
    def make(**options):
        try:
            return Twins(device, tmp_path, lambda: Net(16), reader="gds", **options)
        except headrace.OptionError as error:
            if device.type != "cuda" or "cuFile" not in str(error):
                raise
            pytest.skip(str(error))

    return make


@pytest.mark.parametrize("budget", ["min", 0.3, 2.0])
def test_weights_go_from_disk_to_the_device_without_ram(straight, budget):
    pair = straight(budget=budget, ram=0)
    pair.agree(times=4)
    stats = pair.handle.stats()
    assert stats.peak_ram_bytes == 0
    assert stats.bytes_read == stats.bytes_to_device >= 33 * LAYER + 3 * pair.handle.plan.disk_bytes_per_pass
    pair.within_budget()


def test_ram_still_holds_what_it_can_and_edits_and_casts_last(straight):
    pair = straight(budget=0.3, dtype=torch.float16)
    pair.plain.half()
    with torch.no_grad():
        for model in pair:
            for layer in model.layers:
                layer.up.weight.mul_(0.5)
    pair.agree(pair.x.half(), times=3)
    assert pair.handle.stats().ram_bytes >= 9 * LAYER
    pair.within_budget()


def test_a_truncated_file_is_an_error(straight):
    pair = straight(ram=0)
    pair.agree()
    os.truncate(pair.path, 4096)
    with pytest.raises(headrace.CheckpointError, match="was changed"):
        pair.agree()


def test_a_short_read_is_caught_even_over_the_same_bytes(sim, straight):
    pair = straight(budget="min")
    pair.agree()
    assert simgpu.ledger.from_files >= 66 * LAYER
    simgpu.ledger.most_read = LAYER - 1
    with pytest.raises(headrace.CheckpointError, match="came back short"):
        pair.agree()
    simgpu.ledger.most_read = None
    pair.agree()


def test_a_file_that_cufile_refuses_leaves_the_model_as_it_was(device, tmp_path, monkeypatch):
    def refuse(*_):
        raise RuntimeError("cuFileHandleRegister failed: internal error")

    pair = Twins(device, tmp_path)
    monkeypatch.setattr(torch.get_device_module(device).gds, "GdsFile", refuse)
    with pytest.raises(headrace.OptionError, match=r"safetensors \(cuFileHandleRegister failed.*reader='auto'"):
        headrace.offload(pair.model, device=device, reader="gds")
    pair.agree()


def test_it_needs_cuda():
    with pytest.raises(headrace.OptionError, match="needs Linux and a CUDA device, not cpu"):
        headrace.offload(Net(), device="cpu", reader="gds")
