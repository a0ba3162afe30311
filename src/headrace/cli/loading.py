"""The options that say which model to load and how, for `run`, `serve` and `plan`."""

import os
from dataclasses import dataclass
from typing import Annotated, Any

from typer import Argument, Option

import headrace
from headrace.cli import bars, files, shared, terminal
from headrace.errors import HeadraceError, OptionError
from headrace.integrations.sources import refuse_absent
from headrace.planning.sizes import parse_size
from headrace.runtime import spellings

_FOR_THE_TOKENIZER = ("revision", "subfolder", "config", "trust_remote_code")

Draft = Annotated[
    str | None,
    Option(
        metavar="KIND_OR_MODEL", help="Language models: speculative decoding by lookup, self, mtp or a small model."
    ),
]


@dataclass
class Loading:
    """The fields are named as the arguments of `from_pretrained`."""

    model: Annotated[str, Argument(metavar="MODEL", help="A hub name, a folder or a file.")]
    ram: Annotated[str | None, Option(metavar="SIZE", help="Most RAM for weights: 8GB, 50%, min or auto.")] = None
    vram: Annotated[
        str | None, Option(metavar="SIZE", help="Most GPU memory, as for --ram. For two: 0=8GB,1=20GB.")
    ] = None
    offload_device: Annotated[str | None, Option(metavar="DEVICE", help="A second GPU for weights: cuda:1.")] = None
    headroom: Annotated[str | None, Option(metavar="SIZE", help="What an auto budget leaves free.")] = None
    device: shared.Device = None
    dtype: Annotated[
        list[str] | None,
        Option(metavar="[COMPONENT=]DTYPE", help="The dtype to compute in, such as bfloat16. Repeatable."),
    ] = None
    storage_dtype: Annotated[
        list[str] | None,
        Option(metavar="[COMPONENT=]DTYPE", help="Hold and move weights in a narrower dtype, such as fp8. Lossy."),
    ] = None
    fused: Annotated[bool | None, Option(help="Multiply by packed weights as they are, or dequantize first.")] = None
    cpu_experts: Annotated[bool | None, Option(help="Compute the experts that are not in VRAM on the CPU.")] = None
    reader: Annotated[str | None, Option(help="How the disk is read: direct, buffered, gds or auto.")] = None
    spill_dir: Annotated[str | None, Option(metavar="DIR", help="For weights in no budget and no file.")] = None
    pin_memory: Annotated[bool | None, Option(help="Pin host memory for copies to the GPU.")] = None
    keep: Annotated[list[str] | None, Option(metavar="GLOB", help="Always on the device. Repeatable.")] = None
    stream: Annotated[list[str] | None, Option(metavar="GLOB", help="Never kept on the device. Repeatable.")] = None
    blocks_to_swap: Annotated[int | None, Option(metavar="N", min=0, help="Stream this many repeated blocks.")] = None
    swap_io_components: Annotated[
        bool | None, Option("--swap-io-components", help="Also stream the parts outside the repeated blocks.")
    ] = None
    revision: Annotated[str | None, Option(help="A branch, tag or commit on the hub.")] = None
    variant: Annotated[str | None, Option(help="A variant of the weight files, such as fp16.")] = None
    subfolder: Annotated[str | None, Option(help="The model's folder inside its repository.")] = None
    config: Annotated[
        str | None, Option(metavar="NAME_OR_FOLDER", help="Where the config is, for a file that has none beside it.")
    ] = None
    component: Annotated[
        list[str] | None, Option(metavar="NAME=FILE", help="Other weights for one part of a pipeline. Repeatable.")
    ] = None
    trust_remote_code: Annotated[
        bool | None, Option("--trust-remote-code", help="Run Python code that comes with the model.")
    ] = None

    @property
    def source(self) -> str:
        return os.path.expanduser(self.model)

    def check(self) -> None:
        """Refuses what `from_pretrained` would, as far as that can be told without torch."""
        given = self.arguments()
        parse_size("ram", given.get("ram", "auto"))
        for size in _values(spellings.split_by_gpu(given.get("vram", "auto"))):
            parse_size("vram", size)
        parse_size("headroom", given.get("headroom", "auto"), words=("auto",))
        spellings.choice("reader", given.get("reader", "auto"), spellings.READERS)
        for option in ("dtype", "storage_dtype"):
            for dtype in _values(given.get(option)):
                spellings.dtype_name(option, dtype)
        refuse_absent(self.source)

    def arguments(self) -> dict[str, Any]:
        """For `from_pretrained` or `plan`: only what the user gave."""
        converted = {
            "model": None,
            "component": None,
            "config": self.config and os.path.expanduser(self.config),
            "dtype": _dtypes("--dtype", self.dtype),
            "storage_dtype": _dtypes("--storage-dtype", self.storage_dtype),
        }
        return shared.given(**vars(self) | converted) | self._components()

    def _components(self) -> dict[str, str]:
        components = shared.parse_pairs("--component", self.component)
        for name in components.keys() & vars(self):
            raise OptionError(f"--component {name}: that is an option. Name a part, such as transformer or vae.")
        return {name: os.path.expanduser(source) for name, source in components.items()}

    def sources(self) -> list[str | None]:
        """The files, folders and hub names that the model comes from."""
        subfolder = self.subfolder and os.path.join(self.source, self.subfolder)
        return [self.source, subfolder, self.config, *self._components().values()]

    def load(self, **more: Any) -> Any:
        try:
            with bars.only_downloads():
                return headrace.from_pretrained(self.source, **self.arguments() | more)
        except ValueError as error:  # How the libraries refuse an unknown architecture, or code that is not trusted.
            raise HeadraceError(str(error)) from error

    def load_tokenizer(self) -> Any:
        from headrace.integrations.transformers.tokenizer import load_tokenizer

        options = {name: value for name, value in self.arguments().items() if name in _FOR_THE_TOKENIZER}
        with bars.only_downloads():
            return load_tokenizer(self.source, **options)


@dataclass
class Additions:
    """What joins a model that is going to run."""

    lora: Annotated[list[str] | None, Option(metavar="[COMPONENT=]FILE[:SCALE]", help="Apply a LoRA. Repeatable.")] = (
        None
    )
    draft: Draft = None

    def loras(self) -> list[files.Lora]:
        return [files.parse_lora(text) for text in self.lora or ()]

    def sources(self) -> list[str | None]:
        return [self.draft, *(lora.source for lora in self.loras())]

    def arguments(self) -> dict[str, Any]:
        return shared.given(draft=self.draft and os.path.expanduser(self.draft))

    def add_loras(self, model: Any) -> None:
        if loras := self.loras():
            from headrace.generation.adapters import add_loras

            with bars.only_downloads():
                add_loras(model, loras, terminal.note)


def is_pipeline(model: Any) -> bool:
    return not hasattr(model, "forward")


def _values(one_or_by_name: Any) -> list[Any]:
    return list(one_or_by_name.values()) if isinstance(one_or_by_name, dict) else [one_or_by_name]


def _dtypes(flag: str, texts: list[str] | None) -> str | dict[str, str] | None:
    by_name = shared.parse_pairs(flag, texts, default_name="default")
    return by_name if by_name.keys() - {"default"} else by_name.get("default")
