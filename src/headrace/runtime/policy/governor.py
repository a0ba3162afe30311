"""Keeps the plan in step with the memory at hand: whose turn it is, what activations need, and what others take."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from headrace.backends import lacks_bf16_attention
from headrace.errors import BudgetError
from headrace.planning.plan import Need, Plan, Tier, takes_turns
from headrace.planning.planner import Planner
from headrace.runtime.memory.store import Store
from headrace.runtime.model.blocks import Block
from headrace.runtime.options import Options
from headrace.runtime.policy.activations import Activations
from headrace.runtime.policy.budgets import Budgets
from headrace.runtime.policy.lookout import Lookout, estimate
from headrace.runtime.policy.turns import Turns
from headrace.runtime.policy.waiting import Waiting
from headrace.runtime.recovery.shortage import bytes_wanted
from headrace.tensors.storage import State
from headrace.torch_private import outside_inference_mode
from headrace.transfer.ledger import Claim

log = logging.getLogger("headrace")

LOOKING_SHARE = 0.003
"""The share of the time that may go into asking how much memory is free."""
LONGEST_UNSEEN = 0.5
"""In seconds. On a busy machine asking is slow, and that is when it matters."""
CALM_PASSES = 3
"""After so many with the same plan and size of input, the allocator has what it needs."""
SLOW_PASS = 1.0
"""In seconds. Preparing for a failure costs such a pass little, so it is always done."""
NO_BF16_ATTENTION = (
    "On %s, attention in bfloat16 takes memory by the square of the input's length. For images, videos and long "
    "prompts, pass dtype='float16', or 'float32' if the model overflows in that."
)


class Governor:
    """One for each device that the model has been on. Its caller holds the store's lock."""

    def __init__(self, store: Store, options: Options, publish: Callable[[Plan], None]) -> None:
        self.store, self._publish, self.on_pressure = store, publish, options.on_pressure
        self.budgets = Budgets(options, store.backend, store.tiers.second, store.ledger)
        self.activations = Activations(store.backend, self.budgets.gauge(self.budgets.top))
        self._lookout = Lookout(self.budgets, self.activations)
        self.looks_out = False
        """Whether `before_block` is to be called in this pass."""
        self._may_warn = lacks_bf16_attention(store.backend.device)
        self._waiting = Waiting(store.ledger)
        self.plan: Plan
        self.paused = False
        """Whether memory was released, so that the next pass must bring it back."""
        self._is_tight = self._is_slow = True
        self._calm, self._last_pass = 0, 0.0
        self._turns = Turns()
        self._taking_turns: set[str] = set()
        self._movable: set[str] = set()
        self._room: dict[Tier, int] = {}
        self._in_use: dict[Tier, int] = {}
        self._squeeze: int | None = None
        self._fixed_claim: Claim | None = None
        self._next_look = 0.0

    @property
    def is_watchful(self) -> bool:
        """Whether running out of memory in this pass is likely enough to prepare for."""
        return self.activations.is_new or (self._is_tight and (self._calm < CALM_PASSES or self._is_slow))

    @property
    def has_slow_disk(self) -> bool:
        return self._waiting.disk_is_slow

    # Plans

    def room(self, uncounted: Mapping[Tier, int] | None = None) -> dict[Tier, int]:
        room = self.budgets.room(uncounted or {})
        if self._squeeze is not None:
            room[self.budgets.top] = min(room[self.budgets.top], self._squeeze)
        return room

    def fit(self, blocks: Iterable[Block], fixed: Mapping[str, int], room: Mapping[Tier, int]) -> Plan:
        """Plan for these blocks. Changes nothing."""
        blocks = [block for block in blocks if block.weights and not block.split]
        alone = len({block.component for block in blocks if not block.weights[0].keep}) <= 1
        turns, backend, budgets = self._turns, self.store.backend, self.budgets
        sizes = [
            block.measure(alone or block.component in turns.running, turns.weight(block.component)) for block in blocks
        ]
        planner = Planner(
            sizes, fixed, self.store.together, backend.shares_ram, self.store.tiers.staged, self.has_slow_disk
        )
        chosen = dict(room)
        while True:
            try:
                return planner.plan(str(backend.device), chosen, budgets.names)
            except BudgetError as error:  # Only a size that the user gave is a reason to refuse the least that works.
                tier = budgets.top if error.option == budgets.names[budgets.top] else Tier.RAM
                if (ceiling := budgets.ceiling(tier)) is not None and ceiling < error.minimum:
                    raise
                chosen[tier] = error.minimum

    def apply(self, plan: Plan, room: Mapping[Tier, int]) -> None:
        """Carry out a plan. If the memory turns out not to be there, shed and try a smaller one."""
        while True:
            try:
                return self._apply(plan, room)
            except (RuntimeError, MemoryError) as error:
                if bytes_wanted(error) is None or not self._tighten(0):
                    raise
            room = self._squeezed()
            plan = self.fit(self.store.blocks, plan.fixed, room)

    def _apply(self, plan: Plan, room: Mapping[Tier, int]) -> None:
        store, top = self.store, self.budgets.top
        stale, store.stale = store.stale, True  # Until all is done, so that after an interruption a call starts over.
        self.plan, self._room, self._fixed_claim, self.paused = plan, dict(room), None, False
        self.budgets.resting, self._calm = False, 0
        self._in_use = {tier: plan.bytes_in_use(tier) for tier in plan.budgets}
        self._movable = {block.component for block in plan.blocks if not block.keep}
        self._taking_turns = takes_turns(plan.blocks)
        self._publish(plan)
        ring = plan.rings[top].ordered
        staging = plan.rings[Tier.RAM].ordered if store.tiers.staged else ring
        flows = {
            block.name
            for block in plan.blocks
            if block.need is Need.ORDERED
            and block.in_ring <= (ring if all(one.name in plan.below for one in block.weights) else min(ring, staging))
        }

        def at_once(block: Block) -> bool:
            if block.need is Need.ROUTED and plan.rings[top].routed and store.ledger.journal.passes:
                return False  # The cache fills itself with what is asked for.
            if not (self._taking_turns and block.weights) or block.weights[0].keep:
                return True
            if block.component in self._turns.running:
                return block.name not in flows
            return not ring and top is Tier.RAM

        store.apply(plan, self.budgets.devices, at_once)
        self._fixed_claim = Claim(self.budgets.gauge(top), sum(plan.fixed.values()))
        store.stale = stale
        log.info("New plan:\n%s", plan)
        dtypes = (slot.placeholder.dtype for weight in store.weights for slot in weight.slots) if self._may_warn else ()
        if torch.bfloat16 in dtypes:
            self._may_warn = False
            log.warning(NO_BF16_ATTENTION, store.backend.device)

    def replan(self, room: Mapping[Tier, int] | None = None) -> None:
        room = self.room() if room is None else room
        self.store.experts.cache.tell_rates()
        if self.budgets.top is Tier.RAM:
            self._evict_experts(self.budgets.gauge(Tier.RAM).held - room[Tier.RAM])
        self.apply(self.fit(self.store.blocks, self.plan.fixed, room), room)

    def _evict_experts(self, nbytes: int) -> None:
        """The least used go at once. A plan for thousands of them takes long enough for RAM to run out meanwhile."""
        weights = (weight for block in self.store.blocks if block.need is Need.ROUTED for weight in block.weights)
        held = (weight for weight in weights if weight.on_device and weight.storage.state is not State.ABSENT)
        leaving = []
        for weight in sorted(held, key=lambda weight: weight.uses) if nbytes > 0 else ():
            if nbytes > 0 and not weight.keep:
                weight.on_device, nbytes = False, nbytes - weight.storage.held_bytes
                leaving.append(weight)
        if leaving:
            self.store.interrupt()
            self.store.tiers.place(leaving)

    def leave(self) -> None:
        self.budgets.leave()
        self._fixed_claim = None

    # Passes

    def begin_pass(self, component: str, arguments: Sequence[Any]) -> bool:
        """True if the plan no longer suits."""
        self.budgets.resting = self.looks_out = False
        if component not in self._movable:
            return self.paused
        self.activations.begin_pass(component, arguments)
        now = time.perf_counter()
        self._is_slow, self._last_pass = now - self._last_pass > SLOW_PASS, now
        self._calm = 0 if self.activations.is_new else self._calm + 1
        self.looks_out = self.store.backend.overcommits and (self.activations.is_new or self._is_slow)
        self._lookout.begin_pass()
        turned = bool(self._taking_turns) and self._turns.begin_pass(component)
        expected = self.activations.expected(self._turns.running) if self.activations.measurable else (0, True)
        if expected != self.budgets.activations or self.activations.is_new:
            self.budgets.activations, self._next_look = expected, 0.0
        slowed = self.budgets.top is Tier.RAM and self._waiting.begin_pass(self.store.streaming)
        return turned or slowed or self.paused

    def before_block(self, blocks: Sequence[Block], arguments: Iterable[object]) -> None:
        """Shed weights if the module with these blocks would leave too little memory. Takes the lock itself."""
        store, top, need = self.store, self.budgets.top, estimate(blocks, arguments)
        if self._squeeze == 0 or self.paused or len(store.threads) > 1 or not self._lookout.is_short(need):
            return
        with store.lock, outside_inference_mode(), torch.no_grad():
            store.backend.empty_cache()
            if self.on_pressure and (missing := self._lookout.missing(need)) > 0:
                self.on_pressure(store.backend.device, missing)
            if self._lookout.is_short(need):
                now = min(self._in_use[top], self.budgets.gauge(top).held, self._squeeze or self._in_use[top])
                self._squeeze = max(now - max(self._lookout.missing(need), now // 16), 0)
                with suppress(BudgetError):  # A smaller share of the device would need more RAM than its budget.
                    self.replan(self._squeezed())
                store.backend.empty_cache()

    def end_pass(self) -> None:
        self.looks_out = False
        self._waiting.end_pass()
        if self.activations.end_pass():
            self._next_look = 0.0
        if self._squeeze is not None:
            self._squeeze, self._next_look = None, 0.0

    def is_due(self) -> bool:
        return time.perf_counter() >= self._next_look

    def look(self, may_grow: bool) -> dict[Tier, int] | None:
        """See what is free. Returns the room to plan for, if that has changed enough."""
        began, room, top = time.perf_counter(), self.room(), self.budgets.top
        free, now = self.budgets.memory(top)[0], time.perf_counter()
        self._next_look = now + min((now - began) / LOOKING_SHARE, LONGEST_UNSEEN)
        self._is_tight = free < max(2 * self.budgets.activations[0], self._in_use[top] // 8)
        if (short := self._shortfall(room)) and self.on_pressure:
            for tier, nbytes in short.items():
                self.on_pressure(self.budgets.devices[tier], nbytes)
            short = self._shortfall(room := self.room())
        if short:  # A little more than is needed, so that a growing cache does not call for a plan at every pass.
            return {tier: size - (size // 32 if tier in short else 0) for tier, size in room.items()}
        grown = any(size > self._room[tier] * 17 // 16 for tier, size in room.items())
        fits = self._room[top] < self.budgets.weights <= room[top]
        return room if may_grow and self.store.streaming and (grown or fits) and self._would_hold_more(room) else None

    def _would_hold_more(self, room: Mapping[Tier, int]) -> bool:
        return any(size > self._room[tier] and self._in_use[tier] < self.budgets.weights for tier, size in room.items())

    def _shortfall(self, room: Mapping[Tier, int]) -> dict[Tier, int]:
        return {
            tier: self._in_use[tier] - size
            for tier, size in room.items()
            if size < min(self._in_use[tier], self._room[tier])
        }

    # Running out of memory

    def shed(self, needed: int | None) -> bool:
        """Make room for an allocation that failed, or with None all the room there is. False if nothing is left."""
        backend = self.store.backend
        self.activations.ran_out()
        if needed and self.on_pressure:
            free = backend.memory()[0]
            self.on_pressure(backend.device, needed)
            if backend.memory()[0] - free >= needed:
                return True
        before = self._in_use[self.budgets.top]
        if self._tighten(before if needed is None else needed):
            try:
                self.replan(self._squeezed())
            except BudgetError:  # A smaller share of the device would need more RAM than its budget.
                return False
            backend.empty_cache()
            backend.allocated(restart=True)
        return self._in_use[self.budgets.top] < before

    def _tighten(self, needed: int) -> bool:
        if self._squeeze == 0:
            return False
        now = min(self._in_use[self.budgets.top], self._squeeze or self._in_use[self.budgets.top])
        self._squeeze = max(now - max(needed + needed // 4, now // 4, 1 << 16), 0)
        return True

    def _squeezed(self) -> dict[Tier, int]:
        return {**self._room, self.budgets.top: self._squeeze or 0}
