"""Interruptions, errors, threads, forks, changing files, and what is left behind."""

import copy
import errno
import gc
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from helpers import LAYER, Net, budgets, open_files, same, save

import headrace
from headrace.backends import disk
from headrace.tensors import mapping


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_after_an_error_in_any_block_the_next_call_is_right(twins, error):
    def fail(*_):
        raise error

    pair = twins()
    parameters = list(pair.model.parameters())
    for module in pair.model.modules():
        if not isinstance(module, torch.nn.ModuleList):
            hook = module.register_forward_hook(fail)
            with pytest.raises(error), torch.no_grad():
                pair.model(pair.x)
            hook.remove()
            assert all(ours is now for ours, now in zip(parameters, pair.model.parameters(), strict=True))
            pair.agree(times=1)
    pair.within_budget()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_moment(twins):
    pair, chance = twins(), random.Random(0)
    pair.agree()
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    interrupted = 0
    try:
        for attempt in range(60):
            try:
                signal.setitimer(signal.ITIMER_VIRTUAL, chance.uniform(0.0001, 0.004))
                with torch.no_grad():
                    for _ in range(30):
                        pair.model(pair.x)
                        if attempt % 3 == 0:
                            pair.handle.resize(ram=pair.budget - chance.randrange(200_000))
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
            torch.set_grad_enabled(True)
            with ThreadPoolExecutor(1) as other_thread:
                other_thread.submit(pair.agree, times=1).result(timeout=30)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert interrupted > 30
    pair.agree_on_state()


def test_ctrl_c_as_any_function_begins_leaves_torch_as_it_was(twins, device):
    """A guard that is destroyed late restores the dispatch keys of the inside of an operator."""
    if device.type == "sim":
        pytest.skip("the simulated GPU runs Python where torch's C++ allows no exception")
    pair = twins(lambda: Net(depth=1), budget="min")
    weight, before = pair.model.head.weight, torch._C._dispatch_tls_local_exclude_set()

    def interrupt(frame, event, _):
        if event == "call" and next(countdown) == 0:
            raise KeyboardInterrupt

    for calls in itertools.count():
        countdown = itertools.count(calls, -1)
        try:
            sys.setprofile(interrupt)
            weight.t()
            sys.setprofile(None)
            break
        except KeyboardInterrupt:
            pass
        assert torch._C._dispatch_tls_local_exclude_set() == before
    assert calls > 5
    pair.agree()


def test_a_read_error_names_the_file_and_passes(twins, monkeypatch):
    def broken(*_):
        raise OSError(errno.EIO, "Input/output error")

    pair = twins(budget="min")
    pair.agree()
    with monkeypatch.context() as patch:
        patch.setattr(disk, "read_at", broken)
        with pytest.raises(headrace.CheckpointError, match=f"{pair.path.name}.*Input/output"):
            pair.agree()
    pair.agree()


