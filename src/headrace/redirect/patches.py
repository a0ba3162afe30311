"""Replaces attributes, and puts them back.

Code can keep a replacement, as `from torch.cuda import Event` does. So each one acts as its original whenever no
redirect is open.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from headrace.backends import redirects


class Patches(contextlib.ExitStack):
    def put(self, owner: Any, name: str, value: Any) -> None:
        if not hasattr(owner, name) or (isinstance(owner, type) and name not in vars(owner)):  # New, or inherited.
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """`wrapper` is given the original, and then the arguments."""
        original = getattr(owner, name)

        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(original, *args, **kwargs) if redirects else original(*args, **kwargs)

        self.put(owner, name, patched)

    def replace(self, owner: Any, **replacements: Callable[..., Any]) -> None:
        for name, new in replacements.items():
            if isinstance(original := getattr(owner, name, None), type):
                self.put(owner, name, _stand_in(original, new, owner.__name__))
            elif original is not None:  # Releases of torch differ in their rarer names.
                self.wrap(owner, name, functools.partial(_instead, new))


def _instead(new: Callable[..., Any], original: object, /, *args: Any, **kwargs: Any) -> Any:
    return new(*args, **kwargs)


def _stand_in(original: type, new: Callable[..., Any], module: str) -> type:
    """A class that is called as `new`, and that `isinstance` takes for both."""
    kinds = (original, new) if isinstance(new, type) else original

    class Meta(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not stand_in:
                return super().__call__(*args, **kwargs)
            return (new if redirects else original)(*args, **kwargs)

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, kinds) if cls is stand_in else bool(super().__instancecheck__(value))

    stand_in: type = Meta(original.__name__, (original,), {"__module__": module})  # Where pickle will look.
    return stand_in


def returning(value: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: value
