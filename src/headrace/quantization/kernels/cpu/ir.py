"""Writes LLVM's intermediate language from Python: values with operators, loops and memory. Addresses are i64."""

import itertools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "half": 16, "bfloat": 16, "float": 32, "double": 64}


def type_name(kind: str, lanes: int) -> str:
    return kind if lanes == 1 else f"<{lanes} x {kind}>"


def _literal(kind: str, number: Any) -> str:
    if kind == "float":
        return "0x" + struct.pack(">d", float(np.float32(number))).hex()
    half = 1 << BITS[kind] - 1
    return str((int(number) + half) % (2 * half) - half)


def _binary(on_integers: str, on_floats: str = "") -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        name = on_floats if self.kind == "float" else on_integers
        return self.code.value(self.kind, self.lanes, f"{name} {self}, {self.like(other).name}")

    return apply


class Value:
    """A scalar, or a vector of any number of lanes, which LLVM divides among the machine's registers."""

    def __init__(self, code: "Code", kind: str, lanes: int, name: str) -> None:
        self.code, self.kind, self.lanes, self.name = code, kind, lanes, name

    def __str__(self) -> str:
        return f"{type_name(self.kind, self.lanes)} {self.name}"

    __add__ = __radd__ = _binary("add", "fadd")
    __mul__ = __rmul__ = _binary("mul", "fmul")
    __sub__, __truediv__ = _binary("sub", "fsub"), _binary("", "fdiv")
    __floordiv__, __mod__ = _binary("udiv"), _binary("urem")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("lshr")

    def like(self, other: Any) -> "Value":
        return other.splat(self.lanes) if isinstance(other, Value) else self.code.constant(self.kind, other, self.lanes)

    def compare(self, test: str, other: Any) -> "Value":
        name = "fcmp" if self.kind == "float" else "icmp"
        return self.code.value("i1", self.lanes, f"{name} {test} {self}, {self.like(other).name}")

    def select(self, yes: "Value", no: Any) -> "Value":
        return self.code.value(yes.kind, yes.lanes, f"select {self}, {yes}, {yes.like(no)}")

    def minimum(self, other: Any) -> "Value":
        return self.compare("slt", other).select(self, other)

    def maximum(self, other: Any) -> "Value":
        return self.compare("sgt", other).select(self, other)

    def convert(self, how: str, kind: str) -> "Value":
        return self.code.value(kind, self.lanes, f"{how} {self} to {type_name(kind, self.lanes)}")

    def resize(self, bits: int, signed: bool = False) -> "Value":
        if bits == BITS[self.kind]:
            return self
        return self.convert("trunc" if bits < BITS[self.kind] else "sext" if signed else "zext", f"i{bits}")

    def bitcast(self, kind: str) -> "Value":
        lanes = self.lanes * BITS[self.kind] // BITS[kind]
        return self.code.value(kind, lanes, f"bitcast {self} to {type_name(kind, lanes)}")

    def splat(self, lanes: int) -> "Value":
        return self if lanes == self.lanes else self.pick([0] * lanes)

    def pick(self, lanes: Any, other: "Value | None" = None) -> "Value":
        """These lanes, of which those of `other` follow this value's."""
        lanes = list(lanes)
        if lanes == list(range(self.lanes)):
            return self
        if len(lanes) == 1:
            return self.code.value(self.kind, 1, f"extractelement {self}, i32 {lanes[0]}")
        first = self.code.join([self, self]) if self.lanes == 1 else self
        mask = self.code.constant("i32", lanes, len(lanes))
        return self.code.value(self.kind, len(lanes), f"shufflevector {first}, {other or first}, {mask}")

    def split(self, lanes: int) -> list["Value"]:
        return [self.pick(range(start, start + lanes)) for start in range(0, self.lanes, lanes)]

    def fold(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """All the lanes combined, half with half."""
        return self if self.lanes == 1 else combine(*self.split(self.lanes // 2)).fold(combine)

    def fma(self, factor: "Value", addend: "Value") -> "Value":
        name = f"llvm.fma.{f'v{self.lanes}' if self.lanes > 1 else ''}f32"
        return self.code.intrinsic(name, "float", self.lanes, self, self.like(factor), addend)

    def load(self, kind: str = "i64", lanes: int = 1, volatile: bool = False) -> "Value":
        text = f"load {'volatile ' * volatile}{type_name(kind, lanes)}, {self.pointer()}, align 1"
        return self.code.value(kind, lanes, text)

    def store(self, value: "Value", volatile: bool = False) -> None:
        self.code.lines.append(f"store {'volatile ' * volatile}{value}, {self.pointer()}, align 1")

    def prefetch(self) -> None:
        """Never a fault, wherever it points."""
        self.code.declared.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.code.lines.append(f"call void @llvm.prefetch.p0({self.pointer()}, i32 0, i32 3, i32 1)")

    def pointer(self) -> "Value":
        return self.convert("inttoptr", "ptr")

    def call(self, *args: "Value | int", returns: str = "void") -> None:
        """Calls the function at this address."""
        listed = ", ".join(str(self.like(arg)) for arg in args)
        self.code.lines.append(f"call {returns} {self.pointer().name}({listed})")


class Variable:
    """A value that a loop may change. LLVM keeps it in registers."""

    def __init__(self, first: Value) -> None:
        self.first, self.slot = first, first.code.allocate(type_name(first.kind, first.lanes))
        self.set(first)

    def get(self) -> Value:
        kind, lanes = self.first.kind, self.first.lanes
        return self.first.code.value(kind, lanes, f"load {type_name(kind, lanes)}, ptr {self.slot}")

    def set(self, value: Value) -> None:
        self.first.code.lines.append(f"store {value}, ptr {self.slot}")


class Code:
    """A module that is being written."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declared: set[str] = set()
        self._numbers = itertools.count()
        self._tables: dict[str, str] = {}
        self._entry = 0

    def __str__(self) -> str:
        tables = [f"{name} = private constant {content}, align 64" for content, name in self._tables.items()]
        return "\n".join([*sorted(self.declared), *tables, *self.lines])

    def value(self, kind: str, lanes: int, instruction: str) -> Value:
        name = f"%v{next(self._numbers)}"
        self.lines.append(f"{name} = {instruction}")
        return Value(self, kind, lanes, name)

    def constant(self, kind: str, numbers: Any, lanes: int = 1) -> Value:
        listed = np.ravel(numbers).tolist()
        if lanes == 1 or len(listed) == 1:
            text = _literal(kind, listed[0])
            return Value(self, kind, lanes, text if lanes == 1 else f"splat ({kind} {text})")
        return Value(self, kind, lanes, f"<{', '.join(f'{kind} {_literal(kind, number)}' for number in listed)}>")

    def address_of(self, name: str) -> Value:
        return self.value("i64", 1, f"ptrtoint ptr {name} to i64")

    def table(self, values: np.ndarray) -> Value:
        escaped = "\\" + values.tobytes().hex("\\")
        content = f'[{values.nbytes} x i8] c"{escaped}"'
        return self.address_of(self._tables.setdefault(content, f"@table{len(self._tables)}"))

    def allocate(self, kind: str) -> str:
        name = f"%v{next(self._numbers)}"
        self.lines.insert(self._entry, f"{name} = alloca {kind}, align 64")
        return name

    def stack(self, nbytes: int) -> Value:
        """Keep a function's total under a page, since Windows grows a stack one page at a time."""
        return self.address_of(self.allocate(f"[{nbytes} x i8]"))

    def join(self, parts: Sequence[Value]) -> Value:
        """The lanes of a power of two of equal parts, one after the other."""
        if len(parts) == 1:
            return parts[0]
        if parts[0].lanes == 1:
            whole = Value(self, parts[0].kind, len(parts), "poison")
            for lane, part in enumerate(parts):
                whole = self.value(whole.kind, whole.lanes, f"insertelement {whole}, {part}, i32 {lane}")
            return whole
        low, high = self.join(parts[: len(parts) // 2]), self.join(parts[len(parts) // 2 :])
        return low.pick(range(2 * low.lanes), high)

    def intrinsic(self, name: str, kind: str, lanes: int, *args: Value) -> Value:
        types = ", ".join(type_name(arg.kind, arg.lanes) for arg in args)
        self.declared.add(f"declare {type_name(kind, lanes)} @{name}({types})")
        return self.value(kind, lanes, f"call {type_name(kind, lanes)} @{name}({', '.join(map(str, args))})")

    @contextmanager
    def function(self, name: str, count: int, result: Callable[[], Value] | None = None) -> Iterator[list[Value]]:
        """With `count` arguments of i64. It calls nothing in the C library."""
        args = [Value(self, "i64", 1, f"%a{number}") for number in range(count)]
        attributes = 'nounwind "no-builtins" "no-stack-arg-probe" "min-legal-vector-width"="512"'
        self.lines.append(f"define {'i64' if result else 'void'} @{name}({', '.join(map(str, args))}) {attributes} {{")
        self._entry = len(self.lines)
        yield args
        last = f"ret {result() if result else 'void'}"
        self.lines += [last, "}"]

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        label = next(self._numbers)
        self.lines += [f"br {condition}, label %then{label}, label %end{label}", f"then{label}:"]
        yield
        self.lines += [f"br label %end{label}", f"end{label}:"]

    @contextmanager
    def repeat(self, next_index: Callable[[], Value], end: Value | int) -> Iterator[Value]:
        """Runs the body for as long as `next_index` gives less than `end`."""
        label = next(self._numbers)
        self.lines += [f"br label %test{label}", f"test{label}:"]
        index = next_index()
        self.lines += [f"br {index.compare('slt', end)}, label %body{label}, label %end{label}", f"body{label}:"]
        yield index
        self.lines += [f"br label %test{label}", f"end{label}:"]

    @contextmanager
    def loop(self, start: Value | int, end: Value | int, step: Value | int = 1) -> Iterator[Value]:
        counter = Variable(start if isinstance(start, Value) else self.constant("i64", start))
        with self.repeat(counter.get, end) as index:
            yield index
            counter.set(index + step)


class Record:
    """Named fields of i64 in memory."""

    def __init__(self, address: Value, fields: Sequence[str]) -> None:
        self.address, self._fields = address, fields

    def at(self, name: str) -> Value:
        return self.address + 8 * self._fields.index(name)

    def __getattr__(self, name: str) -> Value:
        return self.at(name).load()
