"""The kernels for CUDA and ROCm. Each is compiled on first use, and checked before it serves."""

import functools
import logging
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from headrace.quantization.description import Format
from headrace.quantization.kernels import Group
from headrace.quantization.kernels.triton import checks
from headrace.quantization.kernels.triton.code import TYPES, WIDEST
from headrace.quantization.kernels.triton.decoder import tables_of
from headrace.quantization.kernels.triton.launch import Launch, load
from headrace.quantization.kernels.triton.source import Dequantize, Product, Tiling
from headrace.quantization.matrix import Matrix, Segment
from headrace.torch_private import outside_inference_mode

log = logging.getLogger("headrace")

BATCH = 4
"""Rows of activations that share one decoding of the weight, unless there is only one."""
FUSED_ROWS, FUSED_WORK = 16, 1 << 27
"""Beyond both this many rows and this many multiplications, dequantizing for the tensor cores is quicker."""
SLOTS = (1, 8, 32)
"""The numbers of groups that a launch can take. They are among its arguments, so no table is copied to the device."""
SHORT_ROW = 2048
"""Shorter rows would leave threads idle, so they are joined to be dequantized, where the format allows."""
TILINGS = {
    "dequantize": Tiling(rows=4, unit=16, warps=4),
    "one row": Tiling(rows=8, unit=32, warps=2, fence=True),
    "batch": Tiling(rows=4, unit=32, warps=2, fence=True),  # With another unit or warps, sums would differ.
    "transposed": Tiling(rows=128, unit=8, warps=16),
}

_launches: dict[tuple[Dequantize | Product, torch.device], Launch | None] = {}


