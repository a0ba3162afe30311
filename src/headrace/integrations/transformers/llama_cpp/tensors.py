"""Gives a file's tensors the names and the layouts that a transformers model has for them."""

import re
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor

from headrace.errors import CheckpointError, HeadraceError
from headrace.integrations.transformers.llama_cpp import layouts, scales
from headrace.integrations.transformers.llama_cpp.architectures import ARCHITECTURES, Architecture
from headrace.integrations.transformers.llama_cpp.config import not_read
from headrace.integrations.transformers.llama_cpp.header import LAYER
from headrace.quantization.products import default_dtype
from headrace.tensors.lazy import recipe_of

State = dict[str, Any]

_IN_LAYERS = {
    r"experts\.(\w+)_proj": r"ffn_\1_exps.weight",
    r"experts\.(\w+)_proj_bias": r"ffn_\1_exps.bias",
    r"shared_mlp\.input_linear\.weight": "ffn_gate_up_shexp.weight ffn_gate_up.weight",
    r"shared_mlp\.output_linear\.weight": "ffn_down_shexp.weight ffn_down.weight",
    r"router\.weight": "ffn_gate_inp.weight",
    r"router\.scale": "ffn_gate_inp.scale",
    r"router\.per_expert_scale": "ffn_down_exps.scale",
    r"(e_score_correction|expert)_bias": "exp_probs_b.bias",
    r"dt_bias": "ssm_dt.bias",
}
"""The ends of names that `gguf` does not know, since the converter renames them first. Each has its names to try."""
_RESPELLED = {
    r"^(model\.)?language_model\.(model\.)?(?!lm_head)": "model.",
    r"^language_model\.": "",
    r"^model\.(layers\.\d+\.mixer\.)": r"backbone.\1",
}
_STACKED = re.compile(r"(.*_projections)\.(\d+)(\.weight)")
"""Gemma 3n's list of matrices is one tensor in the file."""
_PARTS = re.compile(r"((?:.*blk\.\d+\.)?)([^.]+)(.*)")


def translate(model: Any, state: State, where: str) -> State:
    """Tensors that the model has no place for keep their names."""
    config = model.config.get_text_config() if model.config.sub_configs else model.config
    architecture = next((one for one in ARCHITECTURES if config.model_type in (one.model_type, *one.also)), None)
    if architecture is None:
        raise not_read(where, config.model_type)
    layers = max(config.num_hidden_layers, getattr(config, "num_decoder_layers", 0))
    table = _name_map(architecture, layers)
    shapes = {key: value.shape for key, value in model.state_dict().items()}
    names = {key: _names_of(key, table, model.base_model_prefix) for key in shapes}
    file, found, used = dict(state), {}, set()
    rows = {name: shapes[key][0] for key in names for name in names[key] if shapes[key]}
    scales.fold(file, rows, where)
    name = ""
    try:
        used |= _split(file, rows)
        for key, shape in shapes.items():
            for name in names[key]:
                if (value := _take(file, name, config, used)) is not None:
                    value = _undo(architecture, name, value, config)
                    if stacked := _STACKED.fullmatch(key):
                        value = _alone(value[int(stacked[2])])
                    found[key] = value.view(shape) if _is_regrouped(value.shape, shape) else value
                    break
    except (RuntimeError, IndexError) as error:
        raise CheckpointError(
            f"{where}: the shape of {name or 'a fused tensor'} does not fit {type(model).__name__} ({error}). "
            "Check that the config belongs to these weights."
        ) from error
    left = {name: value for name, value in file.items() if name not in used and not _is_spare(name, config, file)}
    return found | left


def usual_dtype(file: Mapping[str, Tensor], device: torch.device) -> torch.dtype:
    """A file does not record its model's dtype. One that is mostly float32 keeps that."""
    sizes = [(value.numel(), _stored_bytes(value)) for value in file.values()]
    total = sum(count for count, _ in sizes)
    halves, singles = (sum(count for count, nbytes in sizes if nbytes == width * count) for width in (2, 4))
    return torch.float32 if singles > total / 2 else default_dtype(device, has_halves=halves > total / 4)


