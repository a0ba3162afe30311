"""Turns the codes in a state dict, with the scales that lie beside them, into packed weights.

`table.py` lists the schemes. This file finds them, and refuses what none of them explains.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from headrace.errors import CheckpointError
from headrace.quantization.schemes.comfy import MARKER, PLAIN_FP8, Marker, read_marker
from headrace.quantization.schemes.config import READ, Stated
from headrace.quantization.schemes.found import Found
from headrace.quantization.schemes.table import CODE_DTYPES, FLOATS, FP8, PLAIN, SCHEMES, UNREAD, Scheme
from headrace.tensors.lazy import is_packed, recipe_of
from headrace.tensors.spill import Spill
from headrace.tensors.subclass import inner_names

_UNUSED = re.compile(r"(input|output|activation|[qkv]|kv|prob)_(global_)?(scale(_ub)?|zero_point)|scale_input")
"""These say how to quantize activations and the cache, which are not quantized here."""
_ORDINARY = re.compile(r"(.*_)?bias|running_(mean|var)|num_batches_tracked|_extra_state")
"""These belong to the model, whatever it calls their module."""
_OF_A_STACK = re.compile(r".*_proj_(?=weight_scale)")
"""ModelOpt puts the name of a stack of experts before that of its scales."""
_RENAMING = [scheme for scheme in SCHEMES if scheme.parts["codes"].names != "{}"]
_ADVICE = f"That is not read: use a {READ} checkpoint."


class _Match(NamedTuple):
    scheme: Scheme
    weight: str
    """The key that the model has for it."""
    keys: dict[str, str]
    """Those of the checkpoint, by role."""
    marker: Marker


def fold_scales(
    state: Mapping[str, Any], expected: Callable[[], Mapping[str, Any]], where: str, stated: Stated | None = None
) -> dict[str, Any]:
    """Every extra key beside a quantized weight is used, known to be harmless, or refused.

    `expected` gives the model's own state: a module that holds codes or scales itself gets them as they are.
    """
    plain = {key: value for key, value in state.items() if _is_plain(value)}
    coded = {key for key, value in plain.items() if value.dtype in CODE_DTYPES or _companions_in_file(value)}
    if not coded:
        return dict(state)
    own, spill, stated = expected(), Spill(), stated or Stated()
    folded = {key: value for key, value in state.items() if key in own or _name_of(key) != "scaled_fp8"}
    extra = by_module(folded.keys() - own.keys())
    # Beside fp8 weights, one that its writer left in 16 bits may have a scale too.
    has_fp8 = any(plain[key].dtype in FP8 + FLOATS and "scale" not in _name_of(key) for key in coded)
    matches: list[_Match] = []
    for key in (key for key in plain if key in folded and (key in coded or has_fp8)):
        with _refusing(where, key):
            matches += filter(None, [_match(key, plain, own, key in coded)])
    taken = {key for match in matches for role, key in match.keys.items() if role != "codes"}
    for match in (match for match in matches if match.keys["codes"] not in taken):
        with _refusing(where, key := match.keys["codes"]):
            _check_complete(match, state, own)
            if stated.unread and (stated.is_known or match.scheme is not PLAIN):
                raise ValueError(f"is quantized with {stated.unread}")
            for other in _beside(key, extra, state.get):
                if other in folded and other not in taken:
                    _drop_or_refuse(folded, other)
            tensors = {role: folded.pop(part) for role, part in match.keys.items()}
            found = Found(match.scheme.name, tensors, stated, spill, match.marker.rotation)
            folded[match.weight] = _packed(match.scheme, found)
    if any(_name_of(match.keys["codes"]) == "qweight" for match in matches):
        for key in (key for key in folded if _name_of(key) == "scales" and key not in own):
            raise CheckpointError(f"{where}: {key!r} is AWQ's scale for an activation function. {_ADVICE}")
    return folded


@contextmanager
def _refusing(where: str, key: str) -> Iterator[None]:
    """Errors say what is wrong with a weight, and this names it. A `CheckpointError` has its own advice."""
    try:
        yield
    except ValueError as error:
        raise CheckpointError(f"{where}: {key!r} {error}. {_ADVICE}") from error
    except CheckpointError as error:
        raise CheckpointError(f"{where}: {key!r} {error}") from error


def _match(key: str, state: Mapping[str, Any], own: Mapping[str, Any], coded: bool) -> _Match | None:
    """The scheme whose codes `key` holds. None if there is none, or if the model wants the tensors as they are."""
    module, fitting = _module_of(key), []
    # A `scale` may also be an ordinary parameter.
    passed_over = [f"{module}scale"] if not coded or f"{module}scale" in own else []
    for scheme in SCHEMES:
        if state[key].dtype in scheme.parts["codes"].dtypes and (weight := scheme.weight_of(key)):
            names = [name for part in scheme.parts.values() for name in part.keys(weight)]
            names += [_module_of(weight) + scheme.library_key] if scheme.library_key else []
            if any(name in own and name != weight and name not in passed_over for name in names):
                continue
            if (keys := scheme.keys_in(state, weight, passed_over)) and (coded or len(keys) > 1):
                fitting.append((scheme, weight, keys))
    fitting = [fit for fit in fitting if fit[1] not in own or getattr(own[fit[1]], "dtype", None) in FLOATS]
    if not fitting:
        return None
    is_marked = key == f"{module}weight" and module + MARKER in state
    marker = read_marker(state[module + MARKER]) if is_marked else Marker()
    matches = [_Match(*fit, marker) for fit in fitting if marker.format in fit[0].comfy]
    if not matches:
        raise ValueError(f"is in ComfyUI's format {marker.format!r}, with tensors that are not known for it")
    return max(matches, key=lambda match: len(match.keys))


def _check_complete(match: _Match, state: Mapping[str, Any], own: Mapping[str, Any]) -> None:
    """A dict that was made from an opened checkpoint may have left out what gives the codes their meaning."""
    key, module = match.keys["codes"], _module_of(match.weight)
    if match.weight != key and match.weight in state:
        raise ValueError(f"comes with {match.weight!r}, and only one of them can be the weight")
    lost = [name for name in _companions_in_file(state[key]) if module + name not in state and module + name not in own]
    if match.scheme is PLAIN and "scales" in match.keys:  # Then its scale has only been renamed.
        lost = [name for name in lost if name not in map(_name_of, PLAIN.parts["scales"].keys(match.weight))]
    if lost:
        raise CheckpointError(f"has {lost[0]!r} beside it in its file. Pass that key too.")


def _packed(scheme: Scheme, found: Found) -> torch.Tensor:
    codes, scales = found.tensors["codes"], found.tensors.get("scales")
    if found.rotation and scheme.name != "int8":
        raise ValueError(f"is rotated {scheme.name}")
    if codes.dim() != 3 or scales is None or scales.dim() < 2 or not scales.numel() > len(scales) == len(codes):
        return scheme.layout(found)
    if any(tensor.shape[:1] != codes.shape[:1] for tensor in found.tensors.values()):
        raise ValueError("is a stack of experts, but not all its parts are")
    experts = [{role: tensor[at] for role, tensor in found.tensors.items()} for at in range(len(codes))]
    return torch.stack([scheme.layout(replace(found, tensors=tensors)) for tensors in experts])


def by_module(keys: Iterable[str]) -> dict[str, list[str]]:
    found = defaultdict(list)
    for key in sorted(keys):
        found[_module_of(key)].append(key)
    return dict(found)


def companions(key: str, keys: Mapping[str, Sequence[str]], get: Callable[[str], Any]) -> list[str]:
    """What codes may need to mean anything, by the names within their module. `keys` is from `by_module`."""
    module = _module_of(_weight_of(key))
    names = [other.removeprefix(module) for other in _beside(key, keys, get)]
    names = [name for name in names if not (_UNUSED.fullmatch(name) or _ORDINARY.fullmatch(name))]
    if MARKER in names and get(key).dtype in FP8 and _says_plain_fp8(get(module + MARKER)):
        names.remove(MARKER)
    return names


def _says_plain_fp8(marker: torch.Tensor) -> bool:
    try:
        return read_marker(marker) in map(Marker, PLAIN_FP8)
    except ValueError:
        return False


def refuse_other_formats(keys: Iterable[str], where: str) -> None:
    """For keys that the model has no place for."""
    by_name = {_OF_A_STACK.sub("", _name_of(key)): key for key in keys}
    for name, kind in UNREAD.items():
        if name in by_name:
            raise CheckpointError(
                f"{where}: {by_name[name]!r} belongs to a kind of {kind} weight that is not read into this model. "
                f"Use a {READ} checkpoint."
            )


def refuse_leftover_codes(state: Mapping[str, Any], where: str) -> None:
    """For a folded state that goes to a model whose weights are all floating point. A loader would cast them."""
    keys = by_module(state)
    for key in (key for key, value in state.items() if _is_plain(value) and value.dim() > 1):
        if state[key].dtype in FLOATS:
            continue
        with _refusing(where, key):
            if (marker := _module_of(key) + MARKER) in state:
                raise ValueError(f"is in ComfyUI's format {read_marker(state[marker]).format!r}")
        refuse_other_formats([key, *_beside(key, keys, state.get)], where)
        if _name_of(_weight_of(key)) == "weight":
            raise CheckpointError(f"{where}: {key!r} is {state[key].dtype}, in an unknown quantization. {_ADVICE}")


def _module_of(key: str) -> str:
    return key[: key.rfind(".") + 1]


def _name_of(key: str) -> str:
    return key.rpartition(".")[2]


def _weight_of(key: str) -> str:
    """The key of the weight that codes of this name stand for."""
    return next(filter(None, (scheme.weight_of(key) for scheme in _RENAMING)), key)


def _beside(key: str, keys: Mapping[str, Sequence[str]], get: Callable[[str], Any]) -> list[str]:
    """A `weight` has its module to itself. Any other tensor has the keys that extend its name, but for its like."""
    weight = _weight_of(key)
    near = keys.get(_module_of(weight), ())
    if _name_of(weight) != "weight":
        near = [other for other in near if other.startswith(f"{weight}_")]
        near = [other for other in near if getattr(get(other), "dtype", None) != get(key).dtype]
    inside = [*keys.get(f"{weight}.", ()), *keys.get(f"{weight}_quantizer.", ())]
    return [other for other in (*near, *inside) if other != key]


def _companions_in_file(value: torch.Tensor) -> list[str]:
    """Also of a view or a cast of the codes."""
    recipe = None if is_packed(value) else recipe_of(value)
    return [name for leaf in recipe.source.leaves() for name in leaf.companions] if recipe else []


def _is_plain(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not inner_names(value) and value.numel() > 0


def _drop_or_refuse(state: dict[str, Any], key: str) -> None:
    name = _name_of(key)
    if name == MARKER or _UNUSED.fullmatch(name):
        del state[key]
    elif not _ORDINARY.fullmatch(name):
        raise ValueError(f"comes with {key!r}, whose meaning is not known")
