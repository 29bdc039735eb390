"""Runs the GPU's kernels on the CPU, one thread after another, so that they are tested on any machine.

Every tensor with dimensions, every parameter and all that is computed from them counts as on the GPU.
"""

import ctypes
import re

import torch

from speedgap.engine import internals
from speedgap.engine.capture.recorder import Recorder
from speedgap.engine.compiler import machine_code
from speedgap.engine.gpu import driver

# A thread runs the whole kernel once for each barrier, and acts only between the two that are due.
STATE = "".join(f"@{name} = internal global i32 0\n" for name in ("block", "thread", "passed", "due"))
GRID = """
define void @grid_{name}(ptr %arguments, i32 %blocks) {{
entry:
  %a = load ptr, ptr %arguments
  %first = load ptr addrspace(1), ptr %a
  %at = getelementptr ptr, ptr %arguments, i64 1
  %b = load ptr, ptr %at
  %second = load ptr addrspace(1), ptr %b
  %later = getelementptr ptr, ptr %at, i64 1
  %c = load ptr, ptr %later
  %third = load i64, ptr %c
  br label %block
block:
  %block.n = phi i32 [0, %entry], [%block.next, %block.end]
  store i32 %block.n, ptr @block
  br label %turn
turn:
  %turn.n = phi i32 [0, %block], [%turn.next, %turn.end]
  store i32 %turn.n, ptr @due
  br label %thread
thread:
  %thread.n = phi i32 [255, %turn], [%thread.next, %thread]
  store i32 %thread.n, ptr @thread
  store i32 0, ptr @passed
  call void @{name}(ptr addrspace(1) %first, ptr addrspace(1) %second, i64 %third)
  %thread.next = sub i32 %thread.n, 1
  %threads.left = icmp sge i32 %thread.next, 0
  br i1 %threads.left, label %thread, label %turn.end
turn.end:
  %turn.next = add i32 %turn.n, 1
  %barriers = load i32, ptr @passed
  %turns.left = icmp sle i32 %turn.next, %barriers
  br i1 %turns.left, label %turn, label %block.end
block.end:
  %block.next = add i32 %block.n, 1
  %blocks.left = icmp slt i32 %block.next, %blocks
  br i1 %blocks.left, label %block, label %done
done:
  ret void
}}"""


def for_the_host(source, names):
    def barrier(match):
        n = match.start()
        return f"%b{n} = load i32, ptr @passed\n%c{n} = add i32 %b{n}, 1\nstore i32 %c{n}, ptr @passed"

    def when_due(match):
        n = match.start()
        return (
            f"%d{n} = load i32, ptr @passed\n%e{n} = load i32, ptr @due\n%f{n} = icmp eq i32 %d{n}, %e{n}\n"
            f"br i1 %f{n}, label %g{n}, label %h{n}\ng{n}:\n{match[0]}\nbr label %h{n}\nh{n}:"
        )

    for pattern, replacement in (
        (r"declare.*@(llvm.nvvm|__assertfail).*|call void asm.*|ptx_kernel|__nv_(fast_)?", ""),
        (r"call +void @__assertfail.*", "unreachable"),
        (r"call +i32 @llvm.nvvm.read.ptx.sreg.ctaid.x\(\)", "load i32, ptr @block"),
        (r"call +i32 @llvm.nvvm.read.ptx.sreg.tid.x\(\)", "load i32, ptr @thread"),
        (r"call +void @llvm.nvvm.barrier0\(\)", barrier),
        (r"call void @section.*", when_due),
        ("alwaysinline", "noinline"),
    ):
        source = re.sub(pattern, replacement, source)
    return "\n".join([STATE, source, *(GRID.format(name=name) for name in names)])


class Simulator:
    device, generation, processors = torch.device("cpu"), 90, 8
    move = staticmethod(ctypes.memmove)

    def load(self, source, names):
        if names == ["receive"]:  # the mirror is the table itself
            return {"receive": None}
        names = sorted(set(names))
        library, starts = machine_code.load([for_the_host(source, names)], [f"grid_{name}" for name in names])
        kind = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)
        return {name: (kind(start), library) for name, start in zip(names, starts, strict=True)}

    def launcher(self, function, blocks, arguments, early):
        def launch():
            if function:
                function[0]((ctypes.c_void_p * 3)(*(x.ctypes.data for x in arguments)), blocks)

        return launch

    def record(self, work, draws):
        return lambda: [item() for item in work]

    def mirror(self, table):
        return torch.from_numpy(table)

    def mailbox(self):
        return torch.zeros(1, dtype=torch.int64)

    def clear(self, start, size):
        ctypes.memset(start, 0, size)

    def stream(self):
        return 0

    def is_idle(self):
        return True

    wait = is_idle


def install(patch):
    simulator, new_block, record = Simulator(), Recorder._new_block, Recorder._record

    def placed_block(self, tensor, origin, /, **facts):
        block = new_block(self, tensor, origin, **facts)
        block.on_gpu = bool(tensor.ndim) or tensor.requires_grad or (origin == "computed" and self.from_gpu)
        self.trace.on_gpu |= block.on_gpu
        return block

    def placed_record(self, target, name, args, kwargs):
        given = [x for x in internals.tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        self.from_gpu = any(self.view(x).block.on_gpu for x in given)
        return record(self, target, name, args, kwargs)

    patch.setattr(driver, "current", lambda: simulator)
    patch.setattr(Recorder, "_new_block", placed_block)
    patch.setattr(Recorder, "_record", placed_record)
    patch.setattr(internals, "gpu_precisions", lambda: ("ieee", "ieee"))
    patch.setattr(internals, "gpu_readers", dict)
