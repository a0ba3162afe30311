"""fp8 codes times scales, and the narrowing that `storage_dtype` asks for."""

from functools import partial

import torch

from headrace.backends import casts_in_kernels, fp8
from headrace.errors import OptionError
from headrace.quantization.packed import ByRows, Packed, Plane, from_halves
from headrace.tensors.source import Cast, Source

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
    if scales is None:
        return Packed([codes], [_plane(dtype, columns)], partial(_widen, dtype), columns)

    def convert(out: torch.Tensor, rows: torch.Tensor, factors: torch.Tensor) -> None:
        _widen(dtype, out, rows, _values(factors, scales[1]), block[1])

    planes = [_plane(dtype, columns), _plane(scales[1], -(-columns // block[1]), block[0])]
    return Packed([codes, scales[0]], planes, convert, columns)


def _plane(dtype: torch.dtype, width: int, group: int = 1) -> Plane:
    return Plane(torch.uint8 if is_fp8(dtype) else dtype, width, group)


def _values(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A new fp32 tensor. Only CUDA is asked for an fp8 type: other devices have none, or convert it slowly."""
    if not is_fp8(dtype):
        return codes.to(torch.float32, copy=True)
    if casts_in_kernels(codes.device):
        return codes.view(dtype).float()
    if dtype == E5M2:  # The upper half of an fp16.
        return codes.view(torch.int8).short().bitwise_left_shift_(8).view(torch.float16).float()
    if dtype == E4M3 and codes.is_cpu and codes.bitwise_and(0x7F).amax() != 0x7F:
        # But for NaN, its bits in an fp16's places give the value over 256.
        bits = codes.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000)
        return bits.view(torch.float16).float().mul_(256)
    return fp8.decode(codes, dtype, torch.float32)


def _widen(
    dtype: torch.dtype, out: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor | None = None, span: int = 1
) -> None:
    in_place = is_fp8(dtype) and casts_in_kernels(out.device)  # Any wider type holds an fp8 value exactly.
    values, columns = out.copy_(codes.view(dtype)) if in_place else _values(codes, dtype), out.shape[1]
    if scales is not None and columns % span:
        values.mul_(scales[:, :, None].expand(-1, -1, span).flatten(1)[:, :columns])
    elif scales is not None:
        values.view(len(values), -1, span).mul_(scales[:, :, None])
    if not in_place:
        out.copy_(values)


def narrowed(source: Source, dtype: torch.dtype, columns: int, storage: torch.dtype) -> Source:
    """Elements of `dtype` as they are held in `storage`. In fp8, each row's codes are followed by its scale."""
    if storage == torch.bfloat16:  # It has the range of fp32.
        return source.cast(dtype, storage)
    stored = dtype
    if isinstance(source, Cast):  # Cast row by row, so that the whole weight is never there in `dtype`.
        stored, source = source.before, source.inputs[0]

    def convert(out: torch.Tensor, rows: torch.Tensor) -> None:
        if not in_range(rows := rows.to(dtype), storage):
            raise OptionError(
                f"A weight has infinite or huge values, which storage_dtype={storage} cannot hold. "
                'Spare its module, as in storage_dtype={"default": ..., "its.name": None}.'
            )
        if is_fp8(storage):
            narrow_rows(out, rows, storage)
        else:
            out.copy_(rows)

    held, width = (torch.uint8, columns + SCALE_BYTES) if is_fp8(storage) else (storage, columns)
    return ByRows([source], [Plane(stored, columns)], convert, held, width)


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

    def convert(out: torch.Tensor, rows: torch.Tensor) -> None:
        scales = rows[:, columns:].reshape(-1).clone().view(torch.float32)
        _widen(storage, out, rows[:, :columns], scales[:, None], columns)

    plane = Plane(torch.uint8, columns + SCALE_BYTES)
    packed = Packed([held], [plane], convert, columns) if is_fp8(storage) else from_halves(held, storage)
    return packed if dtype == torch.float32 else packed.cast(torch.float32, dtype)
