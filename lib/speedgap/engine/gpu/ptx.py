"""LLVM IR to PTX, which the driver finishes for its own GPU."""

import importlib.util
from functools import partial
from pathlib import Path

import llvmlite.binding as llvm

from speedgap.engine.compiler import machine_code
from speedgap.engine.trace import Unsupported

_TRIPLE = "nvptx64-nvidia-cuda"
# PTX for one of these runs on every later GPU. From 90, a kernel can start while the one before it ends.
_GENERATIONS = (90, 80, 70)


def generation_of(capability: tuple[int, int]) -> int:
    fitting = [number for number in _GENERATIONS if number <= 10 * capability[0] + capability[1]]
    if not fitting:
        raise Unsupported("this GPU is older than compute capability 7.0")
    return fitting[0]


def _math_library() -> bytes:
    """NVIDIA's libdevice, which PyTorch's CUDA builds install as a part of Triton."""
    if not (triton := importlib.util.find_spec("triton")) or not triton.origin:
        raise Unsupported("NVIDIA's maths library is missing: pip install triton")
    return (Path(triton.origin).parent / "backends/nvidia/lib/libdevice.10.bc").read_bytes()


def _compile(generation: int, source: str) -> bytes:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(_TRIPLE).create_target_machine(
        f"sm_{generation}", "+ptx78", opt=3, codemodel="default"
    )
    # The parser takes each load's alignment from the layout.
    header = f'target datalayout = "{machine.target_data}"\ntarget triple = "{_TRIPLE}"\n'
    with llvm.create_context() as context, llvm.parse_assembly(header + source, context) as module:
        if "@__nv_" in source:
            library = llvm.parse_bitcode(_math_library(), context)
            library.triple, library.data_layout = module.triple, module.data_layout
            for function in library.functions:
                if not function.is_declaration:
                    function.linkage = "linkonce_odr"  # so that only what is called is linked
            module.link_in(library)
            for function in module.functions:
                if not function.is_declaration and function.name.startswith("__"):
                    function.linkage = "internal"
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = False
        builder = llvm.create_pass_builder(machine, options)
        builder.getModulePassManager().run(module, builder)
        return machine.emit_assembly(module).encode()


def assemble(source: str, generation: int) -> bytes:
    """`source` must name its generation, since the cache knows an entry by its source."""
    return machine_code.object_code(source, partial(_compile, generation))
