"""`draft="self"`: the model itself, with a 4-bit copy in place of each weight that a pass would have to read.

It shares the resident weights, the adapters and the KV cache. Experts and embeddings are shared too, since a token
reads little of them. The copies follow the plan: a smaller budget streams more weights, and so needs more copies.
"""

import copy
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from headrace.errors import BudgetError, OptionError
from headrace.integrations.transformers import dense_products, speedups
from headrace.integrations.transformers.drafting.contexts import Context
from headrace.integrations.transformers.drafting.guessing import Pick
from headrace.integrations.transformers.drafting.mirror import between_passes, mirror
from headrace.integrations.transformers.drafting.speculation import Draft, Guesser, Guesses, guess_with
from headrace.planning.plan import Need, Plan
from headrace.planning.sizes import format_size
from headrace.quantization import quantizer, storage_dtype
from headrace.runtime.attach import engine_of
from headrace.runtime.engine import Engine
from headrace.runtime.model.blocks import Block
from headrace.runtime.model.weights import Weight
from headrace.tensors.lazy import Lazy, from_source
from headrace.torch_private import tables

log = logging.getLogger("headrace")

INT4 = torch.int4  # type: ignore[attr-defined]
LARGEST_SHARE = 0.75
"""Copies that are not smaller than this share of their weights would only push others out of memory."""


class QuantizedCopy(Draft):
    first_chances = (0.5, 0.65, 0.8, 0.92, 0.97, 0.99)  # It errs only where two tokens are close.

    def __init__(self) -> None:
        self._holder = nn.Module()
        super().__init__(self._holder)
        self._copies: dict[Tensor, Tensor] = {}
        """By the model's parameter."""
        self._made_from: dict[Tensor, object] = {}
        self._budget = 0
        self._was_refused = False

    def begin(self, model: Any) -> Guesser:
        return _Guesser(self, model)

    def choose(self, model: Any, engine: Engine, values: Mapping[int, Tensor] | None = None) -> None:
        """Adds copies until no weight streams without one: each takes room from resident weights. Nothing is read."""
        earlier, copied = self._copies, dict[Tensor, Tensor]()
        self._hold(copied)
        with engine.working():
            proposal = engine.propose(values)
            while wanted := [w for w in _streamed(model, proposal.blocks, proposal.plan) if _key(w) not in copied]:
                if not copied and sum(map(_copy_bytes, wanted)) > LARGEST_SHARE * _bytes(wanted):
                    raise OptionError(
                        'draft="self" cannot be used: the weights have so few bits already that a 4-bit copy would '
                        'be no smaller. Use draft="lookup", or a small model of the same family.'
                    )
                self._hold(copied := copied | {_key(w): _copy_of(w, earlier, engine) for w in wanted})
                try:
                    proposal = engine.propose(values)
                except BudgetError:  # With every copy, so that the error names a budget that works.
                    rest = _copyable(model, proposal.blocks)
                    self._hold(copied := {_key(w): _copy_of(w, copied, engine) for w in rest})
                    proposal = engine.propose(values)
        tier, budgets = proposal.plan.device_tier, engine.governor.budgets
        if (
            copied
            and budgets.asked[tier].word != "min"
            and (least := proposal.plan.budgets[tier]) > proposal.room[tier]
        ):
            raise BudgetError(f"This needs {format_size(least)} of {tier}, and less is free.", tier.option, least)

    def _hold(self, copies: dict[Tensor, Tensor]) -> None:
        self._copies, parameters = copies, tables(self._holder)[0]
        parameters.clear()
        parameters.update({f"copy{number}": own for number, own in enumerate(copies.values())})

    def note_plan(self, engine: Engine) -> None:
        """The copies are now those for the engine's plan and weights."""
        weights = (weight for weight in engine.store.weights if weight.slots and _key(weight) in self._copies)
        self._made_from = {_key(weight): weight.storage.source for weight in weights}
        self._budget = engine.governor.plan.budgets[engine.governor.plan.device_tier]

    def mirror_for_plan(self, model: Any, engine: Engine) -> Any:
        """None if there is nothing to gain, or no room. Copies of weights that have changed are made again."""
        plan, blocks = engine.governor.plan, engine.store.blocks
        current = {_key(weight): self._copies[_key(weight)] for weight in _copyable(model, blocks) if self._has(weight)}
        has_grown = plan.budgets[plan.device_tier] > self._budget * 17 // 16
        is_short = any(_key(weight) not in current for weight in _streamed(model, blocks, plan))
        if has_grown or (not self._was_refused and (is_short or len(current) < len(self._copies))):
            self._copies, self._was_refused = current, False
            try:
                self.choose(model, engine)
            except (BudgetError, OptionError) as error:
                log.warning("The draft rests until the budget grows. %s", error)
                self._hold({})
                self._was_refused = True
            engine.refresh()
            self.note_plan(engine)
        if not self._copies:
            return None
        twin = mirror(model, self._copies)
        if engine.options.fused:
            speedups.install(twin, engine)
            dense_products.bind_layers(twin)
        return twin

    def _has(self, weight: Weight) -> bool:
        own = self._copies.get(original := _key(weight))
        is_alike = own is not None and (own.dtype, own.device) == (original.dtype, original.device)
        return is_alike and self._made_from.get(original) is weight.storage.source


