"""The runtime's own survey and planner, run without carrying anything out, also for another machine's budgets."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

import torch

from headrace.backends import Backend, backend_for
from headrace.backends.cpu import CpuBackend
from headrace.planning.plan import Need, Plan, Tier
from headrace.runtime.engine import Engine
from headrace.runtime.model.blocks import Block
from headrace.runtime.model.selection import Roots
from headrace.runtime.model.weights import files_of
from headrace.runtime.options import Options
from headrace.runtime.policy.governor import Governor
from headrace.tensors.file import File


class AbsentGpu(CpuBackend):
    """Stands for another machine's GPU. Its budget must be given, and nothing is ever allocated on it."""

    has_vram = True


class _Governor(Governor):
    expert_shares: Mapping[str, float]

    def room(self, uncounted: Mapping[Tier, int] | None = None) -> dict[Tier, int]:
        """A budget that is given is taken at its word, whatever is free here."""
        return {tier: self.budgets.ceiling(tier) or size for tier, size in super().room(uncounted).items()}

    def fit(self, blocks: Iterable[Block], fixed: Mapping[str, int], room: Mapping[Tier, int]) -> Plan:
        for block in (blocks := list(blocks)):
            for weight in block.weights if block.need is Need.ROUTED else ():
                weight.uses = self.expert_shares.get(weight.component, weight.uses)
        return super().fit(blocks, fixed, room)

    def give_turn(self, component: str) -> None:
        self._turns.running = frozenset([component])


class Preview(Engine):
    """`expert_shares` has, by component, the share of its experts that a pass uses, where that is known."""

    def __init__(
        self,
        roots: Roots,
        options: Options,
        values: Mapping[int, torch.Tensor],
        expert_shares: Mapping[str, float],
        absent_gpu: bool,
    ) -> None:
        self.backend: Backend = (AbsentGpu if absent_gpu else backend_for)(options.device, options.pin_memory)
        self._expert_shares = expert_shares
        super().__init__(roots, options)
        with self.working():
            self._proposal = self.propose(values)

    def _govern(self, device: torch.device) -> Governor:
        self._governor = _Governor(self._store_on(self.backend), self.options, partial(setattr, self.record, "plan"))
        self._governor.expert_shares = self._expert_shares
        return self._governor

    @property
    def files(self) -> list[File]:
        return list(files_of(self._proposal.inventory.weights))

    def plan_for(self, component: str, budgets: Mapping[Tier, int] | None = None) -> Plan:
        """The plan while it is this component's turn, with these budgets in place of the options'."""
        first = self._proposal.plan
        if budgets or not all(block.running for block in first.blocks):
            self._governor.give_turn(component)
            first = self._governor.fit(self._proposal.blocks, first.fixed, {**first.budgets, **(budgets or {})})
        return replace(first, device="a GPU") if isinstance(self.backend, AbsentGpu) else first
