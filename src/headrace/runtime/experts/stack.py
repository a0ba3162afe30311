"""A stack of experts, each of which is a weight of its own, and products with the ones that a router has picked."""

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from headrace import torch_private
from headrace.quantization.matrix import Matrix
from headrace.quantization.packed import packed_form
from headrace.runtime.experts import on_cpu
from headrace.runtime.experts.tables import Adapt, Table, multiply_packed
from headrace.runtime.model.blocks import Block
from headrace.runtime.model.weights import Weight
from headrace.tensors.layout import Layout, empty_bytes
from headrace.tensors.lazy import Lazy
from headrace.tensors.source import Source, Stored
from headrace.tensors.storage import LazyStorage, State

FIRST_GUESS = 1 / 8
"""How often an expert is picked, until that has been seen."""
GUESSED_SHARE = 0.5
"""The likelier half of a guess is almost always right. The rest would add more reads than it hides."""
TOKENS_FOR_A_GUESS = 16
GOOD_GUESSES = 0.7
"""Where fewer are right, guesses are only scored, and not read."""

Groups = Mapping[int, tuple[int, int]]
"""For each picked expert, where its tokens start and end."""
Product = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], object]
"""Writes the product of some tokens and one expert's values to its last argument."""


class ExpertStack(Table):
    def __init__(self, weight: Weight, source: Source, count: int, dtype: torch.dtype) -> None:
        super().__init__(weight, source, count, dtype)
        self.later: list[ExpertStack] = []
        """The module's stacks that come after this one. They will be asked for the same experts."""
        self.router: torch.Tensor | None = None
        """A matrix beside the module with a row for each expert. It only serves to guess."""
        self.following: weakref.ref[ExpertStack] | None = None
        """The first stack of the next layer."""
        self._guess: list[int] = []
        self._guessed_right = 1.0
        self._expected: tuple[list[int], frozenset[int]] | None = None
        """The picks that an earlier stack has prepared for, and those of them that the CPU computes."""
        for row in range(count):
            piece = self.piece(row)
            if isinstance(piece, Stored) and dtype.itemsize < 4:
                piece = Stored.of(piece.ranges, dtype)
            storage = LazyStorage(piece, piece.nbytes, self.storage.device, self.storage.spill)
            storage.pack(packed_form)
            self.rows.append(Weight(f"{weight.name}.{row}", weight.component, storage, uses=FIRST_GUESS))

    def blocks(self, rows: Sequence[int]) -> list[Block]:
        blocks = self.store.blocks
        return [blocks[self.rows[row].block] for row in rows]

    def locate(self, layout: Layout) -> tuple[int, Layout] | None:
        start, end = layout.extent
        row = start // self.row_bytes
        if end > (row + 1) * self.row_bytes or start == end:
            return None
        with self.store.lock:
            self._route({row: (0, 0)})
        return row, layout._replace(offset=(start - row * self.row_bytes) // layout.dtype.itemsize)

    def gather(self, rows: list[int], adapt: Adapt | None) -> torch.Tensor:
        out = empty_bytes(len(rows) * self.row_bytes, self.storage.device)
        places = dict(zip(rows, out.view(len(rows), -1), strict=True))
        with self.store.lock:
            self._route(dict.fromkeys(rows, (0, 0)))
            for arrived in self._arrivals(rows):
                for row in arrived:
                    places[row].copy_(self._values(row, arrived[row], adapt))
        return out

    def multiply(
        self, tokens: torch.Tensor, layout: Layout, groups: Groups, product: Product, adapt: Adapt | None = None
    ) -> torch.Tensor:
        """Each group of `tokens` times its expert, which `layout` views as [in, out]. Other rows are zero."""
        store = self.store
        covered = sum(end - start for start, end in groups.values()) == len(tokens)
        out = (tokens.new_empty if covered else tokens.new_zeros)(len(tokens), layout.shape[1])
        with store.lock:
            for_cpu = self._route(groups, tokens, None if adapt else layout)
            on_host = tokens.cpu() if for_cpu else tokens
            arrivals = self._arrivals([row for row in groups if row not in for_cpu])
            if for_cpu:  # The device has work in its queue, and the bus too, while the CPU computes.
                if any(self.rows[row].storage.data is not None for row in groups if row not in for_cpu):
                    self._multiply(tokens, layout, groups, next(arrivals), out, product, adapt)
                self._multiply_on_cpu(on_host, layout, {row: groups[row] for row in sorted(for_cpu)}, out)
            for arrived in arrivals:
                self._multiply(tokens, layout, groups, arrived, out, product, adapt)
            store.keep_prefetching()
            store.tiers.routed.top_up()
        return out

    def _multiply(
        self,
        tokens: torch.Tensor,
        layout: Layout,
        groups: Groups,
        arrived: Mapping[int, torch.Tensor],
        out: torch.Tensor,
        product: Product,
        adapt: Adapt | None,
    ) -> None:
        fused: list[Any] = []
        view = layout.t()
        for row, data in arrived.items():
            start, end = groups[row]
            if adapt is None and (matrix := self._matrix(row, view)):
                fused.append((matrix, data, start, end))
            else:
                product(tokens[start:end], layout.view(self._values(row, data, adapt)), out[start:end])
        multiply_packed(tokens, fused, out)

    def _multiply_on_cpu(self, tokens: torch.Tensor, layout: Layout, groups: Groups, out: torch.Tensor) -> None:
        experts = [(self.rows[row].storage, self._matrix(row, layout.t()), *groups[row]) for row in groups]
        places = torch.tensor([at for start, end in groups.values() for at in range(start, end)])
        results = on_cpu.multiply(tokens, layout, experts)[places]
        out.index_copy_(0, places.to(out.device, non_blocking=True), results.to(out.device, non_blocking=True))

    def _matrix(self, row: int, view: Layout) -> Matrix | None:
        """For a view that is [out, in]."""
        weight = self.rows[row]
        return packed.matrix(view) if (packed := weight.storage.packed) and not weight.dequantizes else None

    def _values(self, row: int, data: torch.Tensor, adapt: Adapt | None) -> torch.Tensor:
        if packed := self.rows[row].storage.packed:
            packed.packing.dequantize(data, data := self.store.scratch(self.row_bytes))
        return adapt(row, data) if adapt else data

    def _arrivals(self, rows: Sequence[int]) -> Iterator[dict[int, torch.Tensor]]:
        if self.store.tiers.loading:
            for row in rows:
                self.rows[row].storage.finish_loading()
        at_hand = {row: data for row in rows if (data := self.rows[row].storage.data) is not None}
        if len(at_hand) == len(rows):
            yield at_hand
            return
        del at_hand
        row_of = dict(zip(self.blocks(rows), rows, strict=True))
        for arrived in self.store.experts.arrivals(list(row_of), self.name):
            yield (by_row := {row_of[block]: data for block, data in arrived.items()})
            by_row.clear()  # Or its place in the ring would not be free for the next.

    # One decision for a layer

    def _route(
        self, groups: Groups, tokens: torch.Tensor | None = None, layout: Layout | None = None
    ) -> frozenset[int]:
        """Start all the reads that a router's choice calls for. Returns the experts that the CPU is to compute."""
        store, rows = self.store, list(groups)
        expected, self._expected = self._expected, None
        if not store.streaming:
            return frozenset()
        if expected and expected[0] == rows:
            return frozenset(row for row in expected[1] if layout and on_cpu.has(self.rows[row].storage))
        store.keep_prefetching()
        stacks = [self] if torch_private.in_backward() else [self, *self.later]
        store.experts.pick([block for stack in stacks for block in stack.blocks(rows)])
        for_cpu = self._choose_for_cpu(stacks, groups, tokens, layout) if tokens is not None and layout else frozenset()
        uploaded = [row for row in rows if row not in for_cpu]
        reads = [(stack.name, stack.blocks(uploaded)) for stack in stacks]
        for stack in stacks[1:]:
            stack._expected = rows, for_cpu
        if self._guess:
            self._guessed_right += (len({*self._guess} & groups.keys()) / len(self._guess) - self._guessed_right) / 8
        if tokens is not None and len(stacks) > 1:
            reads += self._guess_following(tokens, len(rows))
        store.experts.prefetch(reads)
        return for_cpu

    def _choose_for_cpu(
        self, stacks: Sequence["ExpertStack"], groups: Groups, tokens: torch.Tensor, layout: Layout
    ) -> frozenset[int]:
        store = self.store
        allowed = store.cpu_experts is True or (store.cpu_experts == "auto" and store.fused and self.source.packed)
        if not (allowed and store.backend.has_vram) or store.backend.shares_ram or torch_private.in_backward():
            return frozenset()
        # An expert that has just won a place in VRAM is uploaded anyway.
        absent = [row for row in groups if self.rows[row].storage.data is None]
        free = [
            row
            for row in absent
            if all(on_cpu.has(stack.rows[row].storage) and not stack.rows[row].on_device for stack in stacks)
        ]
        if not free:
            return frozenset()
        first = free[0]
        speeds = on_cpu.speeds(store.backend, self.rows[first].storage, self._matrix(first, layout.t()), layout)
        counts = {row: groups[row][1] - groups[row][0] for row in free}
        return on_cpu.choose(counts, len(absent), speeds)

    def _guess_following(self, tokens: torch.Tensor, count: int) -> list[tuple[str, list[Block]]]:
        """Hidden states change little from layer to layer, so the next router can be asked a layer early."""
        following = self.following() if self.following else None
        router = following.router if following and following.is_current else None
        if isinstance(router, Lazy):
            storage = router._storage
            is_at_hand = storage.state is State.RESIDENT and not storage.packed
            router = router._layout.view(storage.data) if is_at_hand and storage.data is not None else None
        if following is None or router is None or router.shape[1] != tokens.shape[1]:
            return []
        # When decoding, every expert gets the same token. Of a prompt, a few say as much as all.
        tokens = tokens[:1] if len(tokens) == count else tokens[:: -(-len(tokens) // TOKENS_FOR_A_GUESS)]
        scores = (tokens.to(router.dtype) @ router.detach().t()).softmax(1).amax(0)
        stacks = [following, *following.later]
        most = self.store.experts.ring_bytes // (2 * sum(stack.rows[0].storage.held_bytes for stack in stacks))
        following._guess = scores.topk(min(int(count * GUESSED_SHARE), most, following.count)).indices.tolist()
        guess = following._guess if following._guessed_right >= GOOD_GUESSES else []
        return [(stack.name, stack.blocks(guess)) for stack in stacks]
