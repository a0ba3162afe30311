"""The Win32 calls that Python does not wrap. Only imported on Windows."""

import ctypes
import msvcrt
import os
import sys
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR, LPDWORD, LPVOID

assert sys.platform == "win32"

GENERIC_READ = 0x80000000
FILE_SHARE_READ, FILE_SHARE_WRITE, FILE_SHARE_DELETE = 1, 2, 4
OPEN_EXISTING = 3
FILE_FLAG_NO_BUFFERING = 0x20000000
FSCTL_SET_SPARSE = 0x900C4
INVALID_HANDLE_VALUE = HANDLE(-1).value

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateFileW.argtypes = LPCWSTR, DWORD, DWORD, LPVOID, DWORD, DWORD, HANDLE
_kernel32.ReOpenFile.argtypes = HANDLE, DWORD, DWORD, DWORD
_kernel32.CreateFileW.restype = _kernel32.ReOpenFile.restype = HANDLE
_kernel32.DeviceIoControl.argtypes = HANDLE, DWORD, LPVOID, DWORD, LPVOID, DWORD, LPDWORD, LPVOID
_kernel32.DeviceIoControl.restype = BOOL


def open_to_read(path: str) -> int:
    # Writers are kept out, since Windows may not change a file's time stamp until they close it.
    sharing = FILE_SHARE_READ | FILE_SHARE_DELETE
    return _descriptor(_kernel32.CreateFileW(path, GENERIC_READ, sharing, None, OPEN_EXISTING, 0, None))


def reopen_uncached(fd: int) -> int:
    sharing = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE  # A spill file is open for writing.
    return _descriptor(_kernel32.ReOpenFile(msvcrt.get_osfhandle(fd), GENERIC_READ, sharing, FILE_FLAG_NO_BUFFERING))


def make_sparse(fd: int) -> None:
    if not _kernel32.DeviceIoControl(msvcrt.get_osfhandle(fd), FSCTL_SET_SPARSE, None, 0, None, 0, DWORD(), None):
        raise ctypes.WinError(ctypes.get_last_error())


def _descriptor(handle: int) -> int:
    if handle == INVALID_HANDLE_VALUE:
        raise ctypes.WinError(ctypes.get_last_error())
    return msvcrt.open_osfhandle(handle, os.O_RDONLY | os.O_NOINHERIT)
