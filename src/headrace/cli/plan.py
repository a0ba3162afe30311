"""`headrace plan`: what would live where and what a pass would cost, before any weight is downloaded or read."""

import json
import os
from typing import Annotated

from typer import Context, Option

import headrace
from headrace.cli import bars, shared, terminal


def plan(
    context: Context,
    model: shared.Model,
    ram: shared.Ram = None,
    vram: shared.Vram = None,
    offload_device: shared.OffloadDevice = None,
    headroom: shared.Headroom = None,
    device: shared.Device = None,
    dtype: shared.Dtype = None,
    storage_dtype: shared.StorageDtype = None,
    reader: shared.Reader = None,
    keep: shared.Keep = None,
    stream: shared.Stream = None,
    blocks_to_swap: shared.BlocksToSwap = None,
    swap_io_components: shared.SwapIoComponents = False,
    revision: shared.Revision = None,
    variant: shared.Variant = None,
    subfolder: shared.Subfolder = None,
    trust_remote_code: shared.TrustRemoteCode = False,
    disk_speed: Annotated[str | None, Option(metavar="SPEED", help="Such as 3.5GB/s. Measured unless given.")] = None,
    bus_speed: Annotated[str | None, Option(metavar="SPEED", help="From RAM to the GPU, as for --disk-speed.")] = None,
    as_json: shared.Json = False,
) -> None:
    """Say whether a model fits and how fast it can be, from its headers alone."""
    options = shared.passed_on(context) | shared.given(disk_speed=disk_speed, bus_speed=bus_speed)
    with terminal.plain_errors():
        with bars.only_downloads():
            forecast = headrace.plan(os.path.expanduser(model), **options)
        terminal.out(f"{json.dumps(forecast.to_dict(), indent=2) if as_json else forecast}\n")
