"""From a path to its tensors: a file, a shard index, or a folder that holds either."""

import json
import os
import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from headrace.errors import CheckpointError
from headrace.formats import gguf, pickled, safetensors
from headrace.formats.messages import MAX_HEADER_BYTES, quote, some
from headrace.tensors.file import File

_INDEX_NAME = re.compile(r"\.(safetensors|bin)(\.[^.]+)?\.index(\.[^.]+)?\.json$", re.IGNORECASE)
_SHARD_NAME = re.compile(r"-\d+-of-0*([2-9]|[1-9]\d+)\.")  # One of two or more.
_GGUF_ENDING = re.compile(r"(-\d{5}-of-\d{5})?\.gguf$", re.IGNORECASE)
_NO_GGUF_MODEL = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$|mmproj|^mtp-|^imatrix|\.imatrix|^\.", re.IGNORECASE)
"""Later parts, and what lies beside a model: its vision tower, its prediction head and the quantizer's statistics."""
_NOT_IN_FILE_NAMES = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_OTHER_FORMATS = (".bin", ".ckpt", ".pt", ".pth")

Header = tuple[dict[str, Any], dict[str, Any]]
"""Each tensor's `Entry`, or its `Pickled` in a file of torch.save, and the metadata."""


def weight_file_names(variant: str | None = None) -> list[str]:
    """The names under which transformers and diffusers save weights, in order of preference."""
    infix = f".{variant}" if variant else ""
    return [
        name
        for first, suffix in (("model", "safetensors"), ("pytorch_model", "bin"))
        for stem in (first, "diffusion_pytorch_model")
        for name in (f"{stem}{infix}.{suffix}", f"{stem}.{suffix}.index{infix}.json")
    ]


def shard_names(index_path: str | os.PathLike[str]) -> list[str]:
    """The files that an index refers to, relative to its folder and known to be inside it."""
    return sorted(set(_read_index(_expand(index_path)).values()))


def gguf_models(names: Iterable[str]) -> list[str]:
    """Of the files of a folder or a repository, one for each model in GGUF."""
    return sorted(
        name for name in names if _GGUF_ENDING.search(name) and not _NO_GGUF_MODEL.search(PurePosixPath(name).name)
    )


def choose_gguf(models: list[str], tag: str, where: str) -> str:
    """The one model whose name has the tag, such as Q4_K_M, as a whole word."""
    word = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", re.IGNORECASE)
    fitting = [name for name in models if not tag or word.search(name)]
    # Beside Q4_K_M there may be UD-Q4_K_M, Unsloth's variant of it, which has that as its own tag.
    fitting = [name for name in fitting if not tag or f"ud-{tag}".lower() not in name.lower()] or fitting
    if len(fitting) == 1:
        return fitting[0]
    if not models:
        raise CheckpointError(f"{where} has no GGUF model, so the tag {quote(tag)} names nothing. Leave it out.")
    stems = [_GGUF_ENDING.sub("", PurePosixPath(name).name) for name in fitting or models]
    shared = len(re.sub(r"[^-.]*$", "", os.path.commonprefix(stems)))  # noqa: RUF071
    tags = [stem[shared:] for stem in stems] if len(set(stems)) == len(stems) else fitting or models
    cause = "several GGUF models" if fitting else "no GGUF model"
    raise CheckpointError(
        f"{where} has {cause}{f' with the tag {quote(tag)}' if tag else ''}. "
        f"Name one as in {quote(f'{where}:{tags[0]}')}. The tags are {', '.join(map(quote, tags))}."
    )


def read_entries(path: str | os.PathLike[str], variant: str | None = None, whole: bool = False) -> Header:
    """The tensors and the metadata of a checkpoint. `variant` chooses among the files of a folder."""
    found = _expand(path)
    if os.path.isdir(found):
        found = found / _choose(found, variant)
    if found.suffix.lower() == ".json":
        return _read_shards(found)
    return read_header(File(found), whole)


def read_header(file: File, whole: bool = False) -> Header:
    """The format is told from the content."""
    start = bytes(file.read(0, min(file.size, 64)))
    if start.startswith(gguf.MAGIC):
        return gguf.read_header(file)
    if start.startswith(pickled.MAGICS) and not safetensors.is_safetensors(start):
        return pickled.read_header(file, whole)
    return safetensors.read_header(file)


