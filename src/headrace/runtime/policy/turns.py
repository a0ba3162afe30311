"""Decides which components get the device's memory."""

from collections import Counter, deque

SHORT_TURN = 4
"""In passes. Components that keep coming back for turns this short are alternating, and share the memory."""


class Turns:
    def __init__(self) -> None:
        self.running: frozenset[str] = frozenset()
        self._short_turns: deque[str] = deque(maxlen=10)
        self._current, self._length = "", 0
        self._last_length: dict[str, int] = {}

    def begin_pass(self, component: str) -> bool:
        """True if the running components have changed."""
        if component != self._current or not self._length:
            self._last_length[self._current] = self._length
            self._current, self._length = component, 0
            self._short_turns.append(component)
        self._length += 1
        if self._length > SHORT_TURN:
            self._short_turns.clear()
        running = frozenset(name for name, count in Counter(self._short_turns).items() if count > 1)
        # A component that ran once and left gains nothing from being held, so it does not push another out.
        if self._length > 1 or self._last_length.get(component) != 1:
            running |= {component}
        elif component not in running:
            running = self.running
        changed, self.running = running != self.running, running
        return changed

    def weight(self, component: str) -> float:
        """How much more a byte of this component is worth holding: a denoiser runs many times for each prompt."""
        return 4.0 if self._last_length.get(component, 0) > SHORT_TURN else 1.0
