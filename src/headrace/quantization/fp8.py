"""fp8 codes times scales, and the narrowing that `storage_dtype` asks for."""

import functools
from collections.abc import Sequence

import torch

from headrace.errors import OptionError
from headrace.quantization.description import ALL, Format, Plane
from headrace.quantization.packed import ByRows, Packed, aligned, from_halves
from headrace.tensors.source import Cast, Source, values_at_a_time

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
SCALE_BYTES = 4


def is_fp8(dtype: torch.dtype) -> bool:
    return str(dtype).startswith("torch.float8")


def scaled(
    codes: Source,
    dtype: torch.dtype,
    columns: int,
    scales: tuple[Source, torch.dtype] | None = None,
    block: tuple[int, int] = (1, 1),
) -> Packed:
    """Rows of `dtype`, with a scale for each `block` of rows and columns if there are any."""
    if dtype == torch.float64:
        codes, dtype = codes.cast(dtype, torch.float32), torch.float32
    if scales is None:
        return Packed([codes], _format(dtype), columns)
    if scales[1] == torch.float64:
        scales = scales[0].cast(torch.float64, torch.float32), torch.float32
    rows = codes.nbytes // dtype.itemsize // columns
    block = ALL if block[0] >= rows else block[0], ALL if block[1] >= columns else block[1]
    return Packed([codes, scales[0]], _format(dtype, scales[1], block), columns)


@functools.cache
def _format(
    dtype: torch.dtype, scales: torch.dtype | None = None, block: tuple[int, int] = (1, ALL), interleaved: bool = False
) -> Format:
    value = Plane(0, dtype.itemsize).real(dtype)
    if scales is not None:
        value *= Plane(1, scales.itemsize, block[1], block[0]).real(scales)
    return Format(str(dtype).removeprefix("torch."), value, interleaved)


class Narrowed(ByRows):
    """Rows of `stored` elements, rounded to `dtype` and then to `storage`. In fp8 a row's scale follows its codes."""

    def __init__(self, source: Source, stored: torch.dtype, dtype: torch.dtype, columns: int, storage: torch.dtype):
        kept, width = (torch.uint8, columns + SCALE_BYTES) if is_fp8(storage) else (storage, columns)
        line = columns * stored.itemsize
        super().__init__([source], [(line, 1)], kept, source.nbytes // line, width)
        self.dtypes = stored, dtype, storage

    def make_rows(self, out: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
        stored, dtype, storage = self.dtypes
        values = aligned(inputs[0], stored).view(len(out), -1)
        step = max(values_at_a_time(out.device) // values.shape[1], 1)
        for target, rows in zip(out.split(step), values.split(step), strict=True):
            if not in_range(rows := rows.to(dtype), storage):
                raise OptionError(
                    f"A weight has infinite or huge values, which storage_dtype={storage} cannot hold. "
                    'Spare its module, as in storage_dtype={"default": ..., "its.name": None}.'
                )
            if is_fp8(storage):
                narrow_rows(target, rows, storage)
            else:
                target.copy_(rows)


def narrowed(source: Source, dtype: torch.dtype, columns: int, storage: torch.dtype) -> Source:
    """Elements of `dtype` as they are kept in `storage`."""
    if storage == torch.bfloat16:  # It has the range of fp32.
        return source.cast(dtype, storage)
    if isinstance(source, Cast):  # Cast row by row, so that the whole weight is never there in `dtype`.
        return Narrowed(source.inputs[0], source.before, dtype, columns, storage)
    return Narrowed(source, dtype, dtype, columns, storage)


def in_range(values: torch.Tensor, storage: torch.dtype) -> bool:
    """Whether narrowing only rounds. Scales let fp8 hold any finite value, and the 16-bit types have infinities."""
    ends = torch.stack([values.amin(), values.amax()])
    if is_fp8(storage):
        return bool(ends.isfinite().all())
    return bool(ends.to(storage).isfinite().all()) or torch.equal(values.to(storage).isinf(), values.isinf())


def narrow_rows(out: torch.Tensor, rows: torch.Tensor, storage: torch.dtype) -> None:
    """Only uses operations that round alike on every device, so that every tier gets the same bytes."""
    values, top = rows.float(), torch.finfo(storage).max
    scales = values.abs().amax(1, keepdim=True)
    scales = scales.div_(torch.full_like(scales, top)).clamp_(min=torch.finfo(torch.float32).tiny)
    values = (values / scales).clamp_(-top, top)
    out[:, :-SCALE_BYTES].copy_((values if values.is_cuda else values.cpu()).to(storage).view(torch.uint8))
    out[:, -SCALE_BYTES:].copy_(scales.view(torch.uint8))


def widened(held: Source, dtype: torch.dtype, columns: int, storage: torch.dtype) -> Source:
    """What the bytes of `narrowed` stand for."""
    if is_fp8(storage):
        packed = Packed([held], _format(storage, torch.float32, interleaved=True), columns)
    else:
        packed = from_halves(held, storage)
    return packed if dtype == torch.float32 else packed.cast(torch.float32, dtype)
