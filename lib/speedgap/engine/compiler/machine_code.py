"""LLVM IR to loaded machine code, through a cache on disk."""

import hashlib
import math
import platform
import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from speedgap.engine.internals import native_symbol
from speedgap.engine.platforms import cache_folder
from speedgap.engine.trace import Unsupported
from speedgap.files import write_atomically

_LOCK = threading.Lock()
# Code, constants and libraries can land more than 2 GB apart, so addresses must be whole.
_PLACEMENT = {"reloc": "static" if platform.machine() == "x86_64" else "default", "codemodel": "jitdefault"}
_DIGEST_BYTES = 32
_ANNOUNCEMENT_SECONDS = 2
_announced: dict[str, float] = {}
_MOST_CACHED_FILES = 2000


@dataclass(frozen=True)
class Target:
    processor: str
    features: str
    lanes: int
    registers: int


@cache
def target() -> Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    features = llvm.get_host_cpu_features()
    lanes, registers = 4, 32 if features.get("neon") else 16
    if features.get("avx2"):
        lanes, registers = (16, 32) if features.get("avx512f") else (8, 16)
    return Target(llvm.get_host_cpu_name(), features.flatten(), lanes, registers)


def _path(source: str) -> Path:
    """Named by everything that the code depends on, so that no version change can make an entry stale."""
    identity = f"{llvmlite.__version__} {llvm.get_process_triple()} {target()} {_PLACEMENT} {source}"
    return cache_folder() / f"{hashlib.sha256(identity.encode()).hexdigest()}.o"


def announce(source: str, name: str) -> None:
    """Once for all the programs that one call compiles."""
    if not _path(source).exists():
        if time.monotonic() - _announced.get(name, -math.inf) > _ANNOUNCEMENT_SECONDS:
            print(f"speedgap: compiling {name}", file=sys.stderr)
        _announced[name] = time.monotonic()


def _machine() -> Any:
    chip = target()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        chip.processor, chip.features, opt=2, jit=True, **_PLACEMENT
    )


def _compile(source: str) -> bytes:
    machine = _machine()
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        # The loops are already vectorised and tiled: they need only cleaning up.
        options = llvm.create_pipeline_tuning_options(speed_level=1)
        options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
        return machine.emit_object(module)


def object_code(source: str, compile_source: Callable[[str], bytes] = _compile) -> bytes:
    """A cache that is damaged, full or read-only costs a compilation and nothing more."""
    path = _path(source)
    with suppress(OSError):
        saved = path.read_bytes()
        if hashlib.sha256(code := saved[_DIGEST_BYTES:]).digest() == saved[:_DIGEST_BYTES]:
            return code
    code = compile_source(source)
    with suppress(OSError):
        write_atomically(path, hashlib.sha256(code).digest() + code)
        ours = [file for file in path.parent.iterdir() if re.fullmatch(r"[0-9a-f]{64}\.o", file.name)]
        for old in sorted(ours, key=lambda file: file.stat().st_mtime)[:-_MOST_CACHED_FILES]:
            old.unlink()
    return code


def load(sources: list[str], exports: list[str]) -> tuple[object, list[int]]:
    """Link the sources. Returns what keeps their code in memory, and the address of each of `exports`.

    This is MCJIT, as Numba uses it. llvmlite's ORC JIT is experimental, and on AArch64 it lacks the
    memory manager that keeps code within reach of its constants.
    """
    if not exports:
        return None, []
    with _LOCK:
        engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
        _resolve_imports("\n".join(sources))
        for source in filter(None, sources):
            engine.add_object_file(llvm.ObjectFileRef.from_data(object_code(source)))
        engine.finalize_object()
        return engine, [engine.get_function_address(name) for name in exports]


def _resolve_imports(source: str) -> None:
    """LLVM ends the process over a function that it cannot find, so each is looked up first."""

    def names(keyword: str) -> set[str]:
        return set(re.findall(rf"^{keyword} [^@]*@(\w+)\(", source, re.MULTILINE))

    for name in names("declare") - names("define"):
        if not (address := native_symbol(name)):
            raise Unsupported(f"this PyTorch's libraries lack {name}")
        llvm.add_symbol(name, address)
