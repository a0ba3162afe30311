"""Follows the rows of a view back through copies, to the packed rows that they came from."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from headrace.quantization.matrix import Segment
from headrace.tensors.layout import Layout


class Vectors(NamedTuple):
    """Rows or columns of a view, each of `length` elements that are `step` apart, followed back through sources."""

    places: np.ndarray
    """Their numbers in the view."""
    starts: np.ndarray
    step: int
    length: int
    dtype: torch.dtype


def before_copy(vectors: Vectors, place: Layout, layout: Layout) -> Vectors:
    """Where the vectors that lie along one dimension of `place` were in `layout`."""
    dims: list[tuple[int, int, int]] = []
    for stride, before, size in sorted(zip(place.stride, layout.stride, place.shape, strict=True)):
        if dims and (stride, before) == (dims[-1][0] * dims[-1][2], dims[-1][1] * dims[-1][2]):
            dims[-1] = (*dims[-1][:2], dims[-1][2] * size)
        elif size > 1:
            dims.append((stride, before, size))
    rest, starts, step = vectors.starts - place.offset, np.full_like(vectors.starts, layout.offset), 0
    inside = rest >= 0
    for stride, before, size in reversed(dims):
        index, rest = np.divmod(rest, stride)
        starts += index * before
        inside &= index + (vectors.length if stride == vectors.step else 1) <= size
        step = before if stride == vectors.step else step
    inside &= (rest == 0) & (step > 0)
    return vectors._replace(places=vectors.places[inside], starts=starts[inside], step=step)


def merge_segments(segments: Sequence[Segment]) -> tuple[Segment, ...]:
    merged = [segments[0]]
    for segment in segments[1:]:
        last = merged[-1]
        if last.narrow(last.rows, segment.rows) == segment:
            merged[-1] = last._replace(rows=last.rows + segment.rows)
        else:
            merged.append(segment)
    return tuple(merged)
