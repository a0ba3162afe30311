"""Turns the names, globs and classes in the options into modules, once, so that later renaming does not matter."""

import difflib
import fnmatch
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import nn

from headrace.errors import OptionError
from headrace.quantization.storage_dtype import spared_modules
from headrace.runtime.options import Options, Pattern

Roots = Mapping[str, nn.Module]
"""The components that share a budget, by name. A single model's name is empty."""


class Selection:
    def __init__(self, roots: Roots, options: Options) -> None:
        self.keep = WeakSet(within(find(roots, "keep", options.keep)))
        self.stream = WeakSet(within(find(roots, "stream", options.stream)))
        named = find(roots, "blocks", options.blocks)
        self.whole = WeakSet(
            child for module in named for child in (module.children() if _is_list(module) else [module])
        )
        for name, module in named_modules(roots):
            if module in self.keep and module in self.stream:
                raise OptionError(f"{name!r} is covered by both keep and stream. Take it out of one.")
        denoisers = [root for name, root in roots.items() if name.startswith(("transformer", "unet"))]
        for root in denoisers or roots.values():
            self._swap(root, options)
        self.dtypes = _by_module(roots, "dtype", options.dtype)
        self.storage = _by_module(roots, "storage_dtype", options.storage_dtype)
        for root in roots.values() if options.storage_dtype else ():
            self.storage.update(dict.fromkeys(spared_modules(root, options.fused)))

    def _swap(self, root: nn.Module, options: Options) -> None:
        repeated = [module for module in root.modules() if module in self.whole] or list(_repeated(root))
        free = [block for block in repeated if block not in self.keep]
        count = min(options.blocks_to_swap or 0, len(free))
        swapped = within([free[(at + 1) * len(free) // count - 1] for at in range(count)])
        if options.swap_io_components:
            swapped |= set(root.modules()) - within(repeated)
        self.stream.update(module for module in swapped if module not in self.keep)


def named_modules(roots: Roots) -> Iterator[tuple[str, nn.Module]]:
    for component, root in roots.items():
        yield from root.named_modules(prefix=component, remove_duplicate=False)


def _by_module(
    roots: Roots, option: str, dtypes: Mapping[str, torch.dtype | None]
) -> WeakKeyDictionary[nn.Module, torch.dtype | None]:
    """The deeper name wins."""
    found: WeakKeyDictionary[nn.Module, torch.dtype | None] = WeakKeyDictionary()
    for name in sorted(dtypes, key=lambda name: -1 if name == "default" else name.count(".")):
        modules = list(roots.values()) if name == "default" else find(roots, option, [name])
        found.update(dict.fromkeys(within(modules), dtypes[name]))
    return found


def find(roots: Roots, option: str, patterns: Sequence[Pattern]) -> list[nn.Module]:
    found = []
    for pattern in patterns:
        matches = [module for name, module in named_modules(roots) if _matches(pattern, name, module, "" not in roots)]
        if not matches:
            names = [name for name, _ in named_modules(roots) if name]
            close = difflib.get_close_matches(str(pattern), names, n=3) or names[:3]
            raise OptionError(f"{option}: {pattern!r} matches no module. Names look like: {', '.join(close)}.")
        found += matches
    return found


def _matches(pattern: Pattern, name: str, module: nn.Module, has_component: bool) -> bool:
    if isinstance(pattern, type):
        return isinstance(module, pattern)
    if isinstance(pattern, nn.Module):
        return module is pattern
    names = (name, name.partition(".")[2]) if has_component else (name,)
    return pattern == type(module).__name__ or any(name and fnmatch.fnmatchcase(name, pattern) for name in names)


def within(modules: Sequence[nn.Module]) -> set[nn.Module]:
    return {inner for module in modules for inner in module.modules()}


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)


def _repeated(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that stand in a list beside others of their class."""
    children = [child for child in module.children() if next(child.parameters(), None) is not None]
    counts = Counter(map(type, children))
    for child in children:
        if _is_list(module) and counts[type(child)] > 1 and not isinstance(child, nn.ModuleList):
            yield child
        else:
            yield from _repeated(child)
