"""Looks at a model and proposes how to run it: its weights, tables, blocks and plan. Changes nothing."""

from collections import Counter
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass

import torch

from headrace.errors import BudgetError
from headrace.planning.plan import Plan, Tier
from headrace.planning.rings import block_limit
from headrace.runtime.experts.tables import Table, find_tables
from headrace.runtime.gate import is_compiled
from headrace.runtime.memory.weights import Weight
from headrace.runtime.model.blocks import Block, Site, Tree, group
from headrace.runtime.model.inventory import Found, Inventory
from headrace.runtime.model.selection import Roots, Selection
from headrace.runtime.policy.governor import Governor
from headrace.tensors.cell import Cell


@dataclass
class Proposal:
    governor: Governor
    inventory: Inventory
    sites: list[Site]
    blocks: list[Block]
    tables: dict[Weight, Table]
    more_tables: bool
    """Whether there will be more tables once this has been carried out."""
    room: dict[Tier, int]
    plan: Plan


def survey(
    roots: Roots,
    found: list[Found],
    inventory: Inventory,
    governor: Governor,
    selection: Selection,
    known_tables: Mapping[Cell, Table],
    routed: Container[int],
) -> Proposal:
    store, budgets, weights = governor.store, governor.budgets, inventory.weights
    earlier = {weight.name: weight for weight in store.weights}
    uncounted: Counter[Tier] = Counter()
    for weight in weights:
        if before := earlier.get(weight.name):
            weight.rank, weight.uses = before.rank, before.uses
        for data in (weight.cell.data, weight.cell.host):
            if data is not None and not store.ledger.counts(data) and (tier := budgets.tier_on(data.device)):
                uncounted[tier] += data.numel()
    store.residence.check_readable(weights)
    fixed = {name: inventory.fixed[name] for name in roots}
    budgets.weights = sum(weight.cell.nbytes for weight in weights) + sum(fixed.values())
    room, tree = governor.room(uncounted), Tree(roots, weights)

    # A model that fits runs its own kernels on whole weights, unless it would have to widen them.
    candidates = [weight for weight in weights if weight.packing or budgets.weights > room[budgets.top]]
    tables, more_tables = find_tables(found, candidates, known_tables, store.used_whole)
    partial = {weight: table.rows for weight, table in tables.items()}

    def cut(limit: int, whole_if_compiled: bool) -> Proposal:
        sites = tree.cut(
            limit, lambda each: each in selection.whole or (whole_if_compiled and is_compiled(each)), partial
        )
        blocks = group(sites, partial, routed)
        plan = governor.fit(blocks, fixed, room)
        return Proposal(governor, inventory, sites, blocks, tables, more_tables, room, plan)

    with suppress(BudgetError):
        return cut(block_limit(budgets.weights, room, governor.is_lean), whole_if_compiled=True)
    try:
        return cut(0, whole_if_compiled=False)
    except BudgetError as error:
        reasons = [f"{each.name!r} is needed whole" for each in weights if each.value_cell in store.used_whole][:1]
        reasons += [f"{each.name!r} is to stay on the device" for each in weights if each.keep][:1]
        because = f" That is more than it would be, because {' and '.join(reasons)}." if reasons else ""
        raise BudgetError(f"{error}{because}", error.option, error.minimum) from None


def device_of(found: list[Found], default: torch.device) -> torch.device:
    """The user may have moved the model. The engine follows the bulk of it."""
    bytes_on: Counter[torch.device] = Counter()
    for each in found:
        bytes_on[each.value.device] += each.nbytes
    return max(bytes_on, key=bytes_on.__getitem__, default=default)
