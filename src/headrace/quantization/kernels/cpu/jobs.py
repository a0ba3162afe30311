"""The kernels that Python calls. They know no format: they divide the work among threads, and call those that do.

Each output is computed by one thread in a fixed order, so a result does not depend on how the work was divided.
"""

import operator
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from headrace.quantization.kernels.cpu.compiler import Target
from headrace.quantization.kernels.cpu.decode import AHEAD, MOST_TOKENS, PLAN, STEP
from headrace.quantization.kernels.cpu.ir import Code, Record, Value, Variable
from headrace.quantization.kernels.cpu.lanes import Columns, from_bits, to_bits

ARGUMENTS = ("plan", "x", "out", "bias", "count", "most", "chunk", "scratch", "threads")
"""Of a job. `count` groups follow, of at most `most` tokens. A task has `chunk` outputs of one group."""
JOB = (*ARGUMENTS, "groups", "tasks", "next", "not_finite")
GROUP = ("packed", "start", "end", "prepared")
"""`prepared` is where the group's activations go, in bytes from the start of the scratch memory."""

SUMS = 12
"""The vectors of sums that a tile's product keeps in registers."""
ROW_PADDING = 64
TILE_ROWS, TILE_PITCH = 96, 4 * STEP + ROW_PADDING
"""A tile of fp32 stays in the L2 cache. Its rows are padded, so that they do not compete for places in L1."""
TILE_BYTES = TILE_ROWS * TILE_PITCH
"""A thread's scratch memory has a tile, and then the sums of its task."""


def sums_bytes(transposed: bool) -> int:
    """For each token of a task."""
    return 4 * (STEP + SUMS if transposed else TILE_ROWS)


def inputs_per_lane(target: Target, dtype: torch.dtype, transposed: bool) -> int:
    """In a panel of activations."""
    return 2 if target.has_quick_bf16 and dtype == torch.bfloat16 and not transposed else 1


def _pitch(per_lane: int) -> int:
    """The bytes from row to row of a tile, which in bf16 has half as many before its padding."""
    return 4 * STEP // per_lane + ROW_PADDING


@contextmanager
def _worker(code: Code, name: str) -> Iterator[tuple[Record, Record, Value, Value]]:
    """Writes what each thread runs. The body gets the job, its plan, a task that no other took, and the thread."""
    with code.function(name, 3) as (thread, _, address):
        job = Record(address, JOB)
        counter = job.at("next").pointer()
        with code.repeat(lambda: code.value("i64", 1, f"atomicrmw add {counter}, i64 1 monotonic"), job.tasks) as task:
            yield job, Record(job.plan, PLAN), task, thread


@contextmanager
def _main(code: Code) -> Iterator[tuple[Record, Record]]:
    """Writes what Python calls. It returns whether some sum was not finite."""
    with code.function("main", 1, result=lambda: job.not_finite) as (arguments,):
        job = Record(code.stack(8 * len(JOB)), JOB)
        job.at("not_finite").store(arguments.like(0))
        job.address.store(arguments.load("i64", len(ARGUMENTS)))
        job.at("groups").store(arguments + 8 * len(ARGUMENTS))
        yield job, Record(job.plan, PLAN)


def _run(code: Code, job: Record, worker: str, tasks: Value, threads: Value) -> None:
    job.at("tasks").store(tasks)
    job.at("next").store(tasks.like(0))
    call = Record(job.plan, PLAN).parallel_for
    call.call(0, threads.minimum(tasks), 1, code.address_of(f"@{worker}"), job.address, returns="i32")


def _count(size: Value, step: Value | int) -> Value:
    return (size + step - 1) // step


def _group(job: Record, number: Value) -> Record:
    return Record(job.groups + number * (8 * len(GROUP)), GROUP)


