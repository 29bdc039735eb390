"""Finds hooks on the autograd node that adds up a tensor's gradient, which the tensor does not list."""

import torch
from torch.utils.hooks import RemovableHandle


class NodeHooks:
    """Looking is slow, so it looks again only once some hook has been registered, anywhere."""

    _own_handles = 0

    def __init__(self) -> None:
        self.handles_when_clear: int | None = None

    def __call__(self, *leaves: torch.Tensor) -> bool:
        handles = RemovableHandle.next_id - NodeHooks._own_handles
        if handles != self.handles_when_clear:
            if any(map(self._has_hooks, leaves)):
                return True
            self.handles_when_clear = handles
        return False

    @staticmethod
    def _has_hooks(leaf: torch.Tensor) -> bool:
        with torch.enable_grad():
            node = torch.autograd.graph.get_gradient_edge(leaf).node
        for register in (node.register_hook, node.register_prehook):
            # Only a handle leads to the node's dict of hooks.
            NodeHooks._own_handles += 1
            with register(id) as handle:
                if len(handle.hooks_dict_ref() or ()) > 1:
                    return True
        return False
