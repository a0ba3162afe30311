"""Building modules with no memory for their parameters."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

_lock = threading.Lock()
_depth: Counter[int] = Counter()
_original: list[Any] = [nn.Module.register_parameter]
_stand_ins = WeakIdKeyDictionary()


@contextmanager
def empty_weights() -> Iterator[None]:
    """Modules that this thread builds inside get their parameters on `meta`, and real buffers.

    `torch.device("meta")` would also empty the buffers, such as rotary tables, that no checkpoint holds.
    """
    thread = threading.get_ident()
    with _lock:
        if not _depth:
            _original[0] = nn.Module.register_parameter
            nn.Module.register_parameter = _register  # type: ignore[method-assign,assignment]
        _depth[thread] += 1
    try:
        yield
    finally:
        with _lock:
            _depth[thread] -= 1
            if not _depth[thread]:
                del _depth[thread]
            if not _depth:
                nn.Module.register_parameter = _original[0]  # type: ignore[method-assign]
                _stand_ins.clear()


def _register(module: nn.Module, name: str, param: nn.Parameter | None) -> None:
    if threading.get_ident() in _depth and type(param) is nn.Parameter and not param.is_meta:
        if param not in _stand_ins:  # One parameter under two names stays one.
            _stand_ins[param] = nn.Parameter(param.detach().to("meta"), param.requires_grad)
            vars(_stand_ins[param]).update(vars(param))
        param = _stand_ins[param]
    _original[0](module, name, param)
