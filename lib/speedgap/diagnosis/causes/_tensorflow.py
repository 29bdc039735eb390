"""What tells TensorFlow's Python overhead from its kernels, and what a graph would freeze."""

import ast
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from speedgap.diagnosis.codebase import Codebase
from speedgap.diagnosis.evidence import COMPILING, Evidence
from speedgap.diagnosis.flow import is_within, variable
from speedgap.diagnosis.records import Sample
from speedgap.diagnosis.source import Edit, Rewrite, Source, find, last_name

# What a graph does only once, while it is traced.
_PYTHON_EFFECTS = re.compile(r"print|open|next|(random|(np|numpy)\.random|rng|time|logging|logger)\.\w+")


def is_overhead(sample: Sample) -> bool:
    """Kernels run under a generated wrapper or `quick_execute`; the library's other frames are Python."""
    ours = any(frame.startswith(("tensorflow", "keras", "tf_keras")) for frame in sample.inside)
    in_kernel = re.search(r"\.gen_\w+:|:quick_execute", "".join(sample.inside[-1:]))
    return ours and not in_kernel and not sample.within(*COMPILING)


def with_frozen_values(seen: Evidence, rewrite: Rewrite, edits: Sequence[Edit] | None = None) -> Rewrite:
    """A graph keeps its first call's Python values. The code is judged after `edits`, or the rewrite's."""
    try:
        texts = seen.program.edited(rewrite.edits if edits is None else edits)
    except SyntaxError:
        return rewrite
    code = Codebase([Source(x.file, texts[x.file]) if x.file in texts else x for x in seen.code.sources])
    traced = [
        use for use in code.find(ast.FunctionDef) if "function" in map(last_name, use[1].decorator_list)
    ]
    traced += [(source, call) for source, call in code.find(ast.Call) if last_name(call) == "function"]
    unfreezes = any(
        x.attr == "trainable" and isinstance(x.ctx, ast.Store) for _, x in code.find(ast.Attribute)
    )
    if unfreezes or any(_meets_python(code, *use) for use in code.reachable(traced)):
        return replace(
            rewrite, assumes="no Python value or effect in the graph's code differs in a later step"
        )
    return rewrite


def _meets_python(code: Codebase, source: Source, function: Any) -> bool:
    def is_outer(node: Any) -> bool:
        owner = variable(source, node)[0] if isinstance(node, ast.Name) else None
        return not owner or not is_within(source, owner, [function])

    values: list[Any] = [*filter(is_outer, find(function, ast.Name)), *find(function, ast.Attribute)]
    effects = (_PYTHON_EFFECTS.fullmatch(ast.unparse(call.func)) for call in find(function, ast.Call))
    return any(effects) or any(
        code.may_be_rebound(source, value) or code.may_change(source, value) for value in values
    )
