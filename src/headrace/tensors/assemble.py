"""Turns copies, casts and concatenations of sources into the simplest source that gives the same bytes."""

import itertools
import math
from collections.abc import Sequence

import torch

from headrace.tensors.layout import Layout
from headrace.tensors.source import Cast, Rearranged, Recipe, Source, Stored, joined

SHORTEST_RUN = 4096
"""Interleaving finer than this is done by a copy after reading, not by separate reads."""
SHORT_RUN, MANY_RUNS = 64 << 10, 256
"""And so is interleaving in many short runs, such as a permutation of rows."""

Pieces = Sequence[tuple[Layout, Recipe]]


def copy_as(recipe: Recipe, layout: Layout) -> Source:
    """The bytes of a dense tensor with `layout` that holds the recipe's values."""
    before = recipe.layout.dtype
    source = assemble([(layout._replace(dtype=before), recipe)], before)
    return source if before == layout.dtype else source.cast(before, layout.dtype)


def concatenate(recipes: Sequence[Recipe], dim: int, layout: Layout) -> Source:
    """The bytes of `torch.cat`, for recipes of one dtype."""
    pieces, offset = [], 0
    for recipe in recipes:
        pieces.append((layout._replace(shape=recipe.layout.shape, offset=offset), recipe))
        offset += recipe.layout.shape[dim] * layout.stride[dim]
    return assemble(pieces, layout.dtype)


def assemble(pieces: Pieces, dtype: torch.dtype) -> Source:
    """Bytes made by copying each recipe to its place. The places cover them exactly."""
    place, (source, layout) = pieces[0]
    if len(pieces) == 1 and _runs(place, layout)[1] == source.nbytes == place.nbytes:
        return source
    if uncast := _before_cast(pieces, dtype):
        before = uncast[0][0].dtype
        return Cast(assemble(uncast, before), before, dtype)
    nbytes = sum(place.nbytes for place, _ in pieces)
    runs = []
    for place, (source, layout) in pieces:
        starts, length = _runs(place, layout)
        if starts is None or (source.packed and len(starts) > 1 and length < SHORT_RUN and len(pieces) == 1):
            return Rearranged([_trimmed(*piece) for piece in pieces], nbytes)
        for to, start in starts:
            if (part := source.slice(start, length)) is None:
                return Rearranged(pieces, nbytes)
            runs.append((to, part))
    whole = joined([part for _, part in sorted(runs, key=lambda run: run[0])])
    return Stored.of(whole.ranges, dtype) if isinstance(whole, Stored) else whole


def _trimmed(place: Layout, recipe: Recipe) -> tuple[Layout, Recipe]:
    """The same piece, without the bytes of its source that lie before and after it."""
    start, end = recipe.layout.extent
    part = recipe.source.slice(start, end - start) if end - start < recipe.source.nbytes else None
    return place, Recipe(part, recipe.layout._replace(offset=0)) if part else recipe


def _before_cast(pieces: Pieces, dtype: torch.dtype) -> Pieces:
    """The same pieces without their casts, if all have the same one: a single cast can then come last."""
    casts = [source for _, (source, _) in pieces if isinstance(source, Cast) and source.after == dtype]
    if len(casts) < len(pieces) or len({cast.before for cast in casts}) != 1:
        return []
    return [
        (place._replace(dtype=cast.before), Recipe(cast.inputs[0], layout._replace(dtype=cast.before)))
        for (place, (_, layout)), cast in zip(pieces, casts, strict=True)
    ]


def _runs(place: Layout, layout: Layout) -> tuple[list[tuple[int, int]] | None, int]:
    """The stretches that are unbroken on both sides of a copy: their (to, from) offsets and their length, in bytes."""
    item = place.dtype.itemsize
    if not place.nbytes:
        return [], 0
    dims = sorted(dim for dim in zip(place.stride, layout.stride, place.shape, strict=True) if dim[2] > 1)
    length = 1
    while dims and dims[0][0] == dims[0][1] == length:
        length *= dims.pop(0)[2]
    if dims and length * item < (SHORT_RUN if math.prod(dim[2] for dim in dims) > MANY_RUNS else SHORTEST_RUN):
        return None, length * item
    steps = [[(index * to, index * start) for index in range(size)] for to, start, size in dims]
    starts = [
        ((place.offset + sum(to for to, _ in step)) * item, (layout.offset + sum(start for _, start in step)) * item)
        for step in itertools.product(*steps)
    ]
    return starts, length * item
