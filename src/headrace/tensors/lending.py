"""Memory that others can write to without torch seeing it: through an address, an array, or an older tensor."""

import weakref
from itertools import count

import torch

from headrace import torch_private
from headrace.tensors.layout import LINE, empty_bytes, window

ROW = 1021
"""In 32-bit words. A prime, so that no pattern of a weight's own rows cancels out."""
CHUNK = 4 * ROW * 1024
"""In bytes. On the CPU the second sum over so few finds them in the cache."""
STEP = 512

_windows: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.WeakSet[torch.UntypedStorage]]
_windows = weakref.WeakKeyDictionary()
_addresses: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()


def checksum(data: torch.Tensor) -> torch.Tensor:
    """The sums of the rows and of the columns of the bytes, laid out as a table, so that a swap shows too."""
    whole = len(data) // (4 * ROW) * (4 * ROW)
    sums = [data[whole:].int()]
    for chunk in data[:whole].split(CHUNK if data.is_cpu else 16 * CHUNK) if whole else ():
        table = (chunk.clone() if chunk.storage_offset() % 4 else chunk).view(torch.int32).view(-1, ROW)
        sums += (table.sum(dim, dtype=torch.int32) for dim in (0, 1))
    return torch.cat(sums)


def claim(data: torch.Tensor, user: object) -> bool:
    """False if this address has been given out for another weight. People use addresses as the keys of caches."""
    return _addresses.setdefault(data.data_ptr(), user) is user


def at_a_new_address(data: torch.Tensor, user: object) -> torch.Tensor:
    """A copy whose address is claimed for `user`, and is as far into a line."""
    with torch_private.outside_inference_mode():
        room = empty_bytes(len(data) + STEP * len(_addresses), data.device, data.data_ptr() % LINE)
        places = (window(room, start, len(data)) for start in count(0, STEP))
        return next(place for place in places if claim(place, user)).copy_(data)


def note_window(base: torch.UntypedStorage, data: torch.Tensor) -> None:
    """`data` is our own window into `base`, and so no other user of it."""
    _windows.setdefault(base, weakref.WeakSet()).add(data.untyped_storage())


def has_other_users(base: torch.UntypedStorage) -> bool:
    """Whether a tensor or another process may still write to this memory."""
    return torch_private.count_users(base) > len(_windows[base]) or torch_private.is_shared_memory(base)
