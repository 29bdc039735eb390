"""LLVM IR to loaded machine code, through a cache on disk."""

import hashlib
import itertools
import math
import os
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
import platformdirs

from speedgap.engine.internals import native_symbol
from speedgap.files import write_atomically

_LOCK = threading.Lock()
_LIBRARY_NUMBERS = itertools.count()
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


def cache_folder() -> Path:
    return Path(os.environ.get("SPEEDGAP_CACHE") or platformdirs.user_cache_dir("speedgap"))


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


@cache
def _jit() -> Any:
    return llvm.create_lljit_compiler(_machine(), suppress_errors=True)


def load(sources: list[str], exports: list[str]) -> Any:
    """Link the sources. The result maps each of `exports` to its address, for as long as it lives."""
    if not exports:
        return {}
    with _LOCK:
        builder = llvm.JITLibraryBuilder().add_current_process()
        for source in filter(None, sources):
            builder.add_object_img(object_code(source))
        wanted = {name for source in sources for name in re.findall(r"^declare [^@]*@(\w+)\(", source, re.M)}
        for name in wanted:
            if address := native_symbol(name):
                builder.import_symbol(name, address)
        for name in exports:
            builder.export_symbol(name)
        return builder.link(_jit(), f"step{next(_LIBRARY_NUMBERS)}")
