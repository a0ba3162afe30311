"""`headrace run` under torchrun: every rank does the same work, and the first alone reads and prints."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from datetime import timedelta
from typing import Any, TypeVar

from headrace.errors import HeadraceError

Value = TypeVar("Value")

PATIENCE = timedelta(days=30)
"""For the first rank's user to type. A rank that ends is noticed at once."""


class Alone:
    """A process that has no other ranks."""

    leads = True
    options: dict[str, Any]
    """For `from_pretrained`."""

    def __init__(self) -> None:
        self.options = {}

    def agree(self, get: Callable[[], Value]) -> Value:
        """What `get` gives on the first rank."""
        return get()

    def keep_in_step(self, model: Any, seed: int | None) -> int | None:
        """Make all ranks choose the same tokens. Returns the seed to use."""
        return seed


class Ranks(Alone):
    def __init__(self) -> None:
        from torch import distributed

        self._distributed = distributed
        self._group = distributed.new_group(backend="gloo", timeout=PATIENCE)
        self.leads = distributed.get_rank() == 0
        self.options = {"tp_plan": "auto"}

    def agree(self, get: Callable[[], Value]) -> Value:
        box: list[Any] = [get() if self.leads else None]
        self._distributed.broadcast_object_list(box, src=0, group=self._group)
        return box[0]

    def keep_in_step(self, model: Any, seed: int | None) -> int | None:
        def share_logits(module: Any, arguments: Any, output: Any) -> None:
            output.logits = output.logits.contiguous()  # Unlike machines may round them differently.
            self._distributed.broadcast(output.logits, src=0)

        model.register_forward_hook(share_logits)
        return self.agree(lambda: int.from_bytes(os.urandom(7)) if seed is None else seed)


@contextmanager
def joined(device: str | None) -> Iterator[Alone]:
    if os.environ.get("WORLD_SIZE", "1") == "1":  # Known without importing torch.
        yield Alone()
        return
    from torch import distributed

    from headrace.integrations.transformers import ranks

    if not ranks.launched():
        yield Alone()
        return
    ranks.join(device)
    try:
        if (team := Ranks()).leads:
            yield team
        else:
            with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
                yield team
    except RuntimeError as error:
        if not (isinstance(error, distributed.DistError) or "gloo/transport" in str(error)):
            raise
        raise HeadraceError(f"Rank {distributed.get_rank()} has lost another rank: {error}") from error
    distributed.destroy_process_group()  # Not after an error: it could wait for ranks that are waiting for this one.