class _Guesser(Guesser):
    def __init__(self, draft: QuantizedCopy, model: Any) -> None:
        self._draft, self._model = draft, model
        self._plan: Plan | None = None
        self._twin: Any = None

    def guesses(self, tokens: list[int], context: Context, pick: Pick) -> Guesses:
        if (engine := engine_of(self._model)) is None:
            return
        if engine.governor.plan is not self._plan:
            self._twin = None
            with engine.turn:
                self._twin, self._plan = self._draft.mirror_for_plan(self._model, engine), engine.governor.plan
        if self._twin is not None:
            with between_passes(engine):
                yield from guess_with(self._twin, tokens, context, pick)


def _key(weight: Weight) -> Tensor:
    return weight.slots[0].placeholder  # type: ignore[no-any-return]


def _copyable(model: Any, blocks: Iterable[Block]) -> list[Weight]:
    """What a pass over text needs whole."""
    parts = filter(None, (model.get_decoder(), model.get_output_embeddings()))
    modules = {id(module) for part in parts for module in part.modules()}
    weights = (weight for block in blocks if block.need is Need.ORDERED for weight in block.weights)
    return [weight for weight in weights if any(slot.module_id in modules for slot in weight.slots)]


def _streamed(model: Any, blocks: Iterable[Block], plan: Plan) -> list[Weight]:
    return [weight for weight in _copyable(model, blocks) if plan.tiers[weight.name] is not plan.device_tier]


def _bytes(weights: Iterable[Weight]) -> int:
    return sum(weight.storage.held_bytes for weight in weights)


def _copy_bytes(weight: Weight) -> int:
    value, held = _key(weight), weight.storage.held_bytes
    is_matrix = value.is_floating_point() and value.dim() == 2 and value.numel() % quantizer.BLOCK == 0
    return min(quantizer.row_bytes(value.numel(), INT4), held) if is_matrix and isinstance(value, Lazy) else held


def _copy_of(weight: Weight, earlier: Mapping[Tensor, Tensor], engine: Engine) -> Tensor:
    """In 4 bits, or as it is where that would not be smaller."""
    if (value := _key(weight)) in earlier:
        return earlier[value]
    if _copy_bytes(weight) == weight.storage.held_bytes:
        return copy.deepcopy(value)
    source, layout = storage_dtype.quantize(value, value.dtype, INT4, engine.spill)
    return nn.Parameter(from_source(source, layout, value.device, engine.spill), requires_grad=False)
