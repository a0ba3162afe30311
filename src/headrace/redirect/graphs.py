"""CUDA graphs: the operators of a capture are recorded, and a replay runs them again on the same memory."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from headrace.redirect import runtime
from headrace.redirect.patches import Patches, returning
from headrace.redirect.private import TorchDispatchMode
from headrace.torch_private import tree_leaves, tree_map_only, written_arguments


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.steps: list[tuple[Any, Any, Any, Any]] = []
        self.overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "profiler" or func.is_view or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        written = [args[at] if at < len(args) else kwargs.get(name) for at, name in written_arguments(func)]
        self.overwritten += [(tensor.detach(), tensor.clone()) for tensor in _tensors(written)]
        result = func(*args, **kwargs)
        # Aliases, which keep today's shapes.
        self.steps.append((func, *tree_map_only(Tensor, Tensor.detach, (args, kwargs, None if written else result))))
        return result


def _tensors(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


class Graph:
    def __init__(self, keep_graph: bool = False) -> None:
        self.reset()

    def reset(self) -> None:
        self._recorder = _Recorder()

    def pool(self) -> None:
        return None

    def capture_begin(self, *args: object, **kwargs: object) -> None:
        self._random_state = runtime.get_rng_state()
        self._recorder.__enter__()

    def capture_end(self) -> None:
        """A real capture runs nothing, so what this one changed is put back."""
        self._recorder.__exit__(None, None, None)
        runtime.set_rng_state(self._random_state)
        with torch.inference_mode():
            while self._recorder.overwritten:
                tensor, before = self._recorder.overwritten.pop()
                tensor.copy_(before)

    def replay(self) -> None:
        with torch.inference_mode(), torch.autocast("cuda", enabled=False):
            for func, args, kwargs, outputs in self._recorder.steps:
                for output, value in zip(_tensors(outputs), _tensors(func(*args, **kwargs)), strict=False):
                    output.copy_(value)


@contextlib.contextmanager
def _capture(cuda_graph: Graph, *args: object, **kwargs: object) -> Iterator[None]:
    cuda_graph.capture_begin()
    try:
        yield
    finally:
        cuda_graph.capture_end()


def install(patches: Patches) -> None:
    patches.replace(
        torch.cuda,
        CUDAGraph=Graph,
        graph=_capture,
        graph_pool_handle=returning(None),
        is_current_stream_capturing=returning(False),
        make_graphed_callables=lambda callables, *args, **kwargs: callables,
    )
