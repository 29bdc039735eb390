"""Notices where PyTorch has read a tensor's memory directly. A replay would keep what it read this time."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from speedgap.engine import internals
from speedgap.engine.capture.recorder import Recorder
from speedgap.engine.trace import Block, Event, Expectation, Operation, Unsupported, View

# These reach a tensor's memory, its autograd node or a global switch without passing through the dispatcher.
_UNSEEN = frozenset(
    """apply_ map_ map2_ numpy __array__ __dlpack__ data_ptr storage untyped_storage storage_offset set_
    share_memory_ is_shared is_set_to register_hook register_post_accumulate_grad_hook retain_grad
    frombuffer from_file from_dlpack __repr__ __deepcopy__ __reduce_ex__ __setstate__ as_subclass new
    equal allclose rename_ module_load set_default_validate_args set_multithreading_enabled
    _force_original_view_tracking _unsafe_preserve_version_counter""".split()  # noqa: SIM905
)
# These look only at shapes and types, which a replay checks.
_ABOUT_SHAPES = frozenset(
    """size dim ndimension numel nelement stride dim_order is_contiguous is_floating_point is_complex
    is_signed is_conj is_neg is_inference is_same_size is_tensor element_size get_device type __len__
    result_type to type_as view_as expand_as reshape_as backward""".split()  # noqa: SIM905
)
_WHOLE_NUMBERS = (torch.int64, torch.int32, torch.uint8)
_PYTHON_VALUES = (int, float, complex, str, bytes, np.ndarray)


def refuse_unseen(name: str) -> None:
    if name in _UNSEEN:
        raise Unsupported(f"{name} works outside PyTorch's operations; call it outside the step")


def refuse_hidden_reads(recorder: Recorder, name: str, given: Any, result: Any, events: list[Event]) -> None:
    """`events` were recorded while the function `name` made `result` from `given`."""
    inputs, outputs = _tensors_in(given), _tensors_in(result)
    if name in _ABOUT_SHAPES or not inputs:
        return
    branched = any(isinstance(event, Expectation) for event in events)
    if not branched and any(isinstance(leaf, _PYTHON_VALUES) for leaf in internals.tree_leaves(result)):
        raise Unsupported(f"{name} turns a tensor's contents into a Python value; use .item()")
    if not outputs:
        return
    # Lengths and places to split at are read like this, often from a copy in another type.
    operations = [event for event in events if isinstance(event, Operation)]
    suspects = [recorder.view(tensor).block for tensor in inputs if tensor.dtype in _WHOLE_NUMBERS]
    suspects += _blocks_in([x.outputs for x in operations if x.name in ("_to_copy", "clone")])
    suspects = [block for block in suspects if block.dtype in _WHOLE_NUMBERS and block.geometry.numel]
    if suspects:
        used = {*_blocks_in([(x.args, x.kwargs) for x in operations])}
        used |= {recorder.view(tensor).block for tensor in outputs}
        if any(
            block not in used and (block.origin != "constant" or recorder.writes[block]) for block in suspects
        ):
            raise Unsupported(f"{name} reads lengths or indices out of a tensor; pass Python numbers instead")


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in internals.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _blocks_in(tree: Any) -> Iterator[Block]:
    return (leaf.block for leaf in internals.tree_leaves(tree) if isinstance(leaf, View))
