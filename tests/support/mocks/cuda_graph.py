"""A stand-in for a CUDA graph. A replay runs the recorded operators on the same memory, and none of the Python code."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.mocks.sim_device import Count


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket in (*Count.WAITS, torch.ops.aten.lift_fresh):
            raise RuntimeError(f"called a synchronizing CUDA operation: {operator}")
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.calls.append((operator, args, kwargs or {}, result))
        return result


def record_operators(run):
    with _Recording() as recording:
        output = run()

    def replay():
        with torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, result in recording.calls:
                for old, new in zip(tree_leaves(result), tree_leaves(operator(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor):
                        old.copy_(new)
        return output

    return replay
