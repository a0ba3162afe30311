"""Loaded by Python under Wine, whose version 8 says that it has made a symbolic link and makes none.

They are refused instead, as Windows does for a user who has not turned on Developer Mode.
"""

import ctypes
import os

ERROR_PRIVILEGE_NOT_HELD = 1314


def _refuse(*args, **kwargs):
    raise ctypes.WinError(ERROR_PRIVILEGE_NOT_HELD)


os.symlink = _refuse
