"""What a PyTorch call would ask of a GPU: its operations, uploads and waits, and its memory."""

import contextlib
import weakref
from dataclasses import dataclass, field
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from xpfit._backend.torch import _Flow

WAITING = {"__bool__", "__float__", "__int__", "__index__", "item", "tolist", "cpu", "nonzero"}


@dataclass
class Traffic:
    operations: int = 0
    uploads: int = 0
    waits: int = 0
    #: The most values of any float64 result, and the most bytes that results held at once.
    largest_float64: int = 0
    peak_bytes: int = 0
    held_bytes: int = 0
    #: Whether each SVD was of a matrix that had just been moved to the host.
    svds_on_host: list = field(default_factory=list)
    is_on_host: bool = False


class _Calls(TorchFunctionMode):
    def __init__(self, traffic):
        super().__init__()
        self.traffic, self.last = traffic, None

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, traffic = function.__name__, self.traffic
        if name == "linalg_svd":
            traffic.svds_on_host.append(self.last == "cpu")
        if not traffic.is_on_host:
            traffic.waits += name in WAITING
            traffic.uploads += name == "tensor"
        self.last = name
        return function(*args, **kwargs or {})


class _Operations(TorchDispatchMode):
    def __init__(self, traffic):
        super().__init__()
        self.traffic = traffic

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, traffic = function(*args, **kwargs or {}), self.traffic
        if traffic.is_on_host or function.is_view:
            return result
        traffic.operations += 1
        if isinstance(result, torch.Tensor) and not any(result is one for one in args):
            if result.dtype == torch.float64:
                traffic.largest_float64 = max(traffic.largest_float64, result.numel())
            self._hold(result.untyped_storage())
        return result

    def _hold(self, storage):
        traffic, size = self.traffic, storage.nbytes()
        if getattr(storage, "is_counted", False):
            return
        storage.is_counted = True
        traffic.held_bytes += size
        traffic.peak_bytes = max(traffic.peak_bytes, traffic.held_bytes)
        weakref.finalize(storage, lambda: setattr(traffic, "held_bytes", traffic.held_bytes - size))


@contextlib.contextmanager
def counted():
    """Work that has been moved to the host costs only its move."""
    traffic, sequentially = Traffic(), _Flow.sequentially

    def watched(flow, function, *arguments):
        def run(holder, *others):
            before, traffic.is_on_host = traffic.is_on_host, holder.backend.on_cpu
            try:
                return function(holder, *others)
            finally:
                traffic.is_on_host = before

        return sequentially(flow, run, *arguments)

    with mock.patch.object(_Flow, "sequentially", watched), _Calls(traffic), _Operations(traffic):
        yield traffic
