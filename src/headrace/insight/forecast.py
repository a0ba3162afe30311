"""A plan with what it will cost: the bytes on each link in a pass, their time, and what would shorten it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

import torch

from headrace.errors import BudgetError, OptionError
from headrace.insight import speeds
from headrace.insight.formatting import format_speed, format_time, table
from headrace.planning.plan import Need, Plan, Tier
from headrace.planning.sizes import format_size, parse_speed
from headrace.runtime.options import Options
from headrace.runtime.preview import AbsentGpu, Preview

USUAL_BUS_SPEED = 25e9
"""What PCIe 4.0 with 16 lanes delivers."""
USUAL_VRAM_SPEED = 400e9
"""That of a middling gaming GPU."""
MORE_MEMORY = (1.5, 2)
FP8 = "storage_dtype=fp8"


@dataclass(frozen=True)
class Speed:
    bytes_a_second: float
    origin: str
    """"given", "measured" or "assumed"."""


@dataclass(frozen=True)
class Cost:
    """Of one pass. Computation comes on top where it takes longer than the transfers."""

    bytes_by_tier: dict[Tier, int]
    disk_bytes_per_pass: int
    bus_bytes_per_pass: int
    transfer_seconds_per_pass: float
    limit: str
    """"disk", "bus", or "compute" if nothing has to move."""

    @classmethod
    def of(cls, plan: Plan, component: str, links: Mapping[str, Speed]) -> "Cost":
        moved = _moved(plan)
        seconds = {link: nbytes / links[link].bytes_a_second for link, nbytes in moved.items() if nbytes}
        limit = max(seconds, key=seconds.__getitem__, default="compute")
        return cls(plan.bytes_by_tier(component), moved["disk"], moved["bus"], seconds.get(limit, 0.0), limit)


@dataclass(frozen=True, repr=False)
class Forecast(Plan):
    """The plan for the turn of the largest component, which is what its own figures are about."""

    main: str
    components: Mapping[str, Cost]
    """Each in its own turn."""
    what_if: Mapping[str, Cost]
    links: Mapping[str, Speed]
    memory_speed: Speed | None
    """Of the device's own memory. Only for a mixture of experts."""

    @property
    def tokens_per_second(self) -> float | None:
        """Of a mixture of experts, if all are equally likely. A layer's reads and its products come in turn."""
        if self.memory_speed is None:
            return None
        return 1 / (self.transfer_seconds_per_pass + self.bytes_used_per_pass / self.memory_speed.bytes_a_second)

    @property
    def transfer_seconds_per_pass(self) -> float:
        return self.components[self.main].transfer_seconds_per_pass

    @property
    def limit(self) -> str:
        return self.components[self.main].limit

    def to_dict(self) -> dict[str, Any]:
        """What `headrace plan --json` prints."""
        return {
            "device": self.device,
            "budgets": dict(self.budgets),
            "bytes_in_use": {tier: self.bytes_in_use(tier) for tier in self.budgets},
            **asdict(self.components[self.main]),
            "tokens_per_second": self.tokens_per_second,
            "main_component": self.main,
            "links": {link: asdict(speed) for link, speed in self.links.items()},
            "components": {name: asdict(cost) for name, cost in self.components.items()},
            "what_if": {name: asdict(cost) for name, cost in self.what_if.items()},
        }

    def __str__(self) -> str:
        budgets = (f"{format_size(size)} of {tier.upper()}" for tier, size in self.budgets.items())
        parts = [f"On {self.device}, in {' and '.join(budgets)}:", self._table("", self.components)]
        who = f"A pass of {self.main}" if self.main else "A pass"
        has_experts = self.memory_speed is not None
        if self.limit == "compute":
            verdict = f"{who} moves no weights, so only computation limits it."
        else:
            time = f"{'roughly' if has_experts else 'at least'} {format_time(self.transfer_seconds_per_pass)}"
            verdict = f"{who} takes {time}: the {self.limit} limits it."
        for link, speed in self.links.items():
            verdict += f"\nThe {link} moves {format_speed(speed.bytes_a_second)} ({speed.origin})."
        for tier in self.budgets:
            if buffers := self._buffers(tier):
                verdict += f"\nBuffers for streaming take {format_size(buffers)} of the {tier.upper()}."
        if len(self.components) > 1 and self.main:
            verdict += "\nComponents take turns, and each row shows one in its own turn."
        if self.memory_speed is not None:
            memory = f"{format_speed(self.memory_speed.bytes_a_second)} ({self.memory_speed.origin})"
            verdict += (
                f"\nExpect up to {self.tokens_per_second:.1f} tokens/s: a token multiplies by "
                f"{format_size(self.bytes_used_per_pass)} of weights, in memory that delivers {memory}."
                "\nThis takes all experts to be equally likely. Real routing reads less, and a prompt more."
            )
        parts += [verdict, self._table("with", self.what_if)] if self.what_if else [verdict]
        if FP8 in self.what_if and self.what_if[FP8].disk_bytes_per_pass:
            parts[-1] += "\nstorage_dtype narrows weights after they are read. A checkpoint in fp8 would read less."
        return "\n\n".join(parts)

    __repr__ = __str__

    def _table(self, title: str, costs: Mapping[str, Cost]) -> str:
        tiers, has_bus = [*self.budgets, Tier.DISK], self.device_tier is Tier.VRAM
        rows = [[title, *(f"in {tier}" for tier in self.budgets), "on disk", "read"]]
        rows[0] += [*["copied"] * has_bus, "least time", "limit"]
        for name, cost in costs.items():
            sizes = [cost.bytes_by_tier[tier] for tier in tiers]
            sizes += [cost.disk_bytes_per_pass, *[cost.bus_bytes_per_pass] * has_bus]
            time = format_time(cost.transfer_seconds_per_pass)
            rows.append([name or "weights", *map(format_size, sizes), time, cost.limit])
        return table(rows)