def _expand(path: str | os.PathLike[str]) -> Path:
    if not os.fspath(path) or "\0" in os.fspath(path):  # Path("") would mean the working directory.
        raise CheckpointError(f"{quote(os.fspath(path))} is not a path. Name a file, a shard index or a folder.")
    return Path(os.path.expanduser(path))


def _choose(folder: Path, variant: str | None) -> str:
    try:
        names = sorted(name for name in os.listdir(folder) if not name.startswith("."))
    except OSError as error:
        raise CheckpointError(f"{folder}: cannot be listed ({error.strerror}).") from error
    for name in weight_file_names(variant):
        if name in names:
            return name

    indexes = [name for name in names if _INDEX_NAME.search(name)]
    files = [name for name in names if name.lower().endswith(".safetensors")]
    files = files or [name for name in names if name.lower().endswith(_OTHER_FORMATS)] + gguf_models(names)
    if not indexes and not files:
        raise CheckpointError(f"{folder}: no safetensors file here, nor other weights. Name their folder or file.")

    candidates = _of_variant(indexes, variant) or _of_variant(files, variant)
    if not candidates:
        raise CheckpointError(
            f"{folder}: no weights of the variant {variant!r}. It has {some(indexes + files)}: "
            "name one of them, or change the variant."
        )
    if all(_SHARD_NAME.search(name) and not name.endswith(".gguf") for name in candidates):
        raise CheckpointError(f"{folder}: the index of {some(candidates)} is missing. Download the model again.")
    if len(candidates) > 1:
        raise CheckpointError(f"{folder}: several checkpoints are here: {some(candidates)}. Name one of them.")
    return candidates[0]


def _of_variant(names: list[str], variant: str | None) -> list[str]:
    return [name for name in names if not variant or re.search(rf"\.{re.escape(variant)}[.-]", name)]


def _read_index(path: Path) -> dict[str, str]:
    """The shard of each tensor."""
    file = File(path)
    if file.size > MAX_HEADER_BYTES:
        raise CheckpointError(f"{path}: {file.size:,} bytes is too much for an index, of at most {MAX_HEADER_BYTES:,}.")
    raw = file.read(0, file.size)
    if raw.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path}: this is a git-lfs pointer, not the index. Run `git lfs pull` there.")
    try:
        index = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path}: the index is not valid JSON ({error}). Download it again.") from error
    shard_of = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shard_of, dict) or not shard_of:
        raise CheckpointError(f"{path}: not a shard index, as it has no weight_map. Name the weights or their folder.")

    checked: set[str] = set()
    for tensor, shard in shard_of.items():
        if isinstance(shard, str) and shard in checked:
            continue
        if fault := _shard_name_fault(shard):
            raise CheckpointError(
                f"{path}: tensor {quote(tensor)} is in {quote(shard)}, which {fault}. "
                "An index may only name files in its own folder."
            )
        checked.add(shard)
    return shard_of


def _shard_name_fault(shard: object) -> str | None:
    if not isinstance(shard, str) or not shard or _NOT_IN_FILE_NAMES.search(shard):
        return "is not a file name"
    # Judged by name, because the hub's cache links every shard to a file elsewhere. Windows paths know both slashes.
    name = PureWindowsPath(shard)
    return "is outside the folder" if name.anchor or ".." in name.parts else None


def _read_shards(index_path: Path) -> Header:
    shard_of = _read_index(index_path)
    shards: dict[str, dict[str, Any]] = {}
    metadata: dict[str, Any] = {}
    for tensor, shard in shard_of.items():
        if shard not in shards:
            path = index_path.parent / shard
            if not os.path.exists(path):
                raise CheckpointError(
                    f"{index_path}: the shard {quote(shard)}, with tensor {quote(tensor)}, is missing. "
                    "Download the model again."
                )
            shards[shard], shard_metadata = read_header(File(path))
            metadata.update(shard_metadata)
        if tensor not in shards[shard]:
            raise CheckpointError(
                f"{index_path}: tensor {quote(tensor)} is listed in {quote(shard)}, which does not have it. "
                "The files may be of different versions: download the model again."
            )
    # As in transformers, tensors that the index leaves out still count. Where two shards have a name, it decides.
    entries = {tensor: entry for shard_entries in shards.values() for tensor, entry in shard_entries.items()}
    entries.update((tensor, shards[shard][tensor]) for tensor, shard in shard_of.items())
    return entries, metadata
