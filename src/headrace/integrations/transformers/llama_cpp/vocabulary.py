"""The tokenizer that a GGUF file describes, and the tokens that end an answer."""

from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from headrace.errors import CheckpointError
from headrace.formats.messages import quote
from headrace.integrations.transformers.llama_cpp.header import PASS_CONFIG

_UNKNOWN, _CONTROL, _USER_DEFINED = 2, 3, 4
_SPACE = "▁"
_MARKERS = """<|eot_id|> <|eom_id|> <|eot|> <|im_end|> <|end|> <|return|> <|call|> <|calls|> <|flush|> <|endoftext|>
<|end_of_text|> <end_of_turn> <eos> <turn|> <|tool_response> <end_of_utterance> <EOT> [EOT] [EOS] [e~[ </s>
<\uff5cend▁of▁sentence\uff5c>"""
_END_OF_TURN = frozenset(_MARKERS.split())

# Text is cut into words before its bytes are merged. A file has only a name for the patterns that do it.
_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_CHINESE_KOREAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _by_words(digits: str, letters: str = r"\p{L}", tail: str = r"]+[\r\n]*") -> str:
    return rf"{_CONTRACTIONS}|{_LEAD}[{letters}]+|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}{tail}|{_SPACES}"


def _by_case(digits: str, ending: str = f"{_CONTRACTIONS}?", only: str = "", tail: str = r"[\r\n/]*") -> str:
    upper, lower = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}{only}]" for case in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
    words = f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"
    return rf"{words}|\p{{N}}{digits}| ?[^\s\p{{L}}\p{{N}}]+{tail}|{_SPACES}"


_PRE_TOKENIZERS: dict[str, Sequence[str]] = {
    "gpt-2 phi-2 mpt olmo exaone4 granite-docling": [_GPT_2],
    "smollm starcoder refact command-r exaone": [r"\p{N}", _GPT_2],
    "llama3 llama-v3 llama-bpe falcon3 lfm2 dbrx smaug-bpe glm4 chatglm-bpe": [_by_words("{1,3}")],
    "qwen2 deepseek-r1-qwen megrez stablelm2": [_by_words("")],
    "qwen35": [_by_words("", r"\p{L}\p{M}")],
    "seed-coder": [_by_words("", tail=r"\r\n]+")],
    "gpt-4o llama4 minimax-m2": [_by_case("{1,3}")],
    "tekken pixtral": [_by_case("", ending="")],
    "kimi-k2": [r"\p{Han}+|" + _by_case("{1,3}", only=r"&&[^\p{Han}]", tail=r"[\r\n]*")],
    "deepseek-v3": [
        r"\p{N}{1,3}",
        "[\u4e00-\u9fa5\u3040-\u30ff]+",
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
    ],
    "deepseek-llm": [
        r"[\r\n]",
        r"\s?[\p{Lu}\p{Ll}\p{Lt}]+",
        "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
        r"\s+\z",
        _CHINESE_KOREAN,
        r"\p{N}+",
    ],
    "deepseek-coder": [r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CHINESE_KOREAN, r"\p{N}"],
}
_IGNORE_MERGES = ("llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2", "glm4", "tekken", "pixtral")
"""A word that is a token is taken whole, whatever the merges would make of it."""
_ADD_BOS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "lfm2", "tekken", "pixtral")
"""These put the BOS token first, also where the file does not say so."""
_NORMALIZE_TO_NFC = ("qwen2", "qwen35", "deepseek-r1-qwen")
KINDS = ("gpt2", "llama", "gemma4")


def _vocabulary(metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}


def stop_tokens(metadata: Mapping[str, Any]) -> list[int]:
    """Files name at most three, and often not the one that ends a turn, so the others are known by their text."""
    found = _vocabulary(metadata)
    tokens, types = found.get("tokens", []), found.get("token_type", [])
    numbers = {token: number for number, token in enumerate(tokens) if token in _END_OF_TURN}
    if "<|return|>" in numbers or "<|flush|>" in numbers:  # There `<|end|>` ends a message in the middle of a turn.
        numbers.pop("<|end|>", None)
    if "</s>" in numbers and types[numbers["</s>"] :][:1] != [_CONTROL]:  # It is only a piece of HTML.
        del numbers["</s>"]
    named: list[Any] = [found.get(f"{name}_token_id") for name in ("eos", "eot", "eom")]
    return list(dict.fromkeys(number for number in (*named, *numbers.values()) if number in range(len(tokens))))


