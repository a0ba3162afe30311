"""`draft=`: loads a small model beside the big one, inside one budget, or says why it cannot be used."""

import inspect
import os
from dataclasses import replace
from typing import Any, NoReturn

import torch
from transformers import DynamicCache, PreTrainedModel

from headrace.errors import BudgetError, OptionError
from headrace.integrations import pretrained, targets
from headrace.integrations.hub import Repository, pipeline_index, read_config
from headrace.integrations.transformers import assisted
from headrace.integrations.transformers.caches import holds_only_attention
from headrace.planning.sizes import format_size
from headrace.runtime.attach import attach
from headrace.runtime.handle import Handle
from headrace.runtime.model.loading import Match
from headrace.runtime.model.selection import Selection
from headrace.runtime.options import Options

NAME = "draft"
_SHARED_ARGUMENTS = ("token", "cache_dir", "local_files_only", "trust_remote_code")
_LEAST_SHARED_TOKENS = 0.9  # Models of one family may rename their spare tokens.


def load(draft: Any, source: str | os.PathLike[str], options: Options, arguments: dict[str, Any]) -> pretrained.Loaded:
    """The draft, checked against all that is known of the big model before its weights are downloaded."""
    big, subfolder = pretrained.find(source, dict(arguments), fetch=False)
    folder = big.folder / subfolder
    if pipeline_index(folder):
        _refuse(f"{source} is a diffusion pipeline, and drafts are for language models")
    if isinstance(draft, str | os.PathLike):
        shared = {name: arguments[name] for name in _SHARED_ARGUMENTS if name in arguments}
        small, _ = pretrained.find(draft, dict(shared), fetch=False)
        if pipeline_index(small.folder):
            _refuse(f"{draft} is a diffusion pipeline, not a causal language model")
        _check_tokenizers(_tokens(small, ""), _tokens(big, subfolder))
        dtype = options.dtype.get(NAME, options.dtype.get("default"))
        loaded = pretrained.load(draft, replace(options, dtype={"default": dtype}), shared)
    elif isinstance(draft, torch.nn.Module):
        loaded = pretrained.Loaded(draft, options, Match())
    else:
        _refuse(f"it takes a hub name, a folder or a loaded model, not a {type(draft).__name__}")
    _check_kind(loaded.model)
    if not arguments.keys() & {"config", "vocab_size"} and not big.gguf_metadata():
        config = read_config(folder / "config.json")
        _check_vocabulary(loaded.model, (config.get("text_config") or config).get("vocab_size"))
    return loaded


def attach_with(small: pretrained.Loaded, loaded: pretrained.Loaded) -> Handle:
    draft, model, options = small.model, loaded.model, loaded.options
    _check_kind(model)
    _check_vocabulary(draft, model.config.get_text_config().vocab_size)
    # A class or a glob in stream= would match inside the draft too, so they become the big model's names.
    streamed = Selection({"": model}, Options.parse({"device": options.device, "stream": options.stream})).stream
    stream = tuple(name for name, module in model.named_modules() if name and module in streamed)
    options = replace(options, keep=(*options.keep, NAME), stream=stream)
    try:
        handle = attach(targets.roots_of({"": model, NAME: draft}), options, loaded.match.values | small.match.values)
    except BudgetError as error:
        size = format_size(sum(weight.nbytes for weight in draft.parameters()))
        raise BudgetError(
            f"{error} That includes the draft, which keeps all its {size} in memory.", error.option, error.minimum
        ) from None
    assisted.install(model, draft)
    return handle


def _check_kind(model: Any) -> None:
    name = type(model).__name__
    generates = isinstance(model, PreTrainedModel) and model.can_generate()
    if not generates or model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        _refuse(f"{name} is not a causal language model of transformers")
    if (
        getattr(model, "_is_stateful", False)
        or not model._supports_default_dynamic_cache()
        or not inspect.signature(model.forward).parameters.keys() & {"cache", "past_key_values"}
        or not holds_only_attention(DynamicCache(config=model.config.get_text_config(decoder=True)))
    ):
        _refuse(f"{name} keeps a state from which rejected tokens cannot be taken back")


def _check_vocabulary(draft: Any, size: int | None) -> None:
    if size not in (None, own := draft.config.get_text_config().vocab_size):
        _refuse(f"the draft's vocabulary has {own:,} tokens and the model's {size:,}, but they must be the same")


def _tokens(repository: Repository, subfolder: str) -> dict[str, int] | None:
    if tokens := repository.gguf_metadata().get("tokenizer.ggml.tokens"):
        return {token: number for number, token in enumerate(tokens)}
    file = repository.folder / subfolder / "tokenizer.json"
    found = read_config(file).get("model", {}).get("vocab") if file.exists() else None
    return found if isinstance(found, dict) else None


def _check_tokenizers(ours: dict[str, int] | None, theirs: dict[str, int] | None) -> None:
    if ours and theirs and (shared := len(ours.items() & theirs.items())) < _LEAST_SHARED_TOKENS * len(theirs):
        _refuse(f"the draft has another vocabulary, with only {shared:,} of the model's {len(theirs):,} tokens")


def _refuse(reason: str) -> NoReturn:
    raise OptionError(f"draft cannot be used: {reason}. Leave it out, or choose a small model of the same family.")