def _task(job: Record, task: Value, size: Value) -> tuple[Record, Value, Value]:
    """A task's group, and its range of the `size` outputs."""
    chunks = _count(size, job.chunk)
    low = task % chunks * job.chunk
    return _group(job, task // chunks), low, (low + job.chunk).minimum(size)


def _write_finish(code: Code, dtype: torch.dtype) -> None:
    """Adds the bias to a token's sums, which are `stride` bytes apart, rounds them, and puts them in their places."""
    kind, size = f"i{8 * dtype.itemsize}", dtype.itemsize
    with code.function("finish", 6) as (address, token, low, high, sums, stride):
        job = Record(address, JOB)
        plan = Record(job.plan, PLAN)
        out, bias, order, start = job.out + token * plan.outputs * size, job.bias, plan.order, plan.start
        middle = order.compare("eq", 0).select(high - (high - low) % 8, low)
        for lanes, begin, end in ((8, low, middle), (1, middle, high)):
            with code.loop(begin, end, lanes) as row:
                place = Variable(start + row)
                with code.when(order.compare("ne", 0)):
                    place.set((order + 4 * row).load("i32").resize(64))
                found = code.join([(sums + (row - low + lane) * stride).load("float") for lane in range(lanes)])
                largest = (found.bitcast("i32") & 0x7F800000).compare("eq", 0x7F800000)
                with code.when(largest.resize(32, signed=True).fold(operator.or_).compare("ne", 0)):
                    job.at("not_finite").store(low.like(1))
                values = Variable(found)
                with code.when(bias.compare("ne", 0)):
                    values.set(found + from_bits((bias + place.get() * size).load(kind, lanes), dtype))
                (out + place.get() * size).store(to_bits(values.get(), dtype))


def write_fused(code: Code, target: Target, dtype: torch.dtype) -> None:
    """For few tokens: weights are decoded in registers, once for every MOST_TOKENS."""
    _write_finish(code, dtype)
    with _worker(code, "prepare") as (job, plan, task, _):
        group, token = _group(job, task // job.most), task % job.most
        with code.when((group.start + token).compare("slt", group.end)):
            x = job.x + (group.start + token) * plan.columns * dtype.itemsize
            plan.prepare.call(x, plan.columns, job.scratch + group.prepared + token * plan.token_bytes)
    with _worker(code, "multiply") as (job, plan, task, _):
        group, begin, end = _task(job, task, plan.rows)
        rows = 32  # Few enough to be still in the cache for the next tokens.
        sums = code.stack(4 * MOST_TOKENS * rows)
        with code.loop(begin, end, rows) as low, code.loop(group.start, group.end, MOST_TOKENS) as first:
            high, tokens = (low + rows).minimum(end), (group.end - first).minimum(MOST_TOKENS)
            prepared = job.scratch + group.prepared + (first - group.start) * plan.token_bytes
            (plan.at("dot1") + 8 * (tokens - 1)).load().call(plan.address, group.packed, low, high, prepared, sums)
            with code.loop(0, tokens) as token:
                code.address_of("@finish").call(
                    job.address, first + token, low, high, sums + 4 * token, 4 * MOST_TOKENS
                )
    with _main(code) as (job, plan):
        tokens = job.count * job.most
        _run(code, job, "prepare", tokens, (tokens * plan.columns >> 13).maximum(1).minimum(job.threads))
        _run(code, job, "multiply", job.count * _count(plan.rows, job.chunk), job.threads)


def write_tiled(code: Code, target: Target, dtype: torch.dtype, transposed: bool, order: Columns) -> None:
    """For many tokens: exact tiles of fp32, times panels of activations that have a token in each lane.

    `order` is that of the first columns of a tile. Where bf16 is quicker, a tile is rounded to that, as the plain
    model's weights are, and each lane has two adjacent inputs.
    """
    width, size = target.lanes // 4, dtype.itemsize
    panel, per_lane = 2 * width, inputs_per_lane(target, dtype, transposed)
    _write_finish(code, dtype)
    for vectors in (1, 2):
        _write_block(code, width, vectors, transposed, per_lane)
    if transposed:
        _write_few(code, width)

    def sizes(plan: Record) -> tuple[Value, Value]:
        return (plan.columns, plan.rows) if transposed else (plan.rows, plan.columns)

    with _worker(code, "prepare") as (job, plan, task, _):
        panels, (_, inputs) = _count(job.most, panel), sizes(plan)
        group, first = _group(job, task // panels), task % panels * panel
        x, start, last = job.x, group.start + first, group.end - 1
        out = job.scratch + group.prepared + first * inputs * (4 // per_lane)
        span = max(len(order), 64)
        places = code.table(np.argsort([at + n for at in range(0, span, len(order)) for n in order]).astype(np.uint8))
        lanes = (_count(last + 1 - start, width) * width).minimum(panel)
        with code.when(start.compare("sle", last)), code.loop(0, inputs, span) as low, code.loop(0, lanes) as lane:
            line = x + ((start + lane).minimum(last) * inputs + low) * size
            with code.loop(0, (inputs - low).minimum(span)) as at:
                place = low + (places + at).load("i8").resize(64)
                bits = (line + at * size).load(f"i{8 * size}")
                address = out + (place // per_lane * panel + lane) * 4 + place % per_lane * 2
                address.store(bits if per_lane == 2 else from_bits(bits, dtype))
    with _worker(code, "multiply") as (job, plan, task, thread):
        outputs, inputs = sizes(plan)
        group, low, high = _task(job, task, outputs)
        tile = job.scratch + thread * (_count(job.most, panel) * (sums_bytes(transposed) * panel) + TILE_BYTES)
        tokens, sums, depth = group.end - group.start, tile + TILE_BYTES, TILE_ROWS if transposed else STEP
        padded = _count(high - low, SUMS) * SUMS
        with code.loop(0, _count(tokens, panel) * padded) as at:
            (sums + at * (4 * panel)).store(code.constant("float", 0, panel))
        with code.loop(0, inputs, depth) as begin:
            end = (begin + depth).minimum(inputs)
            ranges = (begin, end, low, high) if transposed else (low, high, begin, end)
            ahead = plan.pitch0 * 8 if transposed else plan.pitch0 * STEP // inputs + 64
            plan.dequantize.call(plan.address, group.packed, *ranges, tile, _pitch(per_lane), ahead)
            with code.loop(0, tokens, panel) as first:
                x = job.scratch + group.prepared + (first * inputs + begin * panel) * (4 // per_lane)
                narrow = (tokens - first).compare("sle", width)
                block = narrow.select(code.address_of("@block1"), code.address_of("@block2"))
                if transposed:
                    block = (tokens - first).compare("sle", 3).select(code.address_of("@few"), block)
                block.call(tile, x, sums + first * padded * 4, high - low, (end - begin) // per_lane, tokens - first)
        with code.loop(0, tokens) as token:
            found = sums + ((token - token % panel) * padded + token % panel) * 4
            code.address_of("@finish").call(job.address, group.start + token, low, high, found, 4 * panel)
    with _main(code) as (job, plan):
        _run(code, job, "prepare", job.count * _count(job.most, panel), job.threads)
        _run(code, job, "multiply", job.count * _count(sizes(plan)[0], job.chunk), job.threads)


def _add_bf16_pairs(left: Value, right: Value, total: Value) -> Value:
    """Like `fma`, for lanes that each hold two bf16."""
    pairs = left.bitcast("bfloat"), left.like(right).bitcast("bfloat")
    return left.code.intrinsic("llvm.x86.avx512bf16.dpbf16ps.512", "float", left.lanes, total, *pairs)


def _write_block(code: Code, width: int, vectors: int, transposed: bool, per_lane: int) -> None:
    """Adds a tile times a panel, or times its first half, to the sums."""
    across, along = (4, TILE_PITCH) if transposed else (_pitch(per_lane), 4)
    fma = _add_bf16_pairs if per_lane == 2 else Value.fma
    rows, line = SUMS // vectors, 8 * width
    with code.function(f"block{vectors}", 6) as (tile, x, out, outputs, depth, _), code.loop(0, outputs, rows) as low:
        sums = [[Variable(code.constant("float", 0, width)) for _ in range(vectors)] for _ in range(rows)]
        middle = depth - depth % 4
        for unrolled, begin, end in ((4, depth.like(0), middle), (1, middle, depth)):
            with code.loop(begin, end, unrolled) as at:
                for n in range(unrolled):
                    tokens = (x + (at + n) * line).load("float", width * vectors).split(width)
                    for row, totals in enumerate(sums):
                        weight = (tile + (low + row) * across + (at + n) * along).load("float", volatile=True)
                        for some, total in zip(tokens, totals, strict=True):
                            total.set(fma(some, weight, total.get()))
        for row, totals in enumerate(sums):
            for number, total in enumerate(totals):
                address = out + (low + row) * line + 4 * width * number
                address.store(address.load("float", width) + total.get())


def _write_few(code: Code, width: int) -> None:
    """The same sums for a transposed tile and very few tokens, with an output in each lane."""
    lanes, line = 8 * width, 4 * 2 * width
    with code.function("few", 6) as (tile, x, out, outputs, depth, tokens):
        buffer = code.stack(4 * lanes)
        with code.loop(0, outputs, lanes) as low, code.loop(0, tokens) as token:
            total = Variable(code.constant("float", 0, lanes))
            with code.loop(0, depth) as at:
                weights = (tile + at * TILE_PITCH + 4 * low).load("float", lanes)
                total.set(weights.fma((x + at * line + 4 * token).load("float"), total.get()))
            buffer.store(total.get())
            with code.loop(low, (low + lanes).minimum(outputs)) as output:
                address = out + output * line + 4 * token
                address.store(address.load("float") + (buffer + 4 * (output - low)).load("float"))


def write_rows(code: Code, target: Target, dtype: torch.dtype) -> None:
    """Dequantizes `count` rows: the first ones, or, if `x` is not null, those that it lists as int64."""
    with _worker(code, "dequantize") as (job, plan, task, _):
        columns, low, buffer = plan.columns, task * job.chunk, code.stack(8 * STEP)
        with code.loop(low, (low + job.chunk).minimum(job.count)) as number:
            row = Variable(number)
            with code.when(job.x.compare("ne", 0)):
                row.set((job.x + 8 * number).load().maximum(0).minimum(plan.rows - 1))
            out, rows = job.out + number * columns * dtype.itemsize, (row.get(), row.get() + 1)
            if dtype == torch.float32:
                plan.dequantize.call(plan.address, 0, *rows, 0, columns, out, 0, AHEAD)
            else:
                with code.loop(0, columns, 2 * STEP) as start:
                    end = (start + 2 * STEP).minimum(columns)
                    plan.dequantize.call(plan.address, 0, *rows, start, end, buffer, 0, AHEAD)
                    with code.loop(start, end, 16) as at:
                        (out + 2 * at).store(to_bits((buffer + 4 * (at - start)).load("float", 16), dtype))
    with _main(code) as (job, plan):
        _run(code, job, "dequantize", _count(job.count, job.chunk), job.threads)