def add_stop_tokens(generation_config: Any, metadata: Mapping[str, Any]) -> None:
    own = generation_config.eos_token_id
    tokens = list(dict.fromkeys([*([own] if isinstance(own, int) else own or ()), *stop_tokens(metadata)]))
    generation_config.eos_token_id = tokens[0] if len(tokens) == 1 else tokens or None


def tokenizer(metadata: Mapping[str, Any], where: str, arguments: Mapping[str, Any]) -> Any:
    """For the `KINDS` of `tokenizer.ggml.model`."""
    found = _vocabulary(metadata)
    tokens = found["tokens"]
    is_bytes = found["model"] == "gpt2"
    backend = _byte_level_bpe(found, where) if is_bytes else _sentencepiece_bpe(found)
    strips = not is_bytes and metadata.get("general.architecture") in ("phi3", "phimoe")
    backend.add_tokens(
        [
            AddedToken(token, normalized=False, special=kind != _USER_DEFINED, rstrip=strips and _strips(token))
            for token, kind in zip(tokens, found.get("token_type", ()), strict=False)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED) and token
        ]
    )
    roles = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
    numbers = {
        role: number for role, key in roles.items() if (number := found.get(f"{key}_token_id")) in range(len(tokens))
    }
    usual = {"bos": not is_bytes or found.get("pre") in _ADD_BOS, "eos": False}
    first, last = ([role] if found.get(f"add_{role}_token", usual[role]) and role in numbers else [] for role in usual)
    backend.post_processor = processors.TemplateProcessing(
        single=[*first, "$A", *last],
        pair=[*first, "$A", *last, *first, "$B", *last],
        special_tokens=[
            {"id": role, "ids": [numbers[role]], "tokens": [tokens[numbers[role]]]} for role in first + last
        ],
    )
    settings = {f"{role}_token": tokens[number] for role, number in numbers.items()}
    settings |= {"chat_template": _chat_template(metadata), "clean_up_tokenization_spaces": False, **arguments}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **settings)


def _strips(token: str) -> bool:
    """Phi-3's markers swallow the white space after them."""
    return token not in ("<unk>", "<s>", "<|endoftext|>")


def _chat_template(metadata: Mapping[str, Any]) -> Any:
    default = metadata.get("tokenizer.chat_template")
    named = {name: metadata[f"tokenizer.chat_template.{name}"] for name in metadata.get("tokenizer.chat_templates", ())}
    return {"default": default, **named} if default and named else default


def _numbers(tokens: Sequence[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}


def _merges(found: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(merge[: (at := merge.index(" ", 1))], merge[at + 1 :]) for merge in found["merges"]]


def _byte_level_bpe(found: Mapping[str, Any], where: str) -> Any:
    name = found.get("pre", "gpt-2")
    patterns = next((patterns for names, patterns in _PRE_TOKENIZERS.items() if name in names.split()), None)
    if patterns is None:
        raise CheckpointError(f"{where}: its pre-tokenizer, {quote(name)}, is not known. {PASS_CONFIG}")
    if "merges" not in found:
        raise CheckpointError(f"{where}: its metadata lacks tokenizer.ggml.merges. {PASS_CONFIG}")
    backend = Tokenizer(models.BPE(_numbers(found["tokens"]), _merges(found), ignore_merges=name in _IGNORE_MERGES))
    if name in _NORMALIZE_TO_NFC:
        backend.normalizer = normalizers.NFC()
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [*cuts, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def _sentencepiece_bpe(found: Mapping[str, Any]) -> Any:
    """SentencePiece's merges are not listed: any two pieces that make a third are merged, the best third first."""
    tokens, numbers = found["tokens"], _numbers(found["tokens"])
    if "merges" in found:
        merges = _merges(found)
    else:
        scores = found.get("scores") or [0.0] * len(tokens)
        ranked = [tokens[number] for number in sorted(range(len(tokens)), key=lambda number: -scores[number])]
        halves = ((token[:at], token[at:]) for token in ranked for at in range(1, len(token)))
        merges = [(left, right) for left, right in halves if left in numbers and right in numbers]
    unknown = "<unk>" if "<unk>" in numbers else None
    backend = Tokenizer(models.BPE(numbers, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefixed = found.get("add_space_prefix", found["model"] == "llama")
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend(_SPACE)] * prefixed + [normalizers.Replace(" ", _SPACE)]
    )
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefixed)
    return backend
