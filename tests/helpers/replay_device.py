"""A CPU device that records and replays PyTorch's operations as well as Warp's, as a CUDA graph does.

With it, tests without a GPU notice a result that depends on Python code which only runs during a capture.
"""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from envfactory.tasks.warp.device import Device, wp

HOST_READS = {"_local_scalar_dense", "nonzero", "masked_select"}


def reads_on_host(operation, args):
    name = operation.__name__.partition(".")[0]
    is_masked = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
    return name in HOST_READS or is_masked


class HostReadDetector(TorchDispatchMode):
    has_read = False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.has_read |= reads_on_host(operation, args)
        return operation(*args, **kwargs or {})


class Recorder(TorchDispatchMode):
    """Collects `calls`, in which Warp's graphs alternate with PyTorch's operations. No existing tensor changes."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def end_warp_graph(self):
        self.calls.append(functools.partial(wp.capture_launch, wp.capture_end()))

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        assert not reads_on_host(operation, args), operation
        call = functools.partial(operation, *args, **kwargs or {})
        if operation.is_view:
            return call()
        self.end_warp_graph()
        wp.capture_begin()
        if operation._schema.is_mutable:
            self.calls.append(call)
            return args[0]
        result = call()
        self.calls.append(functools.partial(overwrite_result, result, call))
        return result


def overwrite_result(result, call):
    for target, values in zip(tree_leaves(result), tree_leaves(call()), strict=True):
        if isinstance(target, torch.Tensor):
            target.copy_(values)


class ReplayDevice(Device):
    can_capture_tensors = True

    def capture(self, function):
        with self.activate(), Recorder() as recorder:
            wp.capture_begin()
            try:
                result = self._record(function)
            finally:
                recorder.end_warp_graph()

        def launch_graph():
            with self.activate():
                for call in recorder.calls:
                    call()
            return result

        return launch_graph

    def waits_for_device(self, function):
        with HostReadDetector() as detector:
            function()
        return detector.has_read
