"""Learns from real passes in what order, and how often, blocks are used. The planner spends the budget by that."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import pairwise

from headrace.planning.plan import Need
from headrace.runtime.memory.store import Store
from headrace.runtime.model.blocks import Block

LONGEST_WAIT = 128


class Usage:
    def __init__(self) -> None:
        self._passes: Counter[str] = Counter()
        self._ranked: set[str] = set()
        self.routed: set[int] = set()
        """The identities of the lists from which a router was seen to choose."""

    def restart(self) -> None:
        self._passes.clear()

    def begin_pass(self, component: str, store: Store) -> bool:
        """Review a component after 1, 2, 4 and so on of its passes. True if a new plan is called for."""
        if not store.prefetching:  # Uses are not counted then.
            return False
        passes = self._passes[component]
        self._passes[component] += 1
        if not passes or (passes & (passes - 1) and passes % LONGEST_WAIT):
            return False
        own = [block for block in store.blocks if block.weights and block.component == component]
        own = [block for block in own if block.need is Need.ORDERED]
        changed = False
        for block in own:
            uses = _rounded(block.count / passes)
            for weight in block.weights:
                changed |= weight.uses != uses
                weight.uses = uses
        if self._find_routers(own, passes):
            store.invalidate("a router chooses from a list of modules")
        if component not in self._ranked and _rank(own, store.recent):
            store.invalidate("blocks are used in another order than they are defined in")
        self._ranked.add(component)
        if passes >= 2 * LONGEST_WAIT:  # Old passes fade, so that a change of habit is followed.
            self._passes[component] = passes // 2 + 1
            for block in own:
                block.count //= 2
        return changed

    def _find_routers(self, blocks: Sequence[Block], passes: int) -> bool:
        rates = defaultdict(list)
        for block in blocks:
            rates[block.choice].append(min(block.count / passes, 1))
        found = {
            choice for choice, shares in rates.items() if choice and 0 < sum(shares) <= 0.7 * len(shares)
        } - self.routed
        self.routed |= found
        return bool(found)


def _rounded(rate: float) -> float:
    """Few classes, so that chance does not move weights about."""
    return 2.0 if rate >= 1.75 else 1.0 if rate >= 0.4 else 0.25 if rate else 0.0


def _rank(blocks: Sequence[Block], recent: Sequence[int]) -> bool:
    """Take the real order in place of the definition's, if it differs enough to be worth choosing afresh."""
    by_index = {block.index: block for block in blocks}
    used = [index for index in dict.fromkeys(recent) if index in by_index]
    place = {index: at for at, index in enumerate(sorted(used))}
    if 4 * sum(not 0 < place[after] - place[before] <= 2 for before, after in pairwise(used)) <= len(used):
        return False
    ranks = sorted(min(weight.rank for weight in by_index[index].weights) for index in used)
    for index, rank in zip(used, ranks, strict=True):
        for weight in by_index[index].weights:
            weight.rank = rank
    return True
