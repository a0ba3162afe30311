"""Every private torch API that headrace uses. tests/test_torch_private.py fails when torch changes one."""

import traceback
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, BinaryIO, TypeVar, cast

import torch
from torch import _weights_only_unpickler, nn
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["StorageWeakRef", "tree_leaves", "tree_map_only"]

_C: Any = torch._C
Function = TypeVar("Function", bound=Callable[..., Any])
Subclass = TypeVar("Subclass", bound=torch.Tensor)

NO_TORCH_FUNCTION = _C._disabled_torch_function_impl
set_data: Callable[[torch.Tensor, torch.Tensor], None] = _C.TensorBase.data.__set__
without_torch_function = _C.DisableTorchFunctionSubclass
outside_inference_mode: Callable[[], AbstractContextManager[None]] = partial(_C._InferenceMode, False)
"""As `torch.inference_mode(False)`, but in C++. After Ctrl-C the Python one may be destroyed late, and then puts back
the dispatch keys of its time. Those of the inside of an operator would hide lazy tensors from torch."""
version_of: Callable[[torch.Tensor], int] = _C.TensorBase._version.__get__
base_of: Callable[[torch.Tensor], torch.Tensor | None] = _C.TensorBase._base.__get__
"""The tensor that a view was taken from."""

# Tensors


def make_wrapper(
    cls: type[Subclass],
    dtype: torch.dtype,
    shape: tuple[int, ...],
    stride: tuple[int, ...],
    offset: int,
    device: torch.device,
) -> Subclass:
    """A tensor with no memory."""
    tensor = torch.Tensor._make_wrapper_subclass(cls, shape, stride, offset, dtype=dtype, device=device)
    _C._set_throw_on_mutable_data_ptr(tensor)
    return cast(Subclass, tensor)


def asked_for_an_address(error: Exception) -> bool:
    """Whether C++ code has failed on a tensor with no memory."""
    return "Cannot access data pointer" in str(error)


def make_leaf(cls: type[Subclass], view: torch.Tensor) -> Subclass:
    """A tensor that shares a view's memory and version counter, but is not a view to autograd."""
    return torch.Tensor._make_subclass(cls, view)


_kernels = torch.library.Library("aten", "IMPL")


def before_set_data(check: Callable[[torch.Tensor, torch.Tensor], bool]) -> None:
    """Have `check(target, value)` called when `target.data = value` involves a wrapper. True allows the assignment.

    Torch otherwise gives an ordinary target the wrapper's null pointer, and the next operator crashes.
    """
    operator = torch.ops.aten._has_compatible_shallow_copy_type.default
    _kernels.impl(operator, lambda *pair: check(*pair) or operator.decompose(*pair), "PythonTLSSnapshot")


def become(tensor: torch.Tensor, other: torch.Tensor, dropped: Container[str] = ()) -> None:
    """Give the Python object `tensor` the class and contents of `other`. It keeps its attributes, but for `dropped`.

    `torch.utils.swap_tensors` does the same, but refuses tensors with weak references, which RNNs keep.
    """
    grad, hooks, late_hooks = tensor.grad, tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    if (
        tensor.requires_grad and _C.TensorBase._use_count(tensor) > 1
    ):  # A graph that is waiting for backward has the old contents.
        accumulator = torch.autograd.graph.get_gradient_edge(tensor).node
        accumulator.register_prehook(lambda grads: tensor.backward(grads[0].to(tensor.device, tensor.dtype)))
    other.requires_grad_(tensor.requires_grad)
    old, new = dict(vars(tensor)), vars(other)
    vars(tensor).clear()  # The dict itself stays, as others may hold it.
    vars(tensor).update({name: value for name, value in old.items() if name not in dropped} | new)
    other.__dict__ = old
    for name in getattr(type(other), "__slots__", ()):  # A DTensor has its shard and its layout there.
        setattr(tensor, name, getattr(other, name))
    tensor.__class__, other.__class__ = other.__class__, tensor.__class__
    _C._swap_tensor_impl(tensor, other)
    if grad is not None:
        tensor.grad = grad.to(tensor.device, tensor.dtype)
    if hooks:
        tensor._backward_hooks = hooks
    if late_hooks:
        tensor._post_accumulate_grad_hooks = late_hooks


def count_users(storage: torch.UntypedStorage) -> int:
    """How many tensors, and slices of the storage, point into it."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1  # The Python object is one.


def is_shared(tensor: torch.Tensor) -> bool:
    """Whether any other tensor points into this one's storage."""
    return bool(_C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2)


def is_shared_memory(storage: Any) -> bool:
    """Whether it has been through `share_memory_`. The public `is_shared` is also true of any mapped file."""
    return (
        storage.device.type == "cpu" and storage.is_shared() and bool(storage.filename or storage._get_shared_fd() >= 0)
    )


def reduce_to_device(tensor: torch.Tensor, device: torch.device) -> tuple[Any, ...]:
    """Pickle a CPU tensor so that it loads on `device`, or where `map_location` says."""
    if any(frame.f_code is torch.serialization._legacy_save.__code__ for frame, _ in traceback.walk_stack(None)):
        return tensor.__reduce_ex__(2)  # type: ignore[no-any-return]  # That format has no bytes yet when it is moved.
    rebuild = torch._utils._rebuild_device_tensor_from_cpu_tensor
    return rebuild, (tensor.detach(), tensor.dtype, str(device), tensor.requires_grad)