class _Step(NamedTuple):
    """A segment's launch, with the arguments that never change."""

    launch: Launch
    programs: int
    arguments: tuple[int, ...]

    def run(self, x: Tensor, out: Tensor, bias: Tensor | None, batches: int, groups: Sequence[int]) -> None:
        """`groups` has an address, a start and an end for each slot."""
        addresses = x.data_ptr(), out.data_ptr(), 0 if bias is None else bias.data_ptr()
        self.launch(self.programs * batches, len(groups) // 3, *addresses, batches, *self.arguments, *groups)


def linear(x: Tensor, matrix: Matrix, packed: Tensor, bias: Tensor | None) -> Tensor | None:
    (*leading, inputs), outputs = x.shape, matrix.shape[0]
    count, device = x.numel() // inputs, x.get_device()
    if (count != 1 and not 0 < count <= _most_rows(matrix)) or not _holds(packed, matrix, device):
        return None
    address = packed.data_ptr()
    if not (steps := _steps(matrix, packed, x.dtype, 1 if count == 1 else BATCH, 1, address)):
        return None
    if bias is not None and not (bias.shape == (outputs,) and bias.dtype == x.dtype and bias.get_device() == device):
        return None
    x, bias = _dense(x), None if bias is None else bias.contiguous()
    out = x.new_empty(*leading, outputs)
    for step in steps:
        step.run(x, out, bias, -(-count // BATCH), (address, 0, count))
    return out


def grouped_linear(x: Tensor, matrix: Matrix, groups: Sequence[Group], out: Tensor) -> Sequence[Group]:
    """Returns the groups that are left to do."""
    (outputs, inputs), count, device = matrix.shape, len(x), x.get_device()
    if (
        x.shape != (count, inputs)
        or out.shape != (count, outputs)
        or (out.dtype, out.get_device()) != (x.dtype, device)
    ):
        return groups
    taken, left, limit = [], [], _most_rows(matrix)
    for group in groups:
        packed, start, end = group
        if 0 <= start < end <= min(count, start + limit) and _holds(packed, matrix, device):
            taken.append(group)
        elif start != end:
            left.append(group)
    x = _dense(x)
    for low in range(0, len(taken), SLOTS[-1]):
        some, addresses, most = taken[low : low + SLOTS[-1]], 0, 0
        arguments: list[int] = []
        for packed, start, end in some:
            arguments += (address := packed.data_ptr()), start, end
            addresses, most = addresses | address, max(most, end - start)
        slots = next(size for size in SLOTS[1:] if size >= len(some))
        if not (steps := _steps(matrix, some[0][0], x.dtype, 1 if most == 1 else BATCH, slots, addresses)):
            left += some
        for step in steps:
            step.run(x, out, None, -(-most // BATCH), arguments + [0] * (3 * slots - len(arguments)))
    return left


def dequantize(segment: Segment, planes: Sequence[Tensor], out: Tensor, indexes: Tensor | None) -> bool:
    if out.dtype not in TYPES or not out.numel() or any(plane.device != out.device for plane in planes):
        return False
    if indexes is None and segment.format.is_flat and segment.columns % segment.format.period[1] == 0:
        joined = math.gcd(segment.rows, 1 << max(SHORT_ROW // segment.columns, 1).bit_length() - 1)
        segment = segment._replace(rows=segment.rows // joined, columns=segment.columns * joined)
        out = out.view(segment.rows, segment.columns)
    addresses, indexes = (
        [plane.data_ptr() for plane in planes],
        None if indexes is None else indexes.long().contiguous(),
    )
    alignments = tuple(math.gcd(address, WIDEST) for address in (*addresses, out.data_ptr()))
    kernel = Dequantize(segment.format, segment.columns, out.dtype, alignments, TILINGS["dequantize"])

    def run(launch: Launch, out: Tensor, indexes: Tensor | None) -> None:
        chosen, tables = 0 if indexes is None else indexes.data_ptr(), _tables(segment.format, out.device).data_ptr()
        launch(kernel.programs(len(out)), 1, out.data_ptr(), chosen, len(out), tables, segment.first, *addresses)

    def check(launch: Launch) -> bool:
        return checks.dequantizes(functools.partial(run, launch), segment, planes, out.dtype)

    if launch := _checked(kernel, out.device, check):
        run(launch, out, indexes)
    return launch is not None


def _most_rows(matrix: Matrix) -> int:
    return max(FUSED_ROWS, FUSED_WORK // (matrix.rows * matrix.columns))


def _holds(packed: Tensor, matrix: Matrix, device: int) -> bool:
    """A kernel gets bare addresses. What it must not touch is left to torch, which raises."""
    return packed.get_device() == device and packed.numel() >= matrix.nbytes


def _dense(x: Tensor) -> Tensor:
    x = x.contiguous()
    return x.clone() if x.data_ptr() % WIDEST else x


def _steps(matrix: Matrix, packed: Tensor, dtype: torch.dtype, batch: int, slots: int, addresses: int) -> list[_Step]:
    """A launch for each segment, or none. `addresses` has the bits of all the groups' addresses."""
    key = "triton", packed.get_device(), dtype, batch, slots, addresses % WIDEST
    if (steps := matrix.prepared.get(key)) is not None:
        return steps  # type: ignore[no-any-return]
    if dtype not in TYPES or (matrix.transposed and len(matrix.segments) > 1):
        return []
    steps = []
    for place, segment in matrix.placed():
        tiling = TILINGS["transposed" if matrix.transposed else "one row" if batch == 1 else "batch"]
        if segment.rows < tiling.rows and not matrix.transposed:
            tiling = tiling._replace(rows=1)
        alignments = tuple(math.gcd(addresses, offset, WIDEST) for offset in segment.offsets)
        kernel = Product(segment.format, segment.columns, dtype, alignments, matrix.transposed, batch, slots, tiling)
        launch = _checked(kernel, packed.device, functools.partial(_check_product, kernel, segment, packed))
        if launch is None:
            return []
        order = matrix.order_on(packed.device)
        steps.append(_step(launch, kernel, segment, packed.device, place, matrix.rows, order))
    matrix.prepared[key] = steps
    return steps


def _step(
    launch: Launch, kernel: Product, segment: Segment, device: torch.device, place: int, rows: int, order: Tensor | None
) -> _Step:
    addresses = 0 if order is None else order.data_ptr(), _tables(segment.format, device).data_ptr()
    arguments = segment.rows, place, rows, *addresses, segment.first, *segment.offsets
    return _Step(launch, kernel.programs(segment.rows), arguments)


def _check_product(kernel: Product, segment: Segment, packed: Tensor, launch: Launch) -> bool:
    """On the segment's first rows in reverse order, in the last slot."""
    part = segment.narrow(0, min(segment.rows, kernel.tiling.rows + 1))
    order = torch.arange(part.rows - 1, -1, -1, device=packed.device)
    step = _step(launch, kernel, part, packed.device, 0, part.rows, order)

    def run(x: Tensor, out: Tensor, bias: Tensor) -> None:
        groups = [0, 0, 0] * (kernel.slots - 1) + [packed.data_ptr(), 0, len(x)]
        step.run(x, out, bias, 1, groups)

    return checks.multiplies(run, kernel, part, part.planes(packed), order)


def _checked(kernel: Dequantize | Product, device: torch.device, check: Callable[[Launch], bool]) -> Launch | None:
    key = kernel, device
    if key in _launches:
        return _launches[key]
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():  # The check would wait for the device.
        return None
    try:
        launch = load(kernel.source(), device)
        if not check(launch):
            raise ArithmeticError("its results differ from torch's")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        if None not in _launches.values():
            cause = str(error).strip().splitlines()[-1:]
            log.warning("Triton cannot serve %s (%s), so slower operators do.", kernel.format.name, "".join(cause))
        log.debug("The kernel was %s.", kernel, exc_info=True)
        _launches[key] = None
    else:
        _launches[key] = launch
    return _launches[key]


@functools.cache
def _tables(format: Format, device: torch.device) -> Tensor:
    with outside_inference_mode():
        return torch.tensor(list(tables_of(format)[1]), dtype=torch.uint8, device=device)