def parse_speeds(**given: object) -> dict[str, Speed]:
    """By link."""
    return {
        link: Speed(parse_speed(f"{link}_speed", value), "given") for link, value in given.items() if value is not None
    }


def forecast(
    preview_with: Callable[[Options], Preview],
    options: Options,
    given: Mapping[str, Speed],
    download_folder: Path | None,
) -> Forecast:
    """`download_folder` is the folder that the weights would be downloaded to, if they are not here."""
    preview = preview_with(options)
    plans = {name: preview.plan_for(name) for name in preview.roots}
    main = max(plans, key=lambda name: sum(plans[name].bytes_by_tier(name).values()))
    plan = plans[main]
    others = dict(_more_memory(preview, main, plan))
    if any(_moved(plan).values()) and not options.storage_dtype:
        with suppress(BudgetError):
            narrow = preview_with(replace(options, storage_dtype={"default": torch.float8_e4m3fn}))
            if (fp8 := narrow.plan_for(main, plan.budgets)).bytes_by_tier() != plan.bytes_by_tier():
                others[FP8] = fp8

    used = {
        link for variant in (*plans.values(), *others.values()) for link, nbytes in _moved(variant).items() if nbytes
    }
    links = {
        link: given.get(link) or _find_speed(link, preview, download_folder) for link in sorted(used, reverse=True)
    }
    costs = {name: Cost.of(variant, name, links) for name, variant in plans.items()}
    if "" in plans:  # Beside a model without a name there is only its draft, which stays resident and has no turn.
        costs |= {name: Cost(plan.bytes_by_tier(name), 0, 0, 0.0, "compute") for name in plans if name}
    return Forecast(
        **{field.name: getattr(plan, field.name) for field in fields(Plan)},
        main=main,
        components=costs,
        what_if={name: Cost.of(variant, main, links) for name, variant in others.items()},
        links=links,
        memory_speed=_memory_speed(preview) if any(block.need is Need.ROUTED for block in plan.blocks) else None,
    )


def _more_memory(preview: Preview, main: str, plan: Plan) -> Iterator[tuple[str, Plan]]:
    """Larger budgets for each tier, as far as they change what moves."""
    for tier, budget in ((tier, budget) for tier, budget in plan.budgets.items() if tier is not Tier.VRAM2):
        moved, link = _moved(plan), "bus" if tier is Tier.VRAM else "disk"
        for size in (int(budget * factor) for factor in MORE_MEMORY):
            with suppress(BudgetError):
                if moved[link] and _moved(larger := preview.plan_for(main, {tier: size})) != moved:
                    moved = _moved(larger)
                    yield f"{tier}={format_size(size)}", larger


def _moved(plan: Plan) -> dict[str, int]:
    return {"disk": plan.disk_bytes_per_pass, "bus": plan.bus_bytes_per_pass}


def _memory_speed(preview: Preview) -> Speed:
    if isinstance(preview.backend, AbsentGpu):
        return Speed(USUAL_VRAM_SPEED, "assumed")
    return Speed(speeds.memory_speed(preview.backend), "measured")


def _find_speed(link: str, preview: Preview, download_folder: Path | None) -> Speed:
    if link == "bus":
        if isinstance(preview.backend, AbsentGpu):
            return Speed(USUAL_BUS_SPEED, "assumed")
        return Speed(speeds.bus_speed(preview.backend), "measured")
    if download_folder is None and (files := preview.files):
        return Speed(speeds.disk_speed(files, preview.options.reader), "measured")
    try:
        with speeds.files_to_time(download_folder or Path.home()) as files:
            return Speed(speeds.disk_speed(files, preview.options.reader), "measured")
    except OSError as error:
        raise OptionError(f"The disk's speed cannot be measured ({error}). Give it with disk_speed=.") from error
