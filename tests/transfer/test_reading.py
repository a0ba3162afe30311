"""The disk reader, and how much RAM is free."""

import errno
import mmap
import os
import random
import subprocess
import sys
import time
from weakref import WeakSet

import psutil
import pytest
import torch
from helpers import open_files
from hypothesis import given
from hypothesis import strategies as st

from headrace import CheckpointError
from headrace.backends import disk, host
from headrace.insight import speeds
from headrace.tensors.file import File, Range
from headrace.transfer import reader

CONTENT = random.Random(0).randbytes(50_001)
GB = 10**9


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("reading") / "bytes"
    path.write_bytes(CONTENT)
    return path


def read(path, mode, offset=100, nbytes=30_000, at=100):
    out, each = torch.frombuffer(mmap.mmap(-1, 60_000), dtype=torch.uint8), reader.Reader(mode)
    try:
        for job in each.read([(Range(File(path), offset, nbytes), at)], out):
            job.wait()
    finally:
        each.stop()
    assert bytes(out.numpy()) == (bytes(at) + CONTENT[offset : offset + nbytes]).ljust(60_000, b"\0")


@given(
    st.sampled_from(["auto", "buffered"]),
    st.integers(0, 50_000),
    st.integers(1, 50_001),
    st.none() | st.integers(0, 8192),
)
def test_any_range_lands_anywhere_and_touches_nothing_else(path, mode, offset, nbytes, at):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "PIECE", 16384)
        patch.setattr(reader, "BOUNCE", 8192)
        read(path, mode, offset, min(nbytes, len(CONTENT) - offset), offset % 4096 if at is None else at)


@pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="it imitates Linux's file systems")
@pytest.mark.parametrize("fault", ["refuses to open", "refuses to read", "reads little"])
def test_file_systems_that_do_not_play_along(path, monkeypatch, fault):
    import fcntl

    real_open, real_read = os.open, os.preadv

    def refusing_open(name, flags, *args, **kwargs):
        if flags & os.O_DIRECT and fault == "refuses to open":
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_open(name, flags, *args, **kwargs)

    def odd_read(fd, buffers, offset):
        if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_DIRECT and fault == "refuses to read":
            raise OSError(errno.EINVAL, "Invalid argument")
        return real_read(fd, [buffers[0][:4096]], offset)

    monkeypatch.setattr(os, "open", refusing_open)
    monkeypatch.setattr(os, "preadv", odd_read)
    read(path, "auto")
    if fault != "reads little":
        with pytest.raises(CheckpointError, match="refuses direct reads"):
            read(path, "direct")


def test_many_short_ranges_of_many_files_take_few_jobs_and_one_descriptor_a_file(path):
    before, files = open_files(), [File(path) for _ in range(3)]
    reads = [(Range(files[at // 20], 701 * at, 500), 500 * at) for at in range(60)]
    out, threads = torch.zeros(30_000, dtype=torch.uint8), reader.Reader("auto")
    jobs = threads.read(reads, out)
    for job in jobs:
        job.wait()
    threads.stop()
    assert bytes(out.numpy()) == b"".join(CONTENT[701 * at :][:500] for at in range(60))
    assert len(jobs) <= 6 and open_files() <= before + 3


V1, V2 = "sys/fs/cgroup/memory", "sys/fs/cgroup"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, (20, 32)),
        ({"proc/self/cgroup": "0::/", f"{V2}/memory.max": "max"}, (20, 32)),
        (
            {
                "proc/self/cgroup": "0::/a/b",
                f"{V2}/a/memory.max": 8 * GB,
                f"{V2}/a/memory.current": 6 * GB,
                f"{V2}/a/memory.stat": f"anon 5\nactive_file {GB}\ninactive_file {2 * GB}",
                f"{V2}/a/b/memory.max": 16 * GB,
            },
            (5, 8),
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/x\n4:memory:/docker/abc",
                f"{V1}/memory.limit_in_bytes": 4 * GB,
                f"{V1}/memory.usage_in_bytes": 3 * GB,
                f"{V1}/memory.stat": f"total_inactive_file {GB}",
            },
            (2, 4),
        ),
        ({"proc/self/cgroup": "4:memory:/", f"{V1}/memory.limit_in_bytes": 2**63 - 4096}, (20, 32)),
    ],
)
def test_cgroup_limits_count(tmp_path, monkeypatch, files, expected):
    system = psutil.virtual_memory()._replace(available=20 * GB, total=32 * GB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: system)
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host.memory(tmp_path) == (expected[0] * GB, expected[1] * GB)


