"""GGUF files as llama.cpp writes them: their config, tensors and vocabulary become those of a transformers model."""

from collections.abc import Mapping
from typing import Any


def has_its_names(state: Mapping[str, Any]) -> bool:
    """Whether the tensors are named as llama.cpp names them, and not as a torch module does."""
    return "token_embd.weight" in state
