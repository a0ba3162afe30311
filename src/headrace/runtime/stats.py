"""What a model has moved and held."""

import logging
from collections import Counter, defaultdict
from dataclasses import dataclass, field

import torch

from headrace.backends import Backend
from headrace.planning.plan import Need, Plan, Tier
from headrace.planning.sizes import format_size
from headrace.runtime.memory.store import Store
from headrace.runtime.model.weights import Weight
from headrace.tensors.spill import Spill
from headrace.transfer.ledger import Ledger

log = logging.getLogger("headrace")


@dataclass
class Record:
    """What a handle can still tell after the model is gone."""

    ledger: Ledger
    spill: Spill
    plan: Plan = None  # type: ignore[assignment]


@dataclass
class BlockStats:
    """Totals. On CUDA, all times but the reads' come from the device's events, for a sample of the calls."""

    calls: int = 0
    bytes_read: int = 0
    read_seconds: float = 0.0
    copy_seconds: float = 0.0
    wait_seconds: float = 0.0
    compute_seconds: float = 0.0


@dataclass(frozen=True)
class Stats:
    """Counted since `offload`, loading included."""

    bytes_read: int
    """From files, prefetches included."""
    bytes_to_device: int
    """To a GPU."""
    bytes_spilled: int
    """Written to the spill file."""
    stall_seconds: float
    """Time that the calling thread waited for reads."""
    misses: int
    """Blocks that were needed before their read had begun."""
    ram_bytes: int
    vram_bytes: int
    """With `ram_bytes`: held now for weights, rings included."""
    peak_ram_bytes: int
    peak_vram_bytes: int
    vram2_bytes: int
    peak_vram2_bytes: int
    """Of the offload device."""
    bytes_by_module: dict[str, dict[str, int]] = field(repr=False)
    """For each block, the bytes whose fastest copy is now in "vram", "vram2" if there is one, "ram" or on "disk"."""
    bytes_loaded: int
    """Of the blocks' weights, those that are resident on the device."""
    bytes_deferred: int
    """Those that are brought when they are needed."""
    bytes_saved: int
    """How much less of the device's memory is held than the plain model's weights would take."""
    passes: int
    blocks: dict[str, BlockStats] = field(repr=False)


def collect(record: Record, store: Store | None) -> Stats:
    ledger, plan, tables = record.ledger, record.plan, tables_of(record.plan)
    by_module: dict[str, dict[str, int]] = {}
    plain = sum(plan.fixed.values()) if store else 0
    for block in store.blocks if store else ():
        if block.name not in tables:
            plain += sum(weight.storage.nbytes for weight in block.weights)
        if not block.split:
            tiers = by_module.setdefault(tables.get(block.name, block.name), {tier.value: 0 for tier in plan.all_tiers})
            for weight in block.weights:
                tiers[_tier_now(weight, ledger.offload_device)] += weight.storage.held_bytes
    totals = sum(map(Counter, by_module.values()), Counter[str]())

    ledger.journal.settle()
    blocks: defaultdict[str, BlockStats] = defaultdict(BlockStats)
    for name, tally in ledger.journal.tallies.copy().items():
        total = blocks[tables.get(name, name)]
        total.calls += tally.calls.count
        total.bytes_read += tally.bytes_read
        total.read_seconds += tally.read_seconds
        total.copy_seconds += tally.copies.seconds * tally.copies.scale
        total.wait_seconds += tally.calls.waited * tally.calls.scale + tally.waited
        total.compute_seconds += tally.calls.seconds * tally.calls.scale
    return Stats(
        bytes_read=ledger.bytes_read,
        bytes_to_device=ledger.bytes_to_device,
        bytes_spilled=record.spill.bytes_written,
        stall_seconds=ledger.stall_seconds,
        misses=ledger.misses,
        ram_bytes=ledger.ram.held,
        vram_bytes=ledger.vram.held,
        peak_ram_bytes=ledger.ram.peak,
        peak_vram_bytes=ledger.vram.peak,
        vram2_bytes=ledger.vram2.held,
        peak_vram2_bytes=ledger.vram2.peak,
        bytes_by_module=by_module,
        bytes_loaded=totals[plan.device_tier],
        bytes_deferred=totals.total() - totals[plan.device_tier],
        bytes_saved=max(plain - (ledger.vram if plan.device_tier is Tier.VRAM else ledger.ram).held, 0),
        passes=ledger.journal.passes,
        blocks=dict(blocks),
    )


def tables_of(plan: Plan) -> dict[str, str]:
    """For each block that is a row of a table of experts, the table's name. Reports sum the rows under it."""
    routed = (block for block in plan.blocks if block.need is Need.ROUTED and block.name == block.weights[0].name)
    parts = ((block.name, *block.name.rpartition(".")) for block in routed)
    return {name: table for name, table, _, row in parts if row.isdigit()}


def _tier_now(weight: Weight, offload_device: torch.device | None) -> Tier:
    storage = weight.storage
    if storage.is_resident:
        return Tier.RAM if storage.device.type == "cpu" else Tier.VRAM
    return Tier.DISK if storage.host is None else Tier.VRAM2 if storage.host.device == offload_device else Tier.RAM


def end_pass(ledger: Ledger, backend: Backend, component: str, began: float) -> None:
    """Count a pass, and log a summary after 1, 2, 4 and so on of them."""
    ledger.journal.end_pass(component, began, backend)
    if (passes := ledger.journal.passes).bit_count() == 1:
        sizes = map(format_size, (ledger.bytes_read, ledger.bytes_to_device, ledger.ram.peak, ledger.vram.peak))
        message = "After pass %d: %d misses, %.2f s waited, %s read, %s copied, at most %s of RAM and %s of VRAM."
        log.info(message, passes, ledger.misses, ledger.stall_seconds, *sizes)
