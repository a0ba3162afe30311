"""The file paths of macOS and Windows, as far as another system can run them."""

import ctypes
import errno
import importlib
import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import Mock

import psutil
import pytest
import torch

from headrace import backends
from headrace.backends import disk, fp8, host
from headrace.tensors.file import File, Range
from headrace.tensors.layout import PAGE
from headrace.transfer.reader import Reader


@pytest.fixture
def without_preadv(monkeypatch):
    for name in ("preadv", "pwrite"):
        monkeypatch.delattr(os, name, raising=False)


@pytest.mark.parametrize("mode", ["auto", "buffered"])
@pytest.mark.parametrize("in_place", [True, False])
def test_reads_from_two_threads_without_preadv(mode, in_place, without_preadv, tmp_path):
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
def test_streaming_without_preadv_and_no_file_open_after_remove(loaded, without_preadv, twins, tmp_path):
    def open_here():
        return [file.path for file in psutil.Process().open_files() if tmp_path.name in file.path]

    pair = twins(loaded=loaded)
    pair.agree()
    assert loaded or open_here()
    pair.handle.remove()
    assert open_here() == []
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


def test_macos_asks_for_uncached_reads(twins, monkeypatch):
    fcntl = SimpleNamespace(F_NOCACHE=48, fcntl=Mock())
    monkeypatch.setattr(disk, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setitem(sys.modules, "fcntl", fcntl)
    twins(reader="direct").agree()
    assert fcntl.fcntl.call_args.args[1:] == (48, 1)


@pytest.mark.skipif(sys.platform == "win32", reason="there every test makes the real calls")
def test_windows_shares_deletion_and_asks_for_no_buffering(twins, monkeypatch):
    kernel32 = Mock()
    kernel32.CreateFileW.side_effect = lambda path, *rest: os.open(path, os.O_RDONLY)
    kernel32.ReOpenFile.side_effect = lambda handle, *rest: os.dup(handle)
    msvcrt = SimpleNamespace(get_osfhandle=int, open_osfhandle=lambda handle, flags: handle)
    for owner, name, value in [
        (ctypes, "WinDLL", lambda *args, **kwargs: kernel32),
        (ctypes, "WinError", lambda code: OSError(errno.EACCES, f"error {code}")),
        (ctypes, "get_last_error", lambda: 32),
        (os, "O_NOINHERIT", 0x80),
        (disk, "sys", SimpleNamespace(platform="win32")),
        (backends, "windows", None),
    ]:
        monkeypatch.setattr(owner, name, value, raising=False)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "msvcrt", msvcrt)
        patch.setattr(sys, "platform", "win32")
        importlib.import_module("headrace.backends.windows")
        del sys.modules["headrace.backends.windows"]

    pair = twins(reader="direct")
    pair.agree()
    assert kernel32.CreateFileW.call_args.args[1:3] == (0x80000000, 1 | 4)
    assert kernel32.ReOpenFile.call_args.args[1:] == (0x80000000, 1 | 2 | 4, 0x20000000)
    kernel32.CreateFileW.side_effect = lambda *args: ctypes.c_void_p(-1).value
    with pytest.raises(Exception, match=r"safetensors: cannot be opened \(error 32\)"):
        File(pair.path)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz"])
def test_all_fp8_codes(name, dtype, device, monkeypatch):
    monkeypatch.setattr(fp8, "PIECE", 100)
    codes = torch.arange(256, dtype=torch.uint8).view(8, 32).t()
    values = fp8.decode(codes.to(device), getattr(torch, name), dtype)
    expected = codes.view(getattr(torch, name)).to(dtype)
    torch.testing.assert_close(values.cpu(), expected, rtol=0, atol=0, equal_nan=True, check_stride=True)
    assert torch.equal(values.cpu().signbit(), expected.signbit())
