"""GGUF files as llama.cpp writes them: their config, tensors and vocabulary become those of a transformers model."""

from collections.abc import Mapping
from typing import Any


def has_its_names(state: Mapping[str, Any]) -> bool:
    return "token_embd.weight" in state
