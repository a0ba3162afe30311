"""Where the systems differ. `make test-windows` runs these under Wine, and macOS is stood in for."""

import errno
import gc
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch
from helpers import open_files
from safetensors.torch import save_file

from headrace import HeadraceError
from headrace.backends import disk, fp8, host
from headrace.insight import speeds
from headrace.tensors.file import File, Range
from headrace.tensors.layout import PAGE
from headrace.tensors.mapping import map_source
from headrace.tensors.source import Stored
from headrace.tensors.spill import Spill
from headrace.transfer.reader import Reader


@pytest.mark.parametrize("mode", ["auto", "buffered"])
@pytest.mark.parametrize("in_place", [True, False])
def test_reads_from_two_threads(mode, in_place, tmp_path):
    data = os.urandom(9 * PAGE + 100)
    (tmp_path / "file").write_bytes(data)
    file, reader, reads = File(tmp_path / "file"), Reader(mode), []
    for start, end in [(0, PAGE), (5, 9), (PAGE - 1, 5 * PAGE + 1), (3 * PAGE + 7, len(data))] * 10:
        out, at = host.as_tensor(host.map_pages(11 * PAGE)), start % PAGE + (not in_place)
        reads.append((reader.read([(Range(file, start, end - start), at)], out), out, bytes(at) + data[start:end]))
    for jobs, out, expected in reads:
        for job in jobs:
            job.wait()
        assert out.numpy().tobytes() == expected.ljust(11 * PAGE, b"\0")
    reader.stop()


@pytest.mark.parametrize("loaded", [False, True])
def test_no_file_is_open_after_remove(loaded, twins):
    gc.collect()
    before, pair = open_files(), twins(loaded=loaded)
    pair.agree()
    assert open_files() > before
    pair.handle.remove()
    assert open_files() == before
    pair.agree()


def test_a_spill_file_goes_away_after_a_kill(tmp_path):
    code = (
        "import sys, torch; from headrace.tensors.spill import Spill;"
        "kept = Spill(sys.argv[1]).write([torch.ones(9999, dtype=torch.uint8)]); print(kept.nbytes); input()"
    )
    command = [sys.executable, "-u", "-c", code, tmp_path]
    with psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert int(process.stdout.readline()) == 9999
        writers = [*process.children(), process]  # On Windows, a virtual environment's Python is a launcher.
        for each in writers:
            each.kill()
        psutil.wait_procs(writers)
    assert os.listdir(tmp_path) == []


@pytest.mark.skipif(sys.platform == "win32", reason="the stand-in makes Unix's calls")
def test_macos_asks_for_uncached_reads(twins, monkeypatch):
    fcntl = SimpleNamespace(F_NOCACHE=48, fcntl=Mock())
    monkeypatch.setattr(disk, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "fcntl", fcntl)
    twins(reader="direct").agree()
    assert fcntl.fcntl.call_args.args[1:] == (48, 1)


def test_no_read_is_longer_than_macos_allows(tmp_path, monkeypatch):
    def limited(fd, buffers, offset, read=disk.read_at):
        if sum(map(len, buffers)) > disk.MOST_AT_ONCE:
            raise OSError(errno.EINVAL, "Invalid argument")
        return read(fd, buffers, offset)

    assert disk.MOST_AT_ONCE < 2**31
    monkeypatch.setattr(disk, "MOST_AT_ONCE", 1000)
    monkeypatch.setattr(disk, "read_at", limited)
    (tmp_path / "file").write_bytes(data := os.urandom(4321))
    assert File(tmp_path / "file").read(7, 4000) == data[7:4007]


def test_more_shards_than_macos_has_descriptors(tmp_path):
    resource = pytest.importorskip("resource")
    (tmp_path / "file").write_bytes(b"weights")
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    try:
        files = [File(tmp_path / "file") for _ in range(400)]
        assert all(file.read(0, 7) == b"weights" for file in files)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


def test_a_folder_that_refuses_is_asked_once(tmp_path, monkeypatch):
    refusal = Mock(side_effect=PermissionError(errno.EACCES, "Permission denied"))
    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refusal)
        patch.setattr(os, "mkdir", refusal)
        with pytest.raises(HeadraceError, match=r"Permission denied.*spill_dir"):
            Spill(tmp_path).write([torch.ones(9, dtype=torch.uint8)])
        with pytest.raises(PermissionError), speeds.files_to_time(tmp_path):
            pass
    assert refusal.call_count <= 4  # Linux has two kinds of temporary file.


def test_a_sparse_file_reads_as_zeros(tmp_path):
    disk.write_sparse(tmp_path / "file", b"start", 3 * PAGE)
    assert (tmp_path / "file").read_bytes() == b"start" + bytes(3 * PAGE)


def test_more_than_can_be_mapped_is_a_memory_error():
    with pytest.raises(MemoryError, match=f"allocate {1 << 50} bytes"):
        host.map_pages(1 << 50)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a limit on the address space")
def test_a_file_that_cannot_be_mapped_is_a_memory_error(tmp_path):
    import resource

    disk.write_sparse(tmp_path / "file", b"", 1 << 40)
    source = Stored([Range(File(tmp_path / "file"), 0, PAGE)])
    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (1 << 40, before[1]))
    try:
        with pytest.raises(MemoryError, match=f"allocate {1 << 40} bytes"):
            map_source(source, Spill(tmp_path))
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def test_saving_over_the_source_twice_leaves_one_file(twins, tmp_path):
    pair = twins(budget="min")
    for _ in range(2):
        save_file(pair.model.state_dict(), pair.path)
        pair.agree()
    path = pair.path
    del pair
    gc.collect()
    assert list(tmp_path.glob("*.*")) == [path]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_all_fp8_codes(name, dtype, device, monkeypatch):
    monkeypatch.setattr(fp8, "PIECE", 100)
    codes = torch.arange(256, dtype=torch.uint8).view(8, 32).t()
    values = fp8.decode(codes.to(device), getattr(torch, name), dtype)
    expected = codes.view(getattr(torch, name)).to(dtype)
    torch.testing.assert_close(values.cpu(), expected, rtol=0, atol=0, equal_nan=True, check_stride=True)
    assert torch.equal(values.cpu().signbit(), expected.signbit())
