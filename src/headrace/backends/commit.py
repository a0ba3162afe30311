"""Windows' commit limit. Every allocation, also one on a GPU, must have a place in RAM or in a paging file."""

import contextlib
import ctypes
import functools
import os
import shutil
import sys
from collections.abc import Iterable

SETTINGS = r"SYSTEM\CurrentControlSet\Control\Session Manager\Memory Management"


class _MemoryStatus(ctypes.Structure):
    """MEMORYSTATUSEX."""

    _fields_ = (
        *((name, ctypes.c_uint32) for name in ("length", "load")),
        *((name, ctypes.c_uint64) for name in ("ram", "free_ram", "limit", "spare")),
        ("address_space", ctypes.c_uint64 * 3),
    )


def spare() -> int | None:
    """The bytes that can still be committed, once the paging files have grown. None where there is no such limit."""
    if sys.platform != "win32":
        return None
    status = _MemoryStatus(ctypes.sizeof(_MemoryStatus))
    if not ctypes.windll.kernel32.GlobalMemoryStatusEx(ctypes.byref(status)):
        raise ctypes.WinError()
    return status.spare + growth(_paging_files(), status.ram, max(status.limit - status.ram, 0))


def growth(paging_files: Iterable[str], ram: int, size_now: int) -> int:
    """How much larger the paging files can get. Each is "PATH LEAST MOST" in MiB, with no sizes if Windows chooses."""
    largest = disk_free = 0
    for path, *sizes in map(str.split, filter(str.strip, paging_files)):
        with contextlib.suppress(OSError, ValueError):
            disk = shutil.disk_usage(path[:2].replace("?:", os.environ.get("SYSTEMDRIVE", "C:")) + "\\")
            largest += (int(sizes[-1]) << 20 if sizes else 0) or min(max(3 * ram, 4 << 30), disk.total // 8)
            disk_free += disk.free
    return max(min(largest - size_now, disk_free), 0)


@functools.cache
def _paging_files() -> list[str]:
    if sys.platform == "win32":
        import winreg

        with contextlib.suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, SETTINGS) as key:
            return winreg.QueryValueEx(key, "PagingFiles")[0]
    return []
