"""llama.cpp as a peer, through llama-cpp-python, behind as much of a transformers model as `steps` uses."""

import ctypes
import importlib.util
import logging
import sys
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

import numpy as np
import torch

from benchmarks.spec import Contender, Model, Workload

NAME = "llama.cpp"


def installed() -> bool:
    return importlib.util.find_spec("llama_cpp") is not None


@cache
def library() -> ModuleType:
    import llama_cpp

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    llama_cpp.llama_backend_init()
    return llama_cpp


def build() -> str:
    """How the library was built. One that lacks this machine's vector instructions is refused."""
    features = library().llama_print_system_info().decode().split("|")
    features = [feature.removeprefix("CPU :").removesuffix("= 1 ").strip() for feature in features if feature.strip()]
    widest = torch.backends.cpu.get_cpu_capability()
    needed = widest if widest in ("AVX2", "AVX512") else "NEON"
    if needed not in features:
        sys.exit(
            f"This llama.cpp was built without {needed}, so it would be far slower than its users' builds. Compile it "
            "here: pip install --force-reinstall --no-cache-dir --no-deps --no-binary :all: llama-cpp-python"
        )
    return f"llama-cpp-python {library().__version__}, built with {', '.join(features)}"


def quantize(source: Path, target: Path) -> None:
    """To Q4_K_M."""
    settings = library().llama_model_quantize_default_params()
    settings.ftype, settings.nthread = library().LLAMA_FTYPE_MOSTLY_Q4_K_M, torch.get_num_threads()
    if library().llama_model_quantize(bytes(source), bytes(target), ctypes.byref(settings)):
        raise RuntimeError(f"llama.cpp could not quantize {source}.")


def in_ram(model: Model) -> list[Contender]:
    """With flash attention and without, since either may be the quicker."""
    return [
        _contender(NAME, model, "Its defaults, which repack the weights for this CPU."),
        _contender(f"{NAME}-no-flash", model, "Without flash attention.", flash_attention=False),
    ]


def beyond_ram(model: Model) -> Contender:
    note = "The file is mapped, and not repacked, which would copy it. It has all the free RAM."
    return _contender(NAME, model, note, repack=False)


def _contender(name: str, model: Model, note: str, **settings: bool) -> Contender:
    return Contender(
        name,
        partial(_load, **settings),
        imports=["llama_cpp"],
        peer=True,
        reads_ahead=True,
        same_output=False,
        note=f"{build()}. {note}" if installed() else "",
        model=replace(model, library=__name__, class_name=LlamaCpp.__name__),
    )


def _load(workload: Workload, scratch: Path, **settings: bool) -> torch.nn.Module:
    return LlamaCpp(workload.model.source, **settings)


@dataclass
class _Cache:
    """The first `length` positions of a context's KV cache. Decoding after them removes any others."""

    context: int
    length: int = 0
    layers: tuple[()] = ()

    def crop(self, change: int) -> None:
        self.length += change


class LlamaCpp(torch.nn.Module):
    def __init__(self, path: Path, repack: bool = True, flash_attention: bool = True) -> None:
        super().__init__()
        llama = library()
        settings = llama.llama_model_default_params()
        settings.n_gpu_layers, settings.use_extra_bufts = 0, repack
        self._model = llama.llama_model_load_from_file(bytes(path), settings)
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {path}.")
        self.config = SimpleNamespace(vocab_size=llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(self._model)))
        self._flash_attention = flash_attention
        # By the shape of their prompt, so that cases can take turns, and a timed prompt does not pay for a new one.
        self._contexts: dict[torch.Size, int] = {}

    def forward(self, input_ids: torch.Tensor, past_key_values: _Cache | None = None, **_: object) -> dict[str, object]:
        """Gives the logits of each row's last token."""
        llama = library()
        cache = past_key_values or _Cache(self._context(input_ids.shape))
        memory = llama.llama_get_memory(cache.context)
        llama.llama_memory_seq_rm(memory, -1, cache.length, -1)
        rows, length = input_ids.shape
        batch = llama.llama_batch_init(rows * length, 0, 1)
        batch.n_tokens = rows * length
        for index, token in enumerate(input_ids.flatten().tolist()):
            row, column = divmod(index, length)
            batch.token[index], batch.pos[index] = token, cache.length + column
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, row
            batch.logits[index] = column == length - 1
        status = llama.llama_decode(cache.context, batch)
        llama.llama_batch_free(batch)
        if status:
            raise RuntimeError(f"llama_decode returned {status}.")
        cache.length += length
        logits = np.ctypeslib.as_array(llama.llama_get_logits(cache.context), (rows, 1, self.config.vocab_size))
        return _Output(logits=torch.from_numpy(logits.copy()), past_key_values=cache)

    def _context(self, shape: torch.Size) -> int:
        if shape not in self._contexts:
            llama, (rows, length) = library(), shape
            settings = llama.llama_context_default_params()
            settings.n_seq_max, settings.n_ctx = rows, rows * 256 * (length // 256 + 1)  # Its own rounding.
            settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
            if not self._flash_attention:
                settings.flash_attn_type = llama.LLAMA_FLASH_ATTN_TYPE_DISABLED
            if not (context := llama.llama_init_from_model(self._model, settings)):
                raise RuntimeError("llama.cpp could not make a context.")
            self._contexts[shape] = context
        return self._contexts[shape]

    def close(self) -> None:
        while self._contexts:
            library().llama_free(self._contexts.popitem()[1])
        library().llama_model_free(self._model)


class _Output(dict):
    @property
    def logits(self) -> torch.Tensor:
        return self["logits"]