def test_auto_follows_what_is_free(twins, monkeypatch):
    monkeypatch.setattr("headrace.runtime.policy.budgets._all", WeakSet())  # Earlier tests' models would take shares.
    monkeypatch.setattr(host, "memory", lambda: (2_000_000, 4_000_000))
    pair = twins(budget="auto")
    assert pair.handle.plan.budgets["ram"] == 1_600_000
    assert twins(ram="25%").handle.plan.budgets["ram"] == 1_000_000
    assert twins(ram="auto", headroom="1.9MB").handle.plan.budgets["ram"] < 1_000_000


@pytest.mark.skipif(not hasattr(os, "RWF_NOWAIT"), reason="only Linux tells what is cached")
@pytest.mark.parametrize("cached", [False, True])
def test_a_slow_disk_is_spared_what_the_page_cache_has(tmp_path, monkeypatch, cached):
    (path := tmp_path / "bytes").write_bytes(content := random.Random(0).randbytes(32 << 20))
    file, each, direct = File(path), reader.Reader("auto"), []
    os.fsync(file.fd)
    if not cached:
        os.posix_fadvise(file.fd, 0, 0, os.POSIX_FADV_DONTNEED)
    if not speeds.allows_direct_reads(file) or disk.is_cached(file.fd, 1 << 20) != cached:
        pytest.skip("this file system has no cache to pass by")

    def slow(fd, buffers, offset, read_at=disk.read_at):
        direct.append(fd != file.fd)
        time.sleep(0.02 * direct[-1])
        return read_at(fd, buffers, offset)

    monkeypatch.setattr(disk, "read_at", slow)
    out = host.as_tensor(host.map_pages(32 << 20))
    for at in range(0, 32 << 20, 4 << 20):
        each.read([(Range(file, at, 4 << 20), at)], out)[0].wait()
    each.stop()
    assert bytes(out.numpy()) == content
    assert direct == [True] * 4 + [not cached] * 4


def test_ranks_on_one_host_divide_what_is_free(twins, monkeypatch):
    monkeypatch.setattr("headrace.runtime.policy.budgets._all", WeakSet())  # Earlier tests' models would take shares.
    pair = twins(budget="auto", headroom=0)
    budgets = pair.handle._engine.governor.budgets
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    for taken in (0, 3 * GB):  # The last to load gets as much as the first.
        monkeypatch.setattr(host, "memory", lambda taken=taken: (4 * GB - taken, 8 * GB))
        monkeypatch.setattr(host, "held_by_other_ranks", lambda own, taken=taken: taken)
        assert budgets.room({})["ram"] == pytest.approx(GB, rel=0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on how Linux counts memory")
def test_a_rank_sees_what_its_siblings_hold():
    child = "import sys; from headrace.backends import host; held = b'x' * {}; print(flush=True); input()\n"
    child += "print(host.held_by_other_ranks(len(held)), flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {**os.environ, "LOCAL_WORLD_SIZE": "2"}}
    ranks = [subprocess.Popen([sys.executable, "-c", child.format(size)], **pipes) for size in (GB // 10, GB // 2)]
    for rank in ranks:
        rank.stdout.readline()
    os.write(ranks[0].stdin.fileno(), b"\n")
    seen = int(ranks[0].stdout.readline())
    for rank in ranks:
        rank.communicate(b"\n\n")
    assert seen == pytest.approx(GB // 2, rel=0.1)
