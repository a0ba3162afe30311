"""The arguments that several commands take."""

from typing import Annotated, Any

from typer import Argument, Context, Option

HUB_OPTIONS = ("revision", "subfolder", "trust_remote_code")
MODEL_OPTIONS = (
    *("ram", "vram", "offload_device", "headroom", "device", "dtype", "storage_dtype", "reader", "spill_dir"),
    *("keep", "stream", "blocks_to_swap", "swap_io_components", "variant", *HUB_OPTIONS),
)
"""The arguments that go to the library as they are. Commands get them from their context."""

Model = Annotated[str, Argument(metavar="MODEL", help="A hub name, a folder or a file.")]
Ram = Annotated[str | None, Option(metavar="SIZE", help="Most RAM for weights: 8GB, 50%, min or auto.")]
Vram = Annotated[str | None, Option(metavar="SIZE", help="Most GPU memory, as for --ram. For two: 0=8GB,1=20GB.")]
OffloadDevice = Annotated[str | None, Option(metavar="DEVICE", help="A second GPU that holds weights: cuda:1.")]
Headroom = Annotated[str | None, Option(metavar="SIZE", help="What an auto budget leaves free.")]
Device = Annotated[str | None, Option(help="Where the model computes: cuda, cuda:1, cpu or auto.")]
Dtype = Annotated[str | None, Option(help="The dtype to compute in, such as bfloat16.")]
StorageDtype = Annotated[
    str | None, Option(metavar="DTYPE", help="Hold and move weights in a narrower dtype, such as fp8. Lossy.")
]
Reader = Annotated[str | None, Option(help="How the disk is read: direct, buffered, gds or auto.")]
Keep = Annotated[list[str] | None, Option(metavar="GLOB", help="Always on the device. Repeatable.")]
Stream = Annotated[list[str] | None, Option(metavar="GLOB", help="Never kept on the device. Repeatable.")]
BlocksToSwap = Annotated[int | None, Option(metavar="N", help="Stream this many repeated blocks.")]
SwapIoComponents = Annotated[
    bool, Option("--swap-io-components", help="Also stream the parts outside the repeated blocks.")
]
Revision = Annotated[str | None, Option(help="A branch, tag or commit on the hub.")]
Variant = Annotated[str | None, Option(help="A variant of the weight files, such as fp16.")]
Subfolder = Annotated[str | None, Option(help="The model's folder inside its repository.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Run Python code that comes with the model.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def passed_on(context: Context, names: tuple[str, ...] = MODEL_OPTIONS) -> dict[str, Any]:
    """Those of the command's arguments that the user gave."""
    values = ((name, context.params.get(name)) for name in names)
    values = ((name, list(value) if isinstance(value, tuple) else value) for name, value in values)
    return given(**{name: value for name, value in values if value is not False and value != []})
