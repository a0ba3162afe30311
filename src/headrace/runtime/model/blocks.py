"""Cuts the module tree into blocks: the largest modules that stay under a size limit."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field

from torch import nn

from headrace import torch_private
from headrace.planning.plan import BlockSize, Need
from headrace.planning.rings import LARGEST_GOOD_BLOCK
from headrace.runtime.model.selection import Roots
from headrace.runtime.model.weights import Slot, Weight
from headrace.tensors.storage import State
from headrace.transfer.batch import Batch

FEWEST_EXPERTS = 4


@dataclass(eq=False)
class Block:
    """Weights that travel together."""

    name: str
    weights: list[Weight]
    need: Need = Need.ORDERED
    split: bool = False
    """Whether this is a weight of experts, each of which is a block of its own."""
    choice: int = 0
    """The identity of the list that it is in, if a router may be choosing from that."""
    index: int = 0
    streams: bool = True
    """False once all its weights are resident."""
    count: int = 0
    """How often it has been used."""
    counted: int = -1
    score: float = 0.0
    """An expert's standing in the cache."""
    batch: Batch | None = None

    @property
    def component(self) -> str:
        return self.weights[0].component

    @property
    def is_partial(self) -> bool:
        """Whether it is mostly needed in part, so that no ring is planned for it."""
        return self.split or self.need is Need.ROWS

    def measure(self, running: bool, passes: float) -> BlockSize:
        """`passes` says how much its component counts beside the others."""
        first = self.weights[0]
        uses = max(weight.uses for weight in self.weights) * (passes if self.need is Need.ORDERED else 1)
        sizes = [weight.size() for weight in self.weights]
        held = first.storage.state is not State.ABSENT
        return BlockSize(self.name, sizes, first.component, uses, first.keep, first.stream, running, held, self.need)


@dataclass(eq=False)
class GatedModule:
    """A module that gets a gate: a block's, or one above it."""

    name: str
    component: str
    module: nn.Module
    is_block: bool
    choice: nn.Module | None
    slots: dict[Weight, list[Slot]] = field(default_factory=dict)
    """All that is inside a block; of other modules, only their own."""
    has_compiled_code: bool = False


class Tree:
    def __init__(self, roots: Roots, weights: Sequence[Weight]) -> None:
        self._roots = roots
        self._own: defaultdict[int, list[tuple[Weight, Slot]]] = defaultdict(list)
        for weight in weights:
            for slot in weight.slots:
                self._own[slot.module_id].append((weight, slot))
        self._inside: dict[nn.Module, Counter[Weight]] = {}
        self._paths: Counter[Weight] = Counter()
        for root in roots.values():
            self._paths.update(self._count(root))

    def _count(self, module: nn.Module) -> Counter[Weight]:
        """By how many paths each weight can be reached from a module."""
        if module not in self._inside:
            count = self._inside[module] = Counter(weight for weight, _ in self._own[id(module)])
            for _, child in torch_private.children(module):
                count.update(self._count(child))
        return self._inside[module]

    def cut(
        self, limit: int, stays_whole: Callable[[nn.Module], bool], partial: Container[Weight]
    ) -> list[GatedModule]:
        gated_modules: dict[nn.Module, GatedModule] = {}
        todo: list[tuple[str, str, nn.Module, int, nn.Module | None]]
        todo = [(name, name, root, 0, None) for name, root in reversed(list(self._roots.items()))]
        while todo:
            name, component, module, lists_above, choice = todo.pop()
            is_root = name == component
            if module in gated_modules or not (is_root or self._inside[module]):
                continue
            is_leaf = not any(self._inside[child] for child in module.children())
            can_be_called = getattr(module.forward, "__func__", None) is not nn.Module.forward
            fits = not is_root and self._fits(module, limit, partial)
            is_block = can_be_called and (is_leaf or fits or stays_whole(module))
            if self._is_choice(module) and (lists_above or is_called_experts(name, module)):
                choice = module
            gated = gated_modules[module] = GatedModule(name, component, module, is_block, choice)
            for inner in module.modules() if is_block else [module]:
                for weight, slot in self._own[id(inner)]:
                    gated.slots.setdefault(weight, []).append(slot)
            lists_above += isinstance(module, nn.ModuleList | nn.Sequential)
            for child_name, child in [] if is_block else reversed(list(module.named_children())):
                todo.append((f"{name}.{child_name}".lstrip("."), component, child, lists_above, choice))
        return list(gated_modules.values())

    def _fits(self, module: nn.Module, limit: int, partial: Container[Weight]) -> bool:
        inside = self._inside[module]
        return (
            sum(weight.storage.held_bytes for weight in inside) <= limit
            and sum(weight.storage.nbytes for weight in inside if weight.dequantizes) <= min(limit, LARGEST_GOOD_BLOCK)
            and all(paths == self._paths[weight] and weight not in partial for weight, paths in inside.items())
            and len({(weight.keep, weight.stream) for weight in inside}) == 1
            and not any(map(self._is_choice, module.modules()))
        )

    def _is_choice(self, module: nn.Module) -> bool:
        """Whether this is a list of modules of one class, of which a pass may use only some."""
        if not isinstance(module, nn.ModuleList | nn.ModuleDict):
            return False
        members = [child for child in module.children() if self._inside[child]]
        return len(members) >= FEWEST_EXPERTS and len(set(map(type, members))) == 1


def is_called_experts(name: str, module: nn.Module) -> bool:
    return name.lower().endswith("experts") or type(next(module.children())).__name__.endswith("Expert")


def group(
    gated_modules: Sequence[GatedModule], partial: Mapping[Weight, Sequence[Weight]], routed: Container[int]
) -> list[Block]:
    """Weights that the same modules use travel together, so a tied weight is a block of its own.

    `partial` has the weights that are needed in part, each with its experts if it has any.
    `routed` has the identities of the lists from which a router was seen to choose.
    """
    users: defaultdict[Weight, list[GatedModule]] = defaultdict(list)
    for gated in gated_modules:
        for weight in gated.slots:
            users[weight].append(gated)
    named = {
        id(gated.module)
        for gated in gated_modules
        if gated.choice is gated.module and is_called_experts(gated.name, gated.module)
    }
    blocks: dict[object, Block] = {}
    names: set[str] = set()
    for weight, (first, *others) in users.items():
        # A module that is not a block uses its own weights one by one, between its children's.
        alone = not first.is_block or weight in partial
        key = weight if alone else (first, *others, weight.keep, weight.stream)
        if key not in blocks:
            name = weight.name if alone or not first.name or first.name in names else first.name
            block = blocks[key] = Block(name, [], choice=id(first.choice) if first.choice is not None else 0)
            if weight in partial:
                block.need, block.split = Need.ROWS, bool(partial[weight])
            elif (block.choice in routed or block.choice in named) and not (others or weight.keep or weight.stream):
                block.need = Need.ROUTED
            names.add(name)
        blocks[key].weights.append(weight)
    experts = [Block(row.name, [row], Need.ROUTED) for rows in partial.values() for row in rows]
    return sorted(blocks.values(), key=lambda block: min(weight.rank for weight in block.weights)) + experts
