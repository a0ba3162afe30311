"""The tokenizer or processor for anything that `from_pretrained` takes."""

import logging
import os
from typing import Any

from headrace.errors import CheckpointError, HeadraceError
from headrace.formats.messages import quote
from headrace.integrations import pretrained
from headrace.integrations.hub import Repository, pipeline_index
from headrace.integrations.remote import first_line
from headrace.integrations.transformers.llama_cpp.header import PASS_CONFIG

log = logging.getLogger("headrace")

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def load_tokenizer(source: str | os.PathLike[str], **arguments: Any) -> Any:
    """The tokenizer of a model, or its processor if it also takes images or sound.

    No weights are downloaded, unless they are T5's in GGUF, whose tokenizer transformers reads from the whole file.
    Takes the arguments of `from_pretrained` that say where a model is, such as `revision`, `token`, `gguf_file` and
    `config`. Others go to transformers' `AutoTokenizer`. A GGUF file's own tokenizer is used unless `config` has one.
    """
    repository, subfolder = pretrained.find(source, arguments, fetch=False)
    config = arguments.pop("config", None)
    described = repository.other(config) if isinstance(config, str | os.PathLike) else None
    if described and (pipeline_index(described.folder) or _has(described, "", _TOKENIZER_FILES)):
        repository, subfolder = described, ""
    try:
        tokenizer = _of_gguf(repository, arguments) or _of_folder(repository, subfolder, arguments)
    except HeadraceError:
        raise
    except Exception as error:  # The tokenizers library raises the base class.
        raise CheckpointError(f"{source}: the tokenizer cannot be loaded: {error}") from error
    # This is what transformers builds when the files are missing.
    if hasattr(tokenizer, "all_special_ids") and len(tokenizer) <= len(tokenizer.all_special_ids):
        raise CheckpointError(f"{source}: there are no tokenizer files. Save the model's tokenizer beside it.")
    return tokenizer


def _has(repository: Repository, subfolder: str, names: tuple[str, ...]) -> bool:
    return any((repository.folder / subfolder / name).exists() for name in names)


def _of_gguf(repository: Repository, arguments: dict[str, Any]) -> Any:
    from transformers import AutoTokenizer

    from headrace.integrations.transformers.llama_cpp import vocabulary

    metadata = repository.gguf_metadata()
    if not repository.file or not metadata:
        return None
    if not metadata.get("tokenizer.ggml.tokens"):
        if _has(repository, "", _TOKENIZER_FILES):
            return None
        raise CheckpointError(f"{repository.file}: it has no tokenizer. Pass config=, with a model that has one.")
    if (kind := metadata.get("tokenizer.ggml.model")) in vocabulary.KINDS:
        arguments.pop("trust_remote_code", None)
        return vocabulary.tokenizer(metadata, str(repository.file), arguments)
    if kind != "t5":
        raise CheckpointError(f"{repository.file}: its kind of tokenizer, {quote(kind)}, is not read. {PASS_CONFIG}")
    repository.fetch_file()
    return AutoTokenizer.from_pretrained(repository.file.parent, gguf_file=repository.file.name, **arguments)


def _of_folder(repository: Repository, subfolder: str, arguments: dict[str, Any]) -> Any:
    from transformers import AutoProcessor, AutoTokenizer

    if pipeline_index(repository.folder / subfolder):
        subfolder = f"{subfolder}/tokenizer".strip("/")
    arguments = {"trust_remote_code": False, **repository.hub_arguments, "subfolder": subfolder, **arguments}
    if _has(repository, subfolder, _PROCESSOR_FILES):
        try:
            return AutoProcessor.from_pretrained(repository.name, **arguments)
        except ImportError as error:  # Text needs neither pillow nor torchvision.
            log.warning("%s takes only text here: %s", repository.name, first_line(error))
    return AutoTokenizer.from_pretrained(repository.name, **arguments)
