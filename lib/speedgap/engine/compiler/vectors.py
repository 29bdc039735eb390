"""Arithmetic, loads and stores on vectors, as LLVM IR."""

import math
import struct
from collections.abc import Iterable

import numpy as np
import torch

from speedgap.engine.compiler.ir import Function, Index
from speedgap.engine.compiler.values import Number
from speedgap.engine.internals import native_symbol

# In a register, in an intrinsic's name, in memory.
TYPES = {
    torch.float32: ("float", "f32", "float"),
    torch.float64: ("double", "f64", "double"),
    torch.int64: ("i64", "i64", "i64"),
    torch.int32: ("i32", "i32", "i32"),
    torch.uint8: ("i8", "i8", "i8"),
    torch.bool: ("i1", "i8", "i8"),
}
_UNSIGNED = (torch.bool, torch.uint8)
_STARTS = {"add": 0, "or": False, "and": True, "max": -math.inf, "min": math.inf}
_INTRINSICS = {"abs": "fabs", **{op: op for op in ("sqrt", "floor", "ceil", "trunc", "roundeven")}}
# The mantissa's bits, the exponent's bias, the Taylor terms that reach full precision, exp's range.
_FORMATS = {torch.float32: (23, 127, 7, 110.0), torch.float64: (52, 1023, 13, 750.0)}
_LN2_HIGH, _LN2_LOW = 0.693145751953125, 1.42860682030941723212e-6


