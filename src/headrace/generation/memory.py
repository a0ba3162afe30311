"""One plan for the device's memory: the weights give way before the KV cache and the activations take their part."""

from collections.abc import Callable, Collection
from typing import Any

import headrace
from headrace.backends import backend_for
from headrace.errors import BudgetError, OptionError
from headrace.generation.costs import Costs
from headrace.generation.prefixes import Prefixes, State
from headrace.generation.prompts import ContextFullError
from headrace.planning.sizes import format_size, parse_size

SMALL_PASS = 256_000_000
"""The bytes of activations that a pass may take, where another pass would cost no reading."""
STEPS = 32
"""The weights' budget moves by so many parts of the whole, since each move makes a new plan."""


class MemoryFullError(ContextFullError):
    pass


class Memory:
    """`cache` bounds a KV cache that many requests share, as a size or "auto". Without it, there is one user, who may
    take all that the weights can give up. `agree` makes several ranks use the same figures.
    """

    def __init__(
        self,
        model: Any,
        headroom: str | None = None,
        cache: str | None = None,
        agree: Callable[[Callable[[], Any]], Any] = lambda get: get(),
    ) -> None:
        self.costs, self.prefixes = Costs(model), Prefixes()
        self._handle: Any = headrace.handle(model)
        self._claims: dict[object, int] = {}
        self._activations = self._room = budget = streamed = 0
        self._original: int | None = None
        """The weights' own budget, while a lower one is in force."""
        available, total = backend_for(model.device, False).memory()
        if self._handle:
            plan: Any = self._handle.plan
            self._tier = "vram" if "vram" in plan.budgets else "ram"
            available += getattr(self._handle.stats(), f"{self._tier}_bytes")
            budget = plan.budgets[self._tier]
            streamed = sum(nbytes for tier, nbytes in plan.bytes_by_tier().items() if tier != self._tier)
        spared = parse_size("headroom", headroom or "auto", words=("auto",))
        # Unless the user says, what the weights' budget leaves is shared with other programs.
        pool = available - (min(max(available - budget, 0) // 2, total // 10) if spared.word else spared.of(total))
        self._pool, streamed = agree(lambda: (max(pool, STEPS), streamed))
        self.streams = streamed > 0
        self.pass_bytes = min(max(SMALL_PASS, streamed), self._pool // 8)
        """For the activations of one pass. The more a pass has to read, the more it pays to have few."""

        self._is_shared = cache is not None
        size = parse_size("cache", cache or "auto", words=("auto",))
        self.limit = self._pool if cache is None else self._pool // 4 if size.word else size.of(total)
        if self.limit > self._pool:
            raise OptionError(f"--cache {cache} is more than the {format_size(self._pool)} that can be had.")

    def chunk(self, length: int) -> int:
        """How many tokens of a sequence of that length one pass may take."""
        return max(self.pass_bytes // self.costs.activations(1, length), 1)

    def claim(self, owner: object, nbytes: int, activations: int = 0) -> None:
        """Makes room for `owner` to hold that much cache in all, or raises `MemoryFullError`."""
        claimed = self._check(owner, nbytes)
        activations = max(self._activations, activations)
        self.prefixes.trim(self.limit - claimed)
        while not self._give_way(claimed + self.prefixes.nbytes + activations):
            if not self.prefixes.nbytes:
                raise self._full(nbytes + activations)
            self.prefixes.trim(self.prefixes.nbytes - 1)
        self._claims[owner], self._activations = nbytes, min(activations, self.pass_bytes)

    def expect(self, activations: int) -> None:
        """Makes room for a pass."""
        self.claim(self, 0, activations)
        self.release(self)

    def resume(
        self, owner: object, nbytes: int, tokens: list[int], kind: type, running: Collection[State] = ()
    ) -> Any | None:
        """Like `claim`. Returns a state of that kind for as much of `tokens` as has been computed before."""
        self._check(owner, nbytes)
        state, length = self.prefixes.longest(tokens, kind, running)
        if not self._is_shared:
            self.prefixes.trim(0)
        elif state is not None and length >= 0.9 * len(state.tokens):  # The rest is not worth a copy.
            self.prefixes.discard(state)
        self.claim(owner, nbytes)
        return state and state.shortened(length, copy=state in self.prefixes or state in running)

    def release(self, owner: object, keep: State | None = None) -> None:
        self._claims.pop(owner, None)
        if keep is not None and keep.tokens:
            self.prefixes.keep(keep)
            self.prefixes.trim(self.limit - sum(self._claims.values()))

    @property
    def is_claimed(self) -> bool:
        return bool(self._claims)

    def _check(self, owner: object, nbytes: int) -> int:
        if (claimed := sum((self._claims | {owner: nbytes}).values())) > self.limit:
            raise self._full(nbytes)
        return claimed

    def _give_way(self, nbytes: int) -> bool:
        step = self._pool // STEPS
        room = (self._pool - nbytes) // step * step
        if not self._handle or 0 < self._room <= room <= self._room + step:
            return True
        original = self._original or self._handle.plan.budgets[self._tier]
        if room < original or self._original:
            try:
                self._handle.resize(**{self._tier: max(min(room, original), 0)})
            except BudgetError:
                return False
        self._room, self._original = room, original if room < original else None
        return True

    def _full(self, nbytes: int) -> MemoryFullError:
        return MemoryFullError(
            f"This much text needs about {format_size(nbytes)} besides the weights, and there is no room for that. "
            "Use a shorter prompt, or free some memory."
        )
