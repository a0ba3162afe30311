"""CUDA's autocast rules, for the operators that the CPU's autocast leaves alone.

The lists follow `ATen/autocast_mode.h`. The rules are kernels of the dispatcher, so they reach calls inside torch's
own functions, and cost nothing while autocast is off.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from headrace.redirect import private
from headrace.redirect.patches import Patches
from headrace.torch_private import tree_leaves, tree_map_only

_LOWER = """addmv addr mv einsum chain_matmul linalg_multi_dot linalg_vecdot
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell"""
_FULL = """acos asin cosh sinh tan erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt softplus logsumexp
    pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar layer_norm native_layer_norm rms_norm group_norm
    norm.Scalar norm.ScalarOpt_dim frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity dist pdist renorm
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_bicubic2d
    upsample_trilinear3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    _upsample_bilinear2d_aa _upsample_bicubic2d_aa"""
_FULL_BY_DEFAULT = """sum sum.dim_IntList cumsum cumprod softmax.int log_softmax.int
    linalg_vector_norm linalg_matrix_norm linalg_matrix_norm.str_ord"""
_WIDEST = "addcdiv addcmul atan2 bilinear cross dot vdot index_put tensordot scatter_add"
_RECURRENT = "lstm.input lstm.data gru.input gru.data rnn_tanh.input rnn_tanh.data rnn_relu.input rnn_relu.data"


def _eligible(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_cpu and value.is_floating_point() and value.dtype != torch.float64


def _cast(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if _eligible(tensor) else tensor, values)


def _lower(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return operator(*_cast(args, torch.get_autocast_dtype("cpu")), **kwargs)


def _full(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    return operator(*_cast(args, torch.float32), **kwargs)


def _full_by_default(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    chosen = any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values()))
    return operator(*args, **kwargs) if chosen else _full(operator, *args, **kwargs)


def _widest(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    mixed = len({tensor.dtype for tensor in tree_leaves(args) if _eligible(tensor)}) > 1
    return _full(operator, *args, **kwargs) if mixed else operator(*args, **kwargs)


def _recurrent(operator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """cuDNN answers in low precision, for which many CPUs have no kernel."""
    return _cast(_full(operator, *args, **kwargs), torch.get_autocast_dtype("cpu"))


_RULES: dict[str, Callable[..., Any]] = {
    _LOWER: _lower,
    _FULL: _full,
    _FULL_BY_DEFAULT: _full_by_default,
    _WIDEST: _widest,
    _RECURRENT: _recurrent,
}


def install(patches: Patches) -> None:
    kernels: dict[str, Callable[..., Any]] = {}
    for names, rule in _RULES.items():
        for name in names.split():
            packet, _, overload = name.partition(".")
            kernels[name] = functools.partial(rule, getattr(getattr(torch.ops.aten, packet), overload or "default"))
    private.extend_cpu_autocast(patches, kernels)