def test_a_full_disk_loses_no_edit(twins, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    pair = twins(budget="min")
    for model in pair:
        model.layers[3].up.weight.data.mul_(2)
    with monkeypatch.context() as patch:
        patch.setattr(disk, "write_at", full)
        with pytest.raises(headrace.HeadraceError, match=r"No space.*spill_dir"):
            pair.agree()
    pair.agree()


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_an_offload_that_meets_a_full_disk_leaves_the_model_as_it_was(device, monkeypatch, dtype):
    def nearly_full(fd, data, offset, write=disk.write_at):
        if offset > 3 * LAYER:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(fd, data, offset)

    plain = Net()
    model = copy.deepcopy(plain)
    monkeypatch.setattr(disk, "write_at", nearly_full)
    with pytest.raises(headrace.HeadraceError, match="No space"):
        headrace.offload(model, dtype=dtype, **budgets(device, "min"))
    assert headrace.handle(model) is None
    same(dict(model.state_dict()), dict(plain.state_dict()))


@pytest.mark.parametrize("change", ["overwrite", "truncate"])
def test_a_file_that_changes_is_an_error_that_names_it(twins, change):
    pair = twins(budget="min")
    pair.agree()
    other = save(Net(), pair.path.with_name("other")).read_bytes()
    with pair.path.open("r+b") as file:
        file.write(other) if change == "overwrite" else file.truncate(5000)
    for use in (pair.agree, lambda: pair.model.layers[4].up.weight.sum(), lambda: pair.model.head.weight.data_ptr()):
        with pytest.raises(headrace.CheckpointError, match=f"{pair.path.name}.*changed"):
            use()


@pytest.mark.parametrize("change", ["replace", "delete"])
def test_a_file_that_is_replaced_or_deleted_keeps_giving_the_old_weights(twins, change):
    pair = twins(budget="min")
    if change == "replace" and sys.platform == "win32":
        with pytest.raises(PermissionError):
            os.replace(save(Net(), pair.path.with_name("other")), pair.path)
    elif change == "replace":
        os.replace(save(Net(), pair.path.with_name("other")), pair.path)
    else:
        pair.path.unlink()
    pair.agree()


def _through_open(state, path):
    with open(path, "wb") as file:
        torch.save(state, file)


SAVES = {
    "torch.save": torch.save,
    "legacy": lambda state, path: torch.save(state, path, _use_new_zipfile_serialization=False),
    "open": _through_open,
    "copy": lambda state, path: (torch.save(state, f"{path}.new"), shutil.copyfile(f"{path}.new", path)),
}


@pytest.mark.parametrize("how", SAVES)
def test_saving_over_the_source_keeps_the_model_and_the_permissions(twins, how):
    pair = twins(budget="min")
    pair.path.chmod(0o600)
    mode = pair.path.stat().st_mode
    SAVES[how](pair.model.state_dict(), pair.path)
    with pair.path.open("rb") as file:
        same(dict(torch.load(file, map_location="cpu")), {k: v.cpu() for k, v in pair.plain.state_dict().items()})
    assert pair.path.stat().st_mode == mode
    pair.agree()
    folder = pair.path.parent
    del pair
    gc.collect()
    assert not list(folder.glob(".headrace-*"))


@pytest.mark.skipif(os.open not in os.supports_dir_fd, reason="it needs dir_fd")
def test_writing_the_same_name_in_another_folder_does_not_lose_the_source(twins, tmp_path, monkeypatch):
    pair = twins(budget="min")
    path, before = pair.path, pair.path.read_bytes()
    (tmp_path / "other").mkdir()
    monkeypatch.chdir(path.parent)
    os.close(os.open(path.name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, dir_fd=(other := os.open("other", os.O_RDONLY))))
    os.close(other)
    pair.agree()
    del pair
    gc.collect()
    assert path.read_bytes() == before


def test_a_failed_save_does_not_undo_an_earlier_one(twins):
    pair = twins(budget="min")
    pair.path.write_bytes(b"newer")
    with pytest.raises(TypeError, match="pickle"), pair.path.open("ab") as file:
        torch.save(threading.Lock(), file)
    assert pair.path.read_bytes().startswith(b"newer")
    pair.agree()


def test_no_thread_sweeps_once_addresses_are_taken_back(twins):
    pair, before = twins(), set(mapping._lent)
    assert all(parameter.data_ptr() for parameter in pair.model.parameters())
    assert set(mapping._lent) - before
    pair.agree()
    assert not set(mapping._lent) - before
    for thread in () if before else list(mapping._sweepers):
        thread.join(timeout=60)
        assert not thread.is_alive()


@pytest.mark.parametrize("how", ["torch.save", "legacy", "open"])
def test_saving_over_the_source_leaves_the_old_file_if_it_fails(twins, how):
    pair = twins(budget="min")
    before, names = pair.path.read_bytes(), os.listdir(pair.path.parent)
    with pytest.raises(TypeError, match="pickle"):
        SAVES[how]({**pair.model.state_dict(), "lock": threading.Lock()}, pair.path)
    assert (pair.path.read_bytes(), os.listdir(pair.path.parent)) == (before, names)
    pair.agree()


@pytest.mark.parametrize("part", [False, True])
def test_calls_from_several_threads(twins, part):
    pair = twins()
    model, plain = (each.layers[2] if part else each for each in pair)
    inputs = [pair.x * scale for scale in range(1, 25)]
    expected = [plain(x) for x in inputs]

    def call(at):
        with (torch.no_grad, torch.inference_mode, torch.enable_grad)[at % 3]():
            same(pair.model.layers[at % 8].up.weight.sum(), pair.plain.layers[at % 8].up.weight.sum())
            return model(inputs[at])

    with ThreadPoolExecutor(4) as pool:
        same(list(pool.map(call, range(24))), expected)


def test_a_model_that_calls_its_blocks_from_its_own_threads(twins):
    class Parallel(Net):
        def forward(self, x):
            with ThreadPoolExecutor(2) as pool:
                return sum(pool.map(torch.no_grad()(lambda layer: layer(x)), self.layers))

    twins(Parallel).agree()


def test_a_forked_child_does_not_hang(twins, device):
    if device.type != "cpu":
        pytest.skip("a GPU cannot be used after a fork")
    pair = twins(loaded=True)
    pair.agree()
    if (child := os.fork()) == 0:
        try:
            signal.alarm(60)
            torch.set_num_threads(1)
            for model in pair:
                model.layers[1].up.weight.data.mul_(3)
            pair.agree()
            del pair
            os._exit(0)
        finally:
            os._exit(1)
    for model in pair:
        model.layers[1].up.weight.data.mul_(5)
    pair.agree()
    assert os.waitpid(child, 0)[1] == 0
    pair.agree()


@pytest.mark.parametrize("loaded", [False, True])
def test_deleting_the_model_frees_memory_threads_and_files(twins, loaded):
    twins(loaded=loaded).agree()
    gc.collect()
    threads, files = threading.active_count(), open_files()
    pair = twins(loaded=loaded)
    pair.agree()
    assert threading.active_count() > threads
    model = weakref.ref(pair.model)
    gc.disable()
    try:
        del pair.model
        assert model() is None
        assert (threading.active_count(), open_files()) == (threads, files)
        stats = pair.handle.stats()
        assert (stats.ram_bytes, stats.vram_bytes) == (0, 0)
    finally:
        gc.enable()


def test_a_process_ends_cleanly_with_reads_under_way():
    code = """
import torch, headrace
net = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(16)))
headrace.offload(net, ram="6MB", device="cpu")
net(torch.ones(512))
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, "")


def test_resizing_from_another_thread_during_calls(twins):
    pair = twins()
    with ThreadPoolExecutor(1) as pool:
        resizing = pool.submit(lambda: [pair.handle.resize(ram=pair.budget * (1 + at % 2)) for at in range(30)])
        while not resizing.done():
            same(pair.model.layers[2](pair.x), pair.plain.layers[2](pair.x))
            pair.agree(times=1)
        resizing.result()
