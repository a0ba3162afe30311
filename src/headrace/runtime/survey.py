"""Looks at a model and proposes how to run it: its weights, tables, blocks and plan. The model stays as it is."""

from collections import Counter
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass

import torch

from headrace.errors import BudgetError
from headrace.planning.plan import Plan, Tier
from headrace.planning.rings import block_limit
from headrace.runtime.experts.finding import find_tables
from headrace.runtime.experts.tables import Table
from headrace.runtime.gate import is_compiled
from headrace.runtime.model.blocks import Block, GatedModule, Tree, group
from headrace.runtime.model.inventory import Found, Inventory
from headrace.runtime.model.selection import Roots, Selection, within
from headrace.runtime.model.weights import Weight
from headrace.runtime.policy.governor import Governor
from headrace.tensors.storage import LazyStorage


@dataclass
class Proposal:
    governor: Governor
    inventory: Inventory
    gated_modules: list[GatedModule]
    blocks: list[Block]
    tables: dict[Weight, Table]
    more_tables: bool
    """Whether there will be more tables once this has been carried out."""
    room: dict[Tier, int]
    plan: Plan

    def spill_first(self) -> None:
        for weight in self.inventory.weights:
            if self.plan.tiers.get(weight.name) is Tier.DISK:
                self.inventory.spill(weight)


def survey(
    roots: Roots,
    found: list[Found],
    inventory: Inventory,
    governor: Governor,
    selection: Selection,
    known_tables: Mapping[LazyStorage, Table],
    routed: Container[int],
    spill_tables: bool = False,
) -> Proposal:
    store, budgets, weights = governor.store, governor.budgets, inventory.weights
    earlier = {weight.name: weight for weight in store.weights}
    uncounted: Counter[Tier] = Counter()
    for weight in weights:
        if before := earlier.get(weight.name):
            weight.rank, weight.uses = before.rank, before.uses
        for data in (weight.storage.data, weight.storage.host):
            if data is not None and not store.ledger.counts(data) and (tier := budgets.tier_on(data.device)):
                uncounted[tier] += data.numel()
    store.tiers.check_readable(weights)
    fixed = {name: inventory.fixed[name] for name in roots}
    budgets.weights = sum(weight.storage.held_bytes for weight in weights) + sum(fixed.values())
    room, tree = governor.room(uncounted), Tree(roots, weights)

    # A model that fits runs its own kernels on whole weights, unless it would have to dequantize them.
    candidates = [weight for weight in weights if weight.storage.packed or budgets.weights > room[budgets.top]]
    spill = inventory.spill if spill_tables else None
    tables, more_tables = find_tables(found, candidates, known_tables, store.used_whole, spill)
    partial = {weight: table.rows for weight, table in tables.items()}
    for weight, rows in partial.items():
        for row in rows:
            row.dequantizes = weight.dequantizes
    compiled = {module for root in roots.values() for module in root.modules() if is_compiled(module)}
    inside_compiled = set(map(id, within(list(compiled))))
    for weight in weights:
        if weight.storage.packed and any(slot.module_id in inside_compiled for slot in weight.slots):
            weight.dequantizes = True

    def cut(limit: int, whole_if_compiled: bool) -> Proposal:
        gated_modules = tree.cut(
            limit, lambda module: module in selection.whole or (whole_if_compiled and module in compiled), partial
        )
        for gated in gated_modules if compiled else ():
            inside = gated.module.modules() if gated.is_block else [gated.module]
            gated.has_compiled_code = not compiled.isdisjoint(inside)
        blocks = group(gated_modules, partial, routed)
        plan = governor.fit(blocks, fixed, room)
        return Proposal(governor, inventory, gated_modules, blocks, tables, more_tables, room, plan)

    with suppress(BudgetError):
        return cut(block_limit(budgets.weights, room, governor.has_slow_disk), whole_if_compiled=True)
    try:
        return cut(0, whole_if_compiled=False)
    except BudgetError as error:
        if more_tables and not spill_tables:  # They need far less room once they are in a file.
            return survey(roots, found, inventory, governor, selection, known_tables, routed, spill_tables=True)
        reasons = [f"{weight.name!r} is needed whole" for weight in weights if weight.storage in store.used_whole][:1]
        reasons += [f"{weight.name!r} is to stay on the device" for weight in weights if weight.keep][:1]
        store.used_whole.clear()  # The next call may not need them so.
        because = f" That is more than it would be, because {' and '.join(reasons)}." if reasons else ""
        raise BudgetError(f"{error}{because}", error.option, error.minimum) from None


def device_of(found: list[Found], default: torch.device) -> torch.device:
    """The user may have moved the model. The engine follows the bulk of it."""
    bytes_on: Counter[torch.device] = Counter()
    for tensor in found:
        bytes_on[tensor.value.device] += tensor.nbytes
    return max(bytes_on, key=bytes_on.__getitem__, default=default)
