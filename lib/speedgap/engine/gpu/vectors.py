"""Loads, stores and maths for one GPU thread, whose vectors are at most four elements."""

import torch

from speedgap.engine.compiler.ir import Function
from speedgap.engine.compiler.vectors import TYPES, Vectors

_PHILOX_FACTORS, _PHILOX_KEY_STEPS, _PHILOX_ROUNDS = (0xD2511F53, 0xCD9E8D57), (0x9E3779B9, 0xBB67AE85), 10


class ThreadVectors(Vectors):
    def __init__(self, code: Function, width: int) -> None:
        super().__init__(code, width)
        self.aligned: set[str] = set()  # pointers at which a whole vector can be read or written

    def _alignment(self, dtype: torch.dtype) -> int:
        return min(16, self.width * dtype.itemsize)

    def load(self, dtype: torch.dtype, pointer: str, stride: int, lanes: int, offsets: str = "") -> str:
        element, code = TYPES[dtype][2], self.code
        if stride == 1 and pointer in self.aligned and not offsets:
            value = code.let(f"load {self.of(element)}, ptr {pointer}, align {self._alignment(dtype)}")
        else:
            places = (self.lane("i64", offsets, n) if offsets else n * stride for n in range(self.width))
            value = self.joined(element, (code.get(element, code.at(element, pointer, at)) for at in places))
        return self.cast(value, torch.uint8, dtype) if dtype == torch.bool else value

    def store(self, dtype: torch.dtype, value: str, pointer: str, stride: int, lanes: int) -> None:
        element, code = TYPES[dtype][2], self.code
        if dtype == torch.bool:
            value = self.cast(value, dtype, torch.uint8)
        if stride == 1 and pointer in self.aligned:
            code.do(f"store {self.of(element)} {value}, ptr {pointer}, align {self._alignment(dtype)}")
            return
        for lane in range(self.width):
            code.put(element, self.lane(element, value, lane), code.at(element, pointer, lane * stride))

    def apply(self, op: str, dtype: torch.dtype, *values: str) -> str:
        if op in ("exp", "tanh"):
            return self._library(op, dtype, values)
        return self._draw(*values) if op == "draw" else super().apply(op, dtype, *values)

    def _library(self, op: str, dtype: torch.dtype, values: tuple[str, ...]) -> str:
        return self.lane_by_lane(f"__nv_{op}", dtype, values)

    def _draw(self, seed: str, counter: str, sequence: str, which: str) -> str:
        """Word `which` of Philox 4×32-10, scaled as cuRAND scales it."""
        let, wide, narrow = self.code.let, self.of("i64"), self.of("i32")

        def halves(number: str) -> list[str]:
            high = let(f"lshr {wide} {number}, splat (i64 32)")
            return [let(f"trunc {wide} {part} to {narrow}") for part in (number, high)]

        def mixed(word: str, factor: int, other: str, key: str) -> list[str]:
            low, high = halves(
                let(f"mul {wide} {let(f'zext {narrow} {word} to {wide}')}, splat (i64 {factor})")
            )
            return [let(f"xor {narrow} {let(f'xor {narrow} {high}, {other}')}, {key}"), low]

        keys, words = halves(seed), halves(counter) + halves(sequence)
        for _ in range(_PHILOX_ROUNDS):
            words = [
                *mixed(words[2], _PHILOX_FACTORS[1], words[1], keys[0]),
                *mixed(words[0], _PHILOX_FACTORS[0], words[3], keys[1]),
            ]
            steps = zip(keys, _PHILOX_KEY_STEPS, strict=True)
            keys = [let(f"add {narrow} {key}, splat (i32 {step - 2**32})") for key, step in steps]
        chosen = words[0]
        for index, word in enumerate(words[1:], 1):
            is_it = self.apply("eq", torch.int64, which, self.constant(index, torch.int64))
            chosen = self.select(torch.int32, is_it, word, chosen)
        number, single = let(f"uitofp {narrow} {chosen} to {self.of('float')}"), torch.float32
        return self.intrinsic("fmuladd", single, number, *(self.constant(2.0**n, single) for n in (-32, -33)))
