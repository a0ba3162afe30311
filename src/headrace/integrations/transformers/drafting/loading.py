"""Makes the draft that `draft=` names and puts it in the model's budget, or says why it cannot be used."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
import transformers
from torch import nn

from headrace.errors import BudgetError, CheckpointError, OptionError
from headrace.integrations import dry_run, pretrained, targets
from headrace.integrations.hub import Repository, pipeline_index, read_config
from headrace.integrations.transformers.drafting import contexts, generate
from headrace.integrations.transformers.drafting.lookup import Lookup
from headrace.integrations.transformers.drafting.mtp import PredictionHead
from headrace.integrations.transformers.drafting.quantized_copy import QuantizedCopy
from headrace.integrations.transformers.drafting.small_model import SmallModel, vocabulary_size
from headrace.integrations.transformers.drafting.speculation import COMPONENT, Draft
from headrace.planning.sizes import format_size
from headrace.quantization.packed import packed_form
from headrace.runtime.attach import attach, engine_of
from headrace.runtime.handle import Handle
from headrace.runtime.model.loading import Match
from headrace.runtime.model.selection import Selection
from headrace.runtime.options import Options
from headrace.runtime.preview import Preview
from headrace.tensors.lazy import recipe_of

KINDS = ("lookup", "self", "mtp")
_KINDS_IN_WORDS = ", ".join(map(repr, KINDS))
_SHARED_ARGUMENTS = ("token", "cache_dir", "local_files_only", "trust_remote_code")
_LEAST_SHARED_TOKENS = 0.9  # Models of one family may rename their spare tokens.
_MOST_PADDING = 0.005  # They may also round the size of their vocabulary up differently, as in Qwen2.5 and Gemma 3.

Found = str | pretrained.Loaded
"""One of the kinds, or a small model."""


@contextmanager
def find(
    draft: Any, source: str | os.PathLike[str], options: Options, arguments: dict[str, Any], is_dry: bool = False
) -> Iterator[Found]:
    """Checks the draft against all that is known of the big model before its weights are downloaded."""
    big, subfolder = pretrained.find(source, dict(arguments), fetch=False)
    folder = big.folder / subfolder
    if pipeline_index(folder):
        _refuse(f"{source} is a diffusion pipeline, and drafts are for language models")
    if isinstance(draft, str) and draft.strip().lower() in KINDS:
        yield draft.strip().lower()
        return
    with ExitStack() as stack:
        if isinstance(draft, str | os.PathLike):
            shared = {name: arguments[name] for name in _SHARED_ARGUMENTS if name in arguments}
            try:
                small, _ = pretrained.find(draft, dict(shared), fetch=False)
            except CheckpointError as error:
                raise CheckpointError(f"draft takes {_KINDS_IN_WORDS} or a model. {error}") from error
            if pipeline_index(small.folder):
                _refuse(f"{draft} is a diffusion pipeline, not a causal language model")
            _check_tokenizers(_tokens(small, ""), _tokens(big, subfolder))
            own = replace(options, dtype={"default": options.dtype.get(COMPONENT, options.dtype.get("default"))})
            if is_dry:
                loaded = stack.enter_context(dry_run.load(draft, own, shared))[0]
            else:
                loaded = pretrained.load(draft, own, shared)
        elif isinstance(draft, nn.Module):
            loaded = pretrained.Loaded(draft, options, Match())
        else:
            _refuse(f"it takes {_KINDS_IN_WORDS} or a model, not a {type(draft).__name__}")
        _check_kind(loaded.model)
        if not arguments.keys() & {"config", "vocab_size"} and not big.gguf_metadata():
            config = read_config(folder / "config.json")
            _check_vocabulary(loaded.model, (config.get("text_config") or config).get("vocab_size"))
        yield loaded


@dataclass
class Pair:
    """A model and its draft, as an engine takes them."""

    draft: Draft
    roots: dict[str, nn.Module]
    options: Options
    values: dict[int, torch.Tensor] = field(default_factory=dict)

    @contextmanager
    def explaining_budgets(self) -> Iterator[None]:
        try:
            yield
        except BudgetError as error:
            if (weights := self.draft.weights) is None or not (size := sum(map(_held_bytes, weights.parameters()))):
                raise
            message = f"{error} That includes the draft, which keeps {format_size(size)} in memory."
            raise BudgetError(f'{message} draft="lookup" needs none.', error.option, error.minimum) from None


def pair_up(found: Found, loaded: pretrained.Loaded, absent_gpu: bool = False) -> Pair:
    model, options, values = loaded.model, loaded.options, dict(loaded.match.values)
    _check_kind(model)
    if not contexts.can_take_back(model):
        version = transformers.__version__
        _refuse(f"in transformers {version}, {type(model).__name__} cannot take rejected tokens out of its state")
    if type(model)._sample is not transformers.GenerationMixin._sample:
        _refuse(f"{type(model).__name__} has a decoding loop of its own")
    draft: Draft
    if isinstance(found, pretrained.Loaded):
        _check_vocabulary(found.model, vocabulary_size(model))
        draft, values = SmallModel(found.model), values | found.match.values
    elif found == "mtp":
        draft = PredictionHead(model, loaded.match.checkpoint)
        options = replace(options, keep=(*options.keep, _name_of(model.get_output_embeddings(), model)))
    else:
        draft = Lookup() if found == "lookup" else QuantizedCopy()
    if draft.weights is None:
        return Pair(draft, targets.roots_of(model), options, values)
    # A class or a glob in stream= would match inside the draft too, so they become the big model's names.
    streamed = Selection({"": model}, Options.parse({"device": options.device, "stream": options.stream})).stream
    stream = tuple(name for name, module in model.named_modules() if name and module in streamed)
    options = replace(options, keep=(*options.keep, COMPONENT), stream=stream)
    pair = Pair(draft, targets.roots_of({"": model, COMPONENT: draft.weights}), options, values)
    if isinstance(draft, QuantizedCopy):
        with pair.explaining_budgets():
            draft.choose(model, Preview(pair.roots, options, values, {}, absent_gpu), values)
    return pair


def attach_with(found: Found, loaded: pretrained.Loaded) -> Handle:
    pair = pair_up(found, loaded)
    with pair.explaining_budgets():
        handle = attach(pair.roots, pair.options, pair.values)
    if isinstance(pair.draft, QuantizedCopy) and (engine := engine_of(loaded.model)):
        pair.draft.note_plan(engine)
    generate.install(loaded.model, pair.draft)
    return handle


def _name_of(module: nn.Module, model: nn.Module) -> str:
    return next(name for name, inner in model.named_modules() if inner is module)


def _held_bytes(weight: torch.Tensor) -> int:
    recipe = recipe_of(weight)
    return packed_form(recipe.source)[0].nbytes if recipe else weight.nbytes


def _check_kind(model: Any) -> None:
    name = type(model).__name__
    generates = isinstance(model, transformers.PreTrainedModel) and model.can_generate()
    if not generates or model.config.is_encoder_decoder or model.main_input_name != "input_ids":
        _refuse(f"{name} is not a causal language model of transformers")
    if not contexts.has_ordinary_cache(model):
        _refuse(f"{name} keeps a state from which rejected tokens cannot be taken back")


def _check_vocabulary(draft: Any, size: int | None) -> None:
    if size is not None and abs((own := vocabulary_size(draft)) - size) > _MOST_PADDING * size:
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
