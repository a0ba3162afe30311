"""Looks at the machine, says what would slow a model down and how to mend it, and tries the engine on it."""

import copy
import platform
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import cast

import psutil
import torch
from torch import nn

from headrace.backends import GPUS, CudaBackend, XpuBackend, backend_for, commit, host, lacks_bf16_attention, probe
from headrace.insight import speeds
from headrace.insight.formatting import format_speed
from headrace.planning.sizes import format_size
from headrace.runtime.attach import attach
from headrace.runtime.options import Options

LIBRARIES = ("headrace", "torch", "transformers", "diffusers", "peft", "safetensors", "huggingface_hub", "gguf")
HUGE_PAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
SLOW_DISK, SLOW_BUS = 1e9, 5e9


@dataclass(frozen=True)
class Finding:
    topic: str
    found: str
    fix: str = ""
    """Empty if all is well."""
    failed: bool = False
    """Whether the check itself went wrong, so that the engine may not work here."""


def examine(path: Path, device: torch.device) -> Iterator[Finding]:
    """The self-test comes last. A check that fails does not keep the others from being made."""
    checks: dict[str, Callable[[], Iterator[Finding]]] = {
        "versions": _versions,
        "RAM": _ram,
        "huge pages": _huge_pages,
        "devices": _devices,
        "disk": partial(_disk, path),
        "bus": partial(_bus, device),
        "self-test": partial(_self_test, device),
    }
    for topic, check in checks.items():
        try:
            yield from check()
        except Exception as error:
            yield Finding(topic, f"{type(error).__name__}: {error}", "Report this, with all of this output.", True)


def _versions() -> Iterator[Finding]:
    yield Finding("system", f"{platform.platform()}, Python {platform.python_version()}")
    yield Finding("versions", ", ".join(f"{name} {_version(name)}" for name in LIBRARIES))


def _version(name: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"


def _ram() -> Iterator[Finding]:
    (free, total), whole = host.memory(), psutil.virtual_memory().total
    fix = "Close other programs: what does not fit is read again in every pass." if free < total / 4 else ""
    yield Finding("RAM", f"{format_size(free)} free of {format_size(total)}", fix)
    if total < whole:
        fix = "To hold more, raise the limit, as with `docker run --memory`."
        yield Finding("container", f"limited to {format_size(total)} of the machine's {format_size(whole)}", fix)
    else:
        yield Finding("container", "no memory limit")
    if (spare := commit.spare()) is not None:
        fix = "Let Windows manage the paging file, on a disk with room: weights in VRAM count against this too."
        yield Finding("commit limit", f"{format_size(spare)} to spare", fix if spare < total else "")


def _huge_pages() -> Iterator[Finding]:
    if sys.platform != "linux" or not HUGE_PAGES.exists():
        yield Finding("huge pages", "not on this system")
    elif "[never]" in HUGE_PAGES.read_text():
        yield Finding("huge pages", "off, which slows reads", f"Run: echo madvise | sudo tee {HUGE_PAGES}")
    else:
        yield Finding("huge pages", "on")


def _devices() -> Iterator[Finding]:
    yield from _device(torch.device("cpu"))
    for kind in GPUS:
        api = getattr(torch, kind)
        for index in range(api.device_count() if api.is_available() else 0):
            yield from _device(torch.device(kind, index))
    if not torch.cuda.is_available() and (Path("/proc/driver/nvidia").exists() or shutil.which("nvidia-smi")):
        fix = "Install torch for your driver's CUDA version, as pytorch.org shows, and check CUDA_VISIBLE_DEVICES."
        yield Finding("cuda", "there is an NVIDIA driver, but torch sees no GPU", fix)


def _device(device: torch.device) -> Iterator[Finding]:
    backend = backend_for(device, False)
    dtypes = [name for name in ("float32", "bfloat16", "float16") if probe.computes_in(device, getattr(torch, name))]
    free, total = backend.memory()
    size = f"{format_size(free)} free of {format_size(total)}{' shared with the CPU' * backend.shares_ram}"
    size = size if backend.has_vram else f"{torch.get_num_threads()} threads"
    found = f"{probe.name_of(device)}, {size}, computes in {', '.join(dtypes)}"
    found += ", holds fp8" if backend.has_fp8 else ", decodes fp8 from a table"
    yield Finding(str(device), found, "" if "bfloat16" in dtypes else "Pass dtype='float16' or 'float32'.")
    if lacks_bf16_attention(device):
        fix = "Pass dtype='float16', or 'float32' if the model overflows in that."
        yield Finding("attention", f"on {device}, bfloat16 takes memory by the square of the input's length", fix)
    is_discrete = isinstance(backend, CudaBackend) and not backend.shares_ram
    if is_discrete and host.has_wddm() and cast(CudaBackend, backend).used_by_all() is None:
        fix = "Close games and other users of the GPU, or pass what Task Manager shows in use, plus 1GB, as headroom=."
        yield Finding("other programs", f"their memory on {device} cannot be seen", fix)


def _disk(path: Path) -> Iterator[Finding]:
    try:
        with speeds.files_to_time(path) as files:
            speed, direct = speeds.disk_speed(files), all(map(speeds.allows_direct_reads, files))
    except OSError as error:
        yield Finding("disk", f"{path} cannot be timed ({error.strerror})", "Name a model's folder, or a writable one.")
        return
    fix = "Keep models on an NVMe drive: what is not in memory moves at this speed." if speed < SLOW_DISK else ""
    yield Finding("disk", f"{format_speed(speed)} at {path}", fix)
    if direct:
        yield Finding("direct I/O", "works")
    else:
        fix = "Keep models on a local file system, such as ext4, XFS, APFS or NTFS."
        yield Finding("direct I/O", "refused, so reads go through the page cache, which may flatter that speed", fix)


def _bus(device: torch.device) -> Iterator[Finding]:
    backend = backend_for(device, True)
    if not backend.has_vram or backend.shares_ram:
        yield Finding("bus", f"none: {device} computes from RAM")
        return
    if isinstance(backend, XpuBackend):
        yield Finding("pinning", "not used on Intel's GPUs")
    elif backend.allocate_host(host.HUGE_PAGE).is_pinned():
        yield Finding("pinning", "works")
    else:
        fix = "Allow locked memory, as with `ulimit -l unlimited` or `docker run --ulimit memlock=-1`."
        fix = "Close other programs that use the GPU." if host.has_wddm() else fix
        yield Finding("pinning", "refused, so copies are slower and hold up the computation", fix)
    speed = speeds.bus_speed(backend)
    fix = "Put the card in a slot with 16 lanes. `nvidia-smi -q` shows the link's width." if speed < SLOW_BUS else ""
    yield Finding("bus", f"{format_speed(speed)} to {device}", fix)


def _self_test(device: torch.device) -> Iterator[Finding]:
    """With the least memory that works, every weight goes to a file and comes back through every ring."""
    with torch.no_grad(), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.LayerNorm(512)) for _ in range(8)))
        plain, x = copy.deepcopy(model).to(device), torch.randn(4, 512, device=device)
        options = Options.parse({"device": device, "ram": "min", "vram": "min", "spill_dir": folder})
        handle = attach({"": model}, options, {})
        error = torch.stack([(model(x) - plain(x)).abs().max() for _ in range(3)]).max().item()
        read = format_size(handle.stats().bytes_read)
        handle.remove()
    if error == 0:
        yield Finding("self-test", f"passed: {read} streamed on {device}, and the output equals the plain model's")
    else:
        found = f"FAILED: on {device} the output is up to {error:.3g} from the plain model's"
        yield Finding("self-test", found, "Report this, with all of this output.", True)
