"""How large blocks and rings are. Every byte of ring is one that is not resident, and must be moved in each pass."""

from collections.abc import Mapping, Sequence

from headrace.planning.plan import BlockSize, Need, Rings, Tier

SHALLOW, STAGING, DEEP = 1, 2, 6
"""How many typical blocks a ring prefetches.

Where a disk is so much slower than what it feeds that only its bytes matter, one is enough, and two in RAM that
stages reads for a GPU. Otherwise a deep ring rides out uneven blocks.
"""
EXPERTS_AHEAD = 32
SMALLEST_GOOD_RING = 64 << 20
"""Below this, a ring of small blocks does not keep a fast disk busy."""
SMALLEST_GOOD_BLOCK, LARGEST_GOOD_BLOCK = 16 << 20, 64 << 20

Blocks = Sequence[BlockSize]


def block_limit(total: int, budgets: Mapping[Tier, int], slow_disk: bool) -> int:
    """The size above which a module is split into finer blocks."""
    on_device = next(iter(budgets.values()))
    if total <= on_device:
        return max(total // 8, 1)
    room = min(budgets.values()) if total > sum(budgets.values()) else on_device
    limit = room // 64 if slow_disk else min(room // 6, max(room // 24, SMALLEST_GOOD_BLOCK))
    return 1 << max(min(limit, LARGEST_GOOD_BLOCK), 1).bit_length() - 1


def typical_size(blocks: Blocks) -> int:
    """The size of the block that holds the median byte, leaving out the two largest (embedding and head)."""
    sizes = sorted(block.in_ring for block in blocks if block.need is Need.ORDERED)
    sizes = sizes[:-2] if len(sizes) > 4 else sizes
    half = sum(sizes) / 2
    return next((size for size in sizes if (half := half - size) <= 0), 0)


def least_rings(blocks: Blocks) -> Rings:
    ordered, routed = (
        [block.in_ring for block in blocks if block.need is need] for need in (Need.ORDERED, Need.ROUTED)
    )
    return Rings(max(ordered, default=0), max(routed, default=0))


def good_rings(blocks: Blocks, least: Rings, room: int, most: int, depth: int) -> Rings:
    """Rings that keep the link busy, as far as that takes no great share of `room`, and together at most `most`."""
    typical = typical_size(blocks)
    everything = sum(block.in_ring for block in blocks if block.need is Need.ORDERED)
    ideal = least.ordered + depth * typical
    if depth == DEEP:  # Its second half is worth having only where it adds little to what a pass reads.
        ideal = min(ideal, max(least.ordered + depth // 2 * typical, (everything - room) // 16))
    if depth > SHALLOW:  # A model that nearly fits has little to read, so the ring should not double that.
        missing = (everything - most) // 2 if everything > most else room
        ideal = max(ideal, min(SMALLEST_GOOD_RING, room // 4, missing))
    ordered = max(min(ideal, max(least.ordered + typical, room // 3), everything), least.ordered)
    routed = max(min(EXPERTS_AHEAD * least.routed, room // 8), least.routed)
    ordered = max(min(ordered, most - least.routed), 0)
    return Rings(ordered, max(min(routed, most - ordered), 0))