class Vectors:
    def __init__(self, code: Function, width: int) -> None:
        self.code, self.width = code, width

    def of(self, element: str) -> str:
        return f"<{self.width} x {element}>"

    def type(self, dtype: torch.dtype) -> str:
        return self.of(TYPES[dtype][0])

    def suffix(self, dtype: torch.dtype) -> str:
        return f"v{self.width}{TYPES[dtype][1]}"

    @staticmethod
    def listed(element: str, values: Iterable[object]) -> str:
        return f"<{', '.join(f'{element} {value}' for value in values)}>"

    def mask(self, lanes: int) -> str:
        return self.listed("i1", (int(lane < lanes) for lane in range(self.width)))

    def constant(self, value: Number, dtype: torch.dtype) -> str:
        if not dtype.is_floating_point:
            return f"splat ({TYPES[dtype][0]} {int(bool(value) if dtype == torch.bool else value)})"
        with np.errstate(over="ignore"):
            rounded = float(np.float32(value) if dtype == torch.float32 else value)
        return f"splat ({TYPES[dtype][0]} 0x{struct.pack('>d', rounded).hex()})"

    def neutral(self, op: str, dtype: torch.dtype) -> str:
        """What a reduction starts from."""
        start = _STARTS[op]
        return self.constant(
            start if dtype.is_floating_point else max(-(2**63), min(start, 2**63 - 1)), dtype
        )

    def splat(self, element: str, scalar: Index) -> str:
        kind = self.of(element)
        first = self.code.let(f"insertelement {kind} poison, {element} {scalar}, i32 0")
        return self.code.let(f"shufflevector {kind} {first}, {kind} poison, {self.of('i32')} zeroinitializer")

    def steps(self, stride: int) -> str:
        return self.listed("i64", (lane * stride for lane in range(self.width)))

    def _pointers(self, element: str, pointer: str, offsets: str) -> tuple[str, str]:
        return self.of("ptr"), self.code.let(
            f"getelementptr {element}, ptr {pointer}, {self.of('i64')} {offsets}"
        )

    def load(self, dtype: torch.dtype, pointer: str, stride: int, lanes: int, offsets: str = "") -> str:
        """`lanes` elements, `stride` apart or at `offsets`; the other lanes are zero."""
        element = TYPES[dtype][2]
        kind, rest = (
            self.of(element),
            ((self.of("i1"), self.mask(lanes)), (self.of(element), "zeroinitializer")),
        )
        if offsets or stride not in (0, 1):
            pointers = self._pointers(element, pointer, offsets or self.steps(stride))
            value = self.code.call(
                kind, f"llvm.masked.gather.{self.suffix(dtype)}.v{self.width}p0", pointers, *rest
            )
        elif stride == 0:
            value = self.splat(element, self.code.get(element, pointer))
        elif lanes == self.width:
            value = self.code.let(f"load {kind}, ptr {pointer}, align 1")
        else:
            value = self.code.call(kind, f"llvm.masked.load.{self.suffix(dtype)}.p0", ("ptr", pointer), *rest)
        return self.code.let(f"icmp ne {kind} {value}, zeroinitializer") if dtype == torch.bool else value

    def store(self, dtype: torch.dtype, value: str, pointer: str, stride: int, lanes: int) -> None:
        element = TYPES[dtype][2]
        kind, mask = self.of(element), (self.of("i1"), self.mask(lanes))
        if dtype == torch.bool:
            value = self.cast(value, dtype, torch.uint8)
        if lanes == 1:
            self.code.put(element, self.code.let(f"extractelement {kind} {value}, i32 0"), pointer)
        elif stride != 1:
            pointers = self._pointers(element, pointer, self.steps(stride))
            name = f"llvm.masked.scatter.{self.suffix(dtype)}.v{self.width}p0"
            self.code.call("void", name, (kind, value), pointers, mask)
        elif lanes == self.width:
            self.code.do(f"store {kind} {value}, ptr {pointer}, align 1")
        else:
            self.code.call(
                "void", f"llvm.masked.store.{self.suffix(dtype)}.p0", (kind, value), ("ptr", pointer), mask
            )

    def cast(self, value: str, source: torch.dtype, target: torch.dtype) -> str:
        if source == target:
            return value
        if target == torch.bool:
            return self.apply("ne", source, value, self.constant(0, source))
        if source.is_floating_point and not target.is_floating_point:
            # Out of range it gives some number, as C++ does, where LLVM would give poison.
            through = torch.int32 if target == torch.int32 else torch.int64
            whole = self.code.let(f"fptosi {self.type(source)} {value} to {self.type(through)}")
            return self.cast(self.code.let(f"freeze {self.type(through)} {whole}"), through, target)
        if target.is_floating_point and not source.is_floating_point:
            op = "uitofp" if source in _UNSIGNED else "sitofp"
        elif target.is_floating_point:
            op = "fpext" if target == torch.float64 else "fptrunc"
        else:
            op = "trunc" if target.itemsize < source.itemsize else "zext" if source in _UNSIGNED else "sext"
        return self.code.let(f"{op} {self.type(source)} {value} to {self.type(target)}")

    def intrinsic(self, name: str, dtype: torch.dtype, *values: str) -> str:
        kind = self.type(dtype)
        return self.code.call(kind, f"llvm.{name}.{self.suffix(dtype)}", *((kind, value) for value in values))

    def select(self, dtype: torch.dtype, condition: str, a: str, b: str) -> str:
        return self.code.let(
            f"select {self.of('i1')} {condition}, {self.type(dtype)} {a}, {self.type(dtype)} {b}"
        )

    def apply(self, op: str, dtype: torch.dtype, *values: str) -> str:
        kind, floating, let = self.type(dtype), dtype.is_floating_point, self.code.let
        a, b = values[0], values[-1]
        if op == "copy":
            return a
        if op == "where":
            return self.select(dtype, *values)
        if op in ("add", "sub", "mul", "div", "udiv", "urem", "and", "or", "xor"):
            return let(f"{'f' * floating}{op} {kind} {a}, {b}")
        if op in ("eq", "ne", "lt", "le", "gt", "ge"):
            test = (
                f"fcmp {'u' if op == 'ne' else 'o'}" if floating else f"icmp {'s' * (op not in ('eq', 'ne'))}"
            )
            return let(f"{test}{op} {kind} {a}, {b}")
        if op in ("max", "min"):
            wins = self.apply("gt" if op == "max" else "lt", dtype, a, b)
            return self.select(dtype, self.apply("or", torch.bool, wins, self.apply("ne", dtype, a, a)), a, b)
        if op == "neg":
            return let(f"fneg {kind} {a}" if floating else f"sub {kind} zeroinitializer, {a}")
        if op == "abs" and not floating:
            return self.apply("max", dtype, a, self.apply("neg", dtype, a))
        if op in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[op], dtype, a)
        if op in ("exp", "tanh"):
            return self._exp(dtype, a) if op == "exp" else self._tanh(dtype, a)
        return self._library(op, dtype, values)

    def across_lanes(self, op: str, dtype: torch.dtype, value: str) -> str:
        """The lanes combined with `op`, in lane 0."""
        kind, span = self.type(dtype), self.width
        while span := span // 2:
            order = self.listed("i32", (lane ^ span for lane in range(self.width)))
            swapped = self.code.let(f"shufflevector {kind} {value}, {kind} poison, {self.of('i32')} {order}")
            value = self.apply(op, dtype, value, swapped)
        return value

    def _library(self, op: str, dtype: torch.dtype, values: tuple[str, ...]) -> str:
        """The SLEEF routine that PyTorch itself ships, or else the C library's, lane by lane."""
        kind, single = self.type(dtype), dtype == torch.float32
        sleef = f"Sleef_{op}{'f' if single else 'd'}{self.width}_u10"
        if self.width > 1 and native_symbol(sleef):
            return self.code.call(kind, sleef, *((kind, value) for value in values))
        return self.lane_by_lane(op, dtype, values)

    def lane(self, element: str, value: str, lane: int) -> str:
        return self.code.let(f"extractelement {self.of(element)} {value}, i32 {lane}")

    def joined(self, element: str, scalars: Iterable[str]) -> str:
        result = "poison"
        for lane, scalar in enumerate(scalars):
            result = self.code.let(
                f"insertelement {self.of(element)} {result}, {element} {scalar}, i32 {lane}"
            )
        return result

    def lane_by_lane(self, function: str, dtype: torch.dtype, values: tuple[str, ...]) -> str:
        element, name = TYPES[dtype][0], function + "f" * (dtype == torch.float32)
        lanes = ([(element, self.lane(element, x, lane)) for x in values] for lane in range(self.width))
        return self.joined(element, (self.code.call(element, name, *scalars) for scalars in lanes))

    def _split_exponent(self, dtype: torch.dtype, x: str, limit: float) -> tuple[str, str]:
        """n and p such that exp(x) = 2**n * (1 + p), for x clamped to ±limit."""

        def number(value: float) -> str:
            return self.constant(value, dtype)

        x = self.apply("min", dtype, self.apply("max", dtype, x, number(-limit)), number(limit))
        n = self.intrinsic("roundeven", dtype, self.apply("mul", dtype, x, number(1 / math.log(2))))
        for part in (_LN2_HIGH, _LN2_LOW):
            x = self.intrinsic("fmuladd", dtype, n, number(-part), x)
        series = number(1 / math.factorial(terms := _FORMATS[dtype][2]))
        for k in range(terms - 1, 0, -1):
            series = self.intrinsic("fmuladd", dtype, series, x, number(1 / math.factorial(k)))
        whole = self.of(f"i{8 * dtype.itemsize}")
        exponent = self.code.let(f"fptosi {self.type(dtype)} {n} to {whole}")
        return self.code.let(f"freeze {whole} {exponent}"), self.apply("mul", dtype, series, x)

    def _power_of_two(self, dtype: torch.dtype, n: str) -> str:
        (mantissa, bias, _, _), integer = _FORMATS[dtype], f"i{8 * dtype.itemsize}"
        biased = self.code.let(f"add {self.of(integer)} {n}, splat ({integer} {bias})")
        bits = self.code.let(f"shl {self.of(integer)} {biased}, splat ({integer} {mantissa})")
        return self.code.let(f"bitcast {self.of(integer)} {bits} to {self.type(dtype)}")

    def _exp(self, dtype: torch.dtype, x: str) -> str:
        n, p = self._split_exponent(dtype, x, _FORMATS[dtype][3])
        integer = f"i{8 * dtype.itemsize}"
        # Scaling in two halves lets the result overflow to infinity and fade through the subnormals.
        half = self.code.let(f"ashr {self.of(integer)} {n}, splat ({integer} 1)")
        first = self._power_of_two(dtype, half)
        second = self._power_of_two(dtype, self.code.let(f"sub {self.of(integer)} {n}, {half}"))
        return self.apply("mul", dtype, self.intrinsic("fmuladd", dtype, p, first, first), second)

    def _tanh(self, dtype: torch.dtype, x: str) -> str:
        """expm1(2x) / (expm1(2x) + 2), which stays accurate near zero."""
        n, p = self._split_exponent(dtype, self.apply("add", dtype, x, x), 40.0)
        scale = self._power_of_two(dtype, n)
        rise = self.intrinsic(
            "fmuladd", dtype, p, scale, self.apply("sub", dtype, scale, self.constant(1, dtype))
        )
        return self.apply("div", dtype, rise, self.apply("add", dtype, rise, self.constant(2, dtype)))
