"""Text from a transformers language model: one answer, or a chat that keeps its cache."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from jinja2 import TemplateError
from transformers import AutoTokenizer, DynamicCache, TextStreamer
from transformers.cache_utils import DynamicLayer

from headrace.errors import HeadraceError, OptionError
from headrace.integrations.transformers.assisted import has_draft
from headrace.integrations.transformers.caches import holds_only_attention, layer_types

DEFAULT_MAX_NEW_TOKENS = 2048  # Where the model sets no limit: transformers' own 20 would cut off any answer.
SEEDED_DRAFT_LENGTH = 4


def check_writes_text(model: Any) -> None:
    name = type(model).__name__
    if not hasattr(model, "can_generate") or not model.can_generate():
        raise OptionError(f"{name} cannot generate text. Use it from Python, through headrace.from_pretrained.")
    if model.main_input_name != "input_ids":
        raise OptionError(f"{name} takes {model.main_input_name}, not text. Use it through headrace.from_pretrained.")


def load_tokenizer(source: str, trust_remote_code: bool = False, **hub_options: Any) -> Any:
    if os.path.isfile(source):
        source, name = os.path.split(os.path.abspath(source))
        hub_options |= {"gguf_file": name} if name.lower().endswith(".gguf") else {}
    try:
        tokenizer = AutoTokenizer.from_pretrained(source, trust_remote_code=trust_remote_code, **hub_options)
    except Exception as error:  # The tokenizers library raises the base class.
        raise HeadraceError(f"{source}: the tokenizer cannot be loaded: {error}") from error
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # What transformers builds when the files are missing.
        raise HeadraceError(f"{source}: there are no tokenizer files. Save the model's tokenizer beside it.")
    return tokenizer


def seed(model: Any, number: int | None) -> None:
    """Comes after the adapters, since adding one draws random numbers."""
    if number is not None:
        torch.manual_seed(number)
        if has_draft(model):  # A length that follows the clock would use the random numbers differently each time.
            model.generation_config.num_assistant_tokens = SEEDED_DRAFT_LENGTH


def encode(tokenizer: Any, message: str, earlier: Sequence[dict[str, str]] = ()) -> list[int]:
    if tokenizer.chat_template:
        messages = [*earlier, {"role": "user", "content": message}]
        try:
            encoded = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
        except TemplateError as error:
            raise HeadraceError(f"The model's chat template failed: {error}") from error
    else:
        encoded = tokenizer(message)
    if not encoded["input_ids"]:
        raise OptionError("The prompt is empty. Give the model some text to continue.")
    return encoded["input_ids"]


def length_limit(model: Any, prompt_length: int, asked: int | None, what: str = "prompt") -> int:
    """The most new tokens: what the user or the model asks for, as far as the context has room."""
    config, generation = model.config, model.generation_config
    used = 1 if config.is_encoder_decoder else prompt_length
    by_total_length = max((generation.max_length or 0) - used, 0)
    limit = asked or generation.max_new_tokens or by_total_length or DEFAULT_MAX_NEW_TOKENS
    context = getattr(config.get_text_config(decoder=True), "max_position_embeddings", None)
    if not context or context < 0:
        return limit
    if prompt_length >= context:
        raise OptionError(f"The {what} has {prompt_length:,} tokens, and the model's context holds {context:,}.")
    return min(limit, context - used)


class _Streamer(TextStreamer):
    def __init__(self, tokenizer: Any, on_text: Callable[[str], None], on_tokens: Callable[[int], None]) -> None:
        # Cleaning up spaces would change text that has been shown already.
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        self._on_text, self._on_tokens = on_text, on_tokens

    def put(self, value: torch.Tensor) -> None:
        if not self.next_tokens_are_prompt:
            self._on_tokens(value.numel())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._on_text(text)


class _KeptCache:
    """The last turn's cache, with the tokens that it stands for."""

    def __init__(self) -> None:
        self._argument: dict[str, Any] = {}
        self._tokens: list[int] = []

    def keep(self, output: Any) -> None:
        # Found by type, as its name depends on the version of transformers. A recurrent state is not kept, since not
        # every model can continue one with several tokens at once.
        for name, cache in output.items():
            if type(cache) is DynamicCache and holds_only_attention(cache):
                self._argument, self._tokens = {name: cache}, output.sequences[0, : cache.get_seq_length()].tolist()

    def take(self, tokens: list[int]) -> dict[str, Any]:
        """The argument for `generate` that spares it as much of `tokens` as is the same as last time."""
        argument, self._argument = self._argument, {}
        for cache in argument.values():
            # A template may rewrite earlier turns, and an answer need not tokenize as it was generated.
            pairs = list(zip(self._tokens, tokens[:-1], strict=False))
            same = next((index for index, (old, new) in enumerate(pairs) if old != new), len(pairs))
            if same < len(self._tokens):
                if not same or layer_types(cache) != {DynamicLayer}:  # A sliding window has no past to go back to.
                    return {}
                cache.crop(same - len(self._tokens))
        return argument


class Conversation:
    """Answers messages as the model's generation config says. A chat model remembers the earlier turns."""

    def __init__(self, model: Any, tokenizer: Any, max_new_tokens: int | None = None) -> None:
        self._model, self._tokenizer, self._max_new_tokens = model, tokenizer, max_new_tokens
        self._messages: list[dict[str, str]] = []
        self._cache = _KeptCache()

    def answer(self, message: str, on_text: Callable[[str], None], on_tokens: Callable[[int], None]) -> bool:
        """Reports the answer as it grows. Returns whether the model ended it, and not a length limit."""
        tokens = encode(self._tokenizer, message, self._messages)
        limit = length_limit(self._model, len(tokens), self._max_new_tokens, "chat" if self._messages else "prompt")
        streams = (self._model.generation_config.num_beams or 1) == 1  # The best beam is known only at the end.
        input_ids = torch.tensor([tokens], device=self._model.device)
        output = self._model.generate(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=limit,
            max_length=None,
            num_return_sequences=1,
            cache_implementation=None,  # The default kind is the one that can grow with a chat.
            return_dict_in_generate=True,
            streamer=_Streamer(self._tokenizer, on_text, on_tokens) if streams else None,
            **self._cache.take(tokens),
        )
        new_tokens = output.sequences[0, 1 if self._model.config.is_encoder_decoder else len(tokens) :]
        text = self._tokenizer.decode(new_tokens, skip_special_tokens=True)
        if not streams:
            on_tokens(len(new_tokens))
            on_text(text)
        elif not has_draft(self._model):  # Assisted generation cannot continue from a cache.
            self._cache.keep(output)
        self._messages += [{"role": "user", "content": message}, {"role": "assistant", "content": text}]
        return len(new_tokens) < limit