def reduce_parameter(data: torch.Tensor, requires_grad: bool, state: dict[str, Any]) -> tuple[Any, ...]:
    return torch._utils._rebuild_parameter_with_state, (data, requires_grad, {}, state)


def in_backward() -> bool:
    return bool(_C._current_graph_task_id() != -1)


# Files of torch.save


def unpickle_weights(stream: BinaryIO, load_storage: Callable[[tuple[Any, ...]], Any]) -> Any:
    """One pickle, by the rules of `torch.load(weights_only=True)`, with the caller's storages."""
    unpickler: Any = _weights_only_unpickler.Unpickler(stream, encoding="utf-8")
    unpickler.persistent_load = load_storage
    try:
        return unpickler.load()
    finally:
        torch._utils._sparse_tensors_to_validate.clear()  # Or the next `torch.load` would stumble over ours.


def typed_storage(storage: torch.UntypedStorage, dtype: torch.dtype) -> Any:
    return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def storage_identity(storage: torch.UntypedStorage) -> int:
    """Unlike an address, this also tells storages on `meta` apart."""
    return int(storage._cdata)


def in_transform() -> bool:
    """Whether `torch.vmap`, `torch.func.grad`, forward-mode differentiation or the like is running."""
    return _C._functorch.peek_interpreter_stack() is not None or forward_ad._current_level >= 0


def redirect_torch_save(redirect: Callable[[Any], AbstractContextManager[Any]]) -> Callable[[], None]:
    """Have `torch.save` write inside `redirect(destination)`, to what that gives. Returns the undoing."""
    serialization: Any = torch.serialization
    open_zip, open_legacy = serialization._open_zipfile_writer, serialization._open_file_like

    @contextmanager
    def writing(opener: Callable[..., Any], destination: Any, *mode: str) -> Iterator[Any]:
        with redirect(destination) as other, opener(other, *mode) as file:
            yield file

    def open_file_like(file: Any, mode: str) -> Any:
        return writing(open_legacy, file, mode) if "w" in mode else open_legacy(file, mode)

    vars(serialization).update(_open_zipfile_writer=partial(writing, open_zip), _open_file_like=open_file_like)
    return partial(vars(serialization).update, _open_zipfile_writer=open_zip, _open_file_like=open_legacy)


def profiler_is_on() -> bool:
    """The public way to name a stretch of time costs microseconds also when nobody is profiling."""
    return torch.autograd.profiler._is_profiler_enabled


# Operators


def operator_name(operator: Any) -> str:
    return str(operator._schema.name.removeprefix("aten::"))


def written_arguments(operator: Any) -> list[tuple[int, str]]:
    """The position and name of each argument that an operator writes to."""
    if operator.namespace == "c10d" and operator._schema.name.endswith("_"):  # Their schemas do not say so.
        return [(0, operator._schema.arguments[0].name)]
    arguments = enumerate(operator._schema.arguments)
    return [(at, argument.name) for at, argument in arguments if argument.alias_info and argument.alias_info.is_write]


# Modules

CALL = "_compiled_call_impl"
"""The attribute that, when set, stands in for a module's whole call, hooks included. Copies and pickles drop it."""


def plain_call(module: nn.Module) -> Callable[..., Any]:
    return module._call_impl


def tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The module's own parameters, buffers and children, as the dicts that hold them."""
    return module._parameters, module._buffers, module._modules


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


def has_hooks(module: nn.Module) -> bool:
    every = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
    return bool(module._forward_hooks or module._forward_pre_hooks or every)


def load_own_state(
    module: nn.Module,
    state: dict[str, Any],
    prefix: str,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
    metadata: Mapping[str, Any] | None = None,
) -> None:
    """One module's step of `load_state_dict(assign=True)`, with its pre-hooks."""
    local = {**(metadata or {}), "assign_to_params_buffers": True}
    module._load_from_state_dict(state, prefix, local, True, missing, unexpected, errors)


def run_load_hooks(module: nn.Module, missing: list[str], unexpected: list[str]) -> None:
    for hook in module._load_state_dict_post_hooks.values():
        hook(module, nn.modules.module._IncompatibleKeys(missing, unexpected))


def children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Like `named_children`, but with every name of a child that has several."""
    return ((name, child) for name, child in module._modules.items() if child is not None)


# torch.compile. These are its C hooks: `torch.compiler.disable` imports the compiler, which takes seconds.

_frames = _C._dynamo.eval_frame


def never_compiled(function: Function) -> Function:
    """Keep the compiler out of a function and of all that it calls."""
    skip = _frames._FrameAction.SKIP
    _frames.set_code_exec_strategy(function.__code__, _frames._FrameExecStrategy(skip, skip))
    return function


def transparent_to_compiler(function: Function) -> Function:
    """Keep the compiler out of a function, but not out of what it calls."""
    strategy = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.DEFAULT)
    _frames.set_code_exec_strategy(function.__code__, strategy)
    return function


compiler_callback: Callable[[], object] = _frames.get_eval_frame_callback
"""Truthy while a compiled function is running."""


def is_compiled(function: object) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")
