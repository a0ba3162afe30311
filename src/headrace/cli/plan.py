"""`headrace plan`: what would live where and what a pass would cost, before any weight is downloaded or read."""

import json
from typing import Annotated

from typer import Option

import headrace
from headrace.cli import bars, shared, terminal
from headrace.cli.loading import Additions, Draft, Loading
from headrace.planning.sizes import parse_speed


@shared.with_groups
def plan(
    loading: Loading,
    draft: Draft = None,
    disk_speed: Annotated[str | None, Option(metavar="SPEED", help="Such as 3.5GB/s. Measured unless given.")] = None,
    bus_speed: Annotated[str | None, Option(metavar="SPEED", help="From RAM to the GPU, as for --disk-speed.")] = None,
    as_json: shared.Json = False,
) -> None:
    """Say whether a model fits and how fast it can be, from its headers alone."""
    with terminal.plain_errors():
        loading.check()
        given = shared.given(disk_speed=disk_speed, bus_speed=bus_speed)
        speeds = {option: parse_speed(option, text) for option, text in given.items()}
        terminal.starting(f"Reading the headers of {loading.model}")
        with bars.only_downloads():
            forecast = headrace.plan(
                loading.source, **loading.arguments() | Additions(draft=draft).arguments() | speeds
            )
        terminal.out(f"{json.dumps(forecast.to_dict(), indent=2) if as_json else forecast}\n")