def _stored_bytes(value: Tensor) -> int:
    recipe = recipe_of(value)
    return sum(leaf.nbytes for leaf in recipe.source.leaves()) if recipe else value.nbytes


def _name_map(architecture: Architecture, layers: int) -> Any:
    import gguf

    known = {name: number for number, name in gguf.MODEL_ARCH_NAMES.items()}
    if architecture.name not in known:
        raise HeadraceError(f"{architecture.name} files need a newer gguf package: pip install --upgrade gguf.")
    return gguf.get_tensor_name_map(known[architecture.name], layers)


def _names_of(key: str, table: Any, base_prefix: str) -> list[str]:
    """What a file may call one of the model's tensors."""
    if layer := re.fullmatch(r"(?:model\.|language_model\.)*layers\.(\d+)(\..*)", key):
        for pattern, names in _IN_LAYERS.items():
            if end := re.search(rf"\.{pattern}$", layer[2]):
                return [f"blk.{layer[1]}.{name}" for name in end.expand(names).split()]
    spellings = [_STACKED.sub(r"\1\3", key), f"{base_prefix}.{key}", f"model.{key}"]
    spellings += [re.sub(old, new, key) for old, new in _RESPELLED.items()]
    name = next(filter(None, (table.get_name(spelling, (".weight", ".bias")) for spelling in spellings)), None)
    return [name, f"{name}.weight"] if name else []  # The converter calls a bare parameter a weight.


def _parts(name: str) -> tuple[str, ...]:
    """The layer, the kind and the suffix: `blk.0.`, `attn_q` and `.weight`."""
    found = _PARTS.fullmatch(name)
    return found.groups() if found else ("", name, "")


def _alone(view: Tensor) -> Tensor:
    """A lazy tensor over only the bytes that `view` shows."""
    return torch.cat([view])


def _split(file: State, rows: dict[str, int]) -> set[str]:
    """Adds the parts of fused tensors that the model has apart, whose `rows` are given. Returns the fused names."""
    fused = set()
    for name in list(file):
        layer, kind, suffix = _parts(name)
        parts = [layer + part + suffix for part in layouts.SPLITS.get(kind, ())]
        if parts and all(part in rows for part in parts):
            file.update(zip(parts, map(_alone, file[name].split([rows[part] for part in parts])), strict=True))
            fused.add(name)
    return fused


def _take(file: State, name: str, config: Any, used: set[str]) -> Tensor | None:
    if name in file:
        used.add(name)
        return file[name]  # type: ignore[no-any-return]
    layer, kind, suffix = _parts(name)
    if kind not in layouts.JOINS:
        return None
    kinds, join = layouts.JOINS[kind]
    parts = [layer + part + suffix for part in kinds]
    if not all(part in file for part in parts):
        return None
    used.update(parts)
    return join(config, *(file[part] for part in parts))


def _undo(architecture: Architecture, name: str, value: Tensor, config: Any) -> Tensor:
    for pattern, undo in architecture.undo:
        if re.match(pattern, LAYER.sub("", name)):
            value = undo(value, config)
    return value


def _is_regrouped(stored: torch.Size, wanted: torch.Size) -> bool:
    """Whether the converter only dropped or added dimensions of 1, or cut a vector into groups."""
    same = [size for size in stored if size > 1] == [size for size in wanted if size > 1]
    return stored != wanted and (same or (len(wanted) == 1 and stored.numel() == wanted.numel()))


def _is_spare(name: str, config: Any, file: Container[str]) -> bool:
    if not (layer := LAYER.match(name)):
        return name.startswith(("rope_", "output."))  # The config gives the first, and an encoder has no head.
    from_end = config.num_hidden_layers - int(layer[1])
    if from_end <= 0:  # transformers' models predict one token at a time.
        return f"{layer[0]}nextn.eh_proj.weight" in file
    shares_keys = from_end <= getattr(config, "num_kv_shared_layers", 0)
    return shares_keys and name[layer.end() :].startswith(("attn_k", "attn_v"))
