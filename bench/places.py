"""Where a benchmark runs: a backend, a device and a type."""

import contextlib
import ctypes
import importlib.util
import re
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np

BACKENDS = ["numpy", "torch", "jax"]


@dataclass(frozen=True)
class Place:
    backend: str
    device: str = "cpu"
    dtype: str = "float64"
    #: Whether the CPU stands in for a GPU, with a GPU's sizes and choices.
    rehearses: ClassVar[bool] = False

    def __str__(self):
        return f"{self.backend}-{self.device}-{self.dtype}"

    def absence(self):
        """Why nothing can run here, if so."""
        if not importlib.util.find_spec(self.backend):
            return f"{self.backend} is not installed"
        if self.device == "gpu" and self._gpu() is None:
            return f"{self.backend} finds no GPU"
        if self.device == "gpu" and str(self._gpu()) == "mps" and self.dtype == "float64":
            return "Apple's GPUs have no float64"
        return None

    def scope(self):
        if self.backend != "jax":
            return contextlib.nullcontext()
        import jax

        return jax.enable_x64(self.dtype == "float64")

    def put(self, *arrays):
        arrays = [np.asarray(array, self.dtype) for array in arrays]
        if self.backend == "torch":
            import torch

            device = self._gpu() if self.device == "gpu" else "cpu"
            return [torch.from_numpy(array).to(device) for array in arrays]
        if self.backend == "jax":
            import jax

            device = self._gpu() if self.device == "gpu" else jax.devices("cpu")[0]
            return self.wait([jax.device_put(array, device) for array in arrays])
        return arrays

    def wait(self, result):
        """`result`, once the device has finished it."""
        if self.backend == "jax":
            import jax

            jax.block_until_ready(vars(result) if hasattr(result, "coef") else result)
        elif self.device == "gpu" and not self.rehearses:
            import torch

            torch.accelerator.synchronize()
        return result

    def forget_compiled(self):
        if self.backend == "jax":
            import jax

            jax.clear_caches()

    def peak_memory(self, function):
        """The most bytes that a call adds, or None where that cannot be read."""
        if self.device == "gpu":
            if self.backend != "torch" or str(self._gpu()) != "cuda":
                return None
            import torch

            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            self.wait(function())
            return torch.cuda.max_memory_allocated() - before
        try:
            ctypes.CDLL("libc.so.6").malloc_trim(0)  # or freed memory would be reused unseen
            Path("/proc/self/clear_refs").write_text("5")
        except OSError:
            return None
        before = _resident("VmRSS")
        self.wait(function())
        return max(0, _resident("VmHWM") - before)

    def gpu_name(self):
        gpu = self._gpu()
        if str(gpu) == "cuda" and self.backend == "torch":
            import torch

            return torch.cuda.get_device_name()
        return getattr(gpu, "device_kind", str(gpu))

    def _gpu(self):
        if self.backend == "torch":
            import torch

            found = torch.accelerator.current_accelerator(check_available=True)
            return torch.device("cpu") if self.rehearses else found
        if self.backend == "jax":
            import jax

            return jax.devices()[0] if jax.default_backend() == "gpu" or self.rehearses else None
        return None


def _resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def host(array):
    return np.asarray(array.detach().cpu() if hasattr(array, "detach") else array, float)
