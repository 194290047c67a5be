"""Arrays of each library, and comparisons that also check where a result lives."""

import contextlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import scipy.sparse

from xpfit._backend import sizes

SHARED = Path(__file__).parents[2] / "shared" / "data"


class Library:
    def __init__(self, name, dtype, gpu=False, as_gpu=False):
        self.name, self.dtype, self.gpu, self.as_gpu = name, np.dtype(dtype), gpu, as_gpu
        self.double = self.dtype == np.float64

    @contextlib.contextmanager
    def scope(self):
        with contextlib.ExitStack() as stack:
            if self.name == "jax":
                stack.enter_context(pytest.importorskip("jax").enable_x64(self.double))
            if self.as_gpu:  # a GPU's sizes and choices, on the CPU
                stack.enter_context(mock.patch.object(sizes, "is_cpu", lambda platform: False))
            yield

    def __call__(self, values, dtype=None):
        """`values` in this library, as its float type unless another is named."""
        host = np.array(values, dtype or self.dtype)
        if self.name == "torch":
            torch = pytest.importorskip("torch")
            gpu = torch.accelerator.current_accelerator(check_available=True) if self.gpu else None
            return torch.asarray(host, device=gpu)
        if self.name == "jax":
            return pytest.importorskip("jax.numpy").asarray(host)
        if self.name == "strict":
            strict = pytest.importorskip("array_api_strict")
            return strict.asarray(
                host, device=strict.Device("device1" if self.double else "no_float64")
            )
        host.flags.writeable = False
        return host

    def sparse(self, values):
        """The same, as this library's usual sparse array."""
        if self.name == "torch":
            return self(values).to_sparse()
        if self.name == "jax":
            return pytest.importorskip("jax.experimental.sparse").BCOO.fromdense(self(values))
        return scipy.sparse.csr_array(self(values))

    def stored(self, *arrays):
        """The numbers that are left of each array once it is stored in this type."""
        return [np.asarray(array, self.dtype).astype(float) for array in arrays]

    def pick(self, double, single):
        return double if self.double else single

    def assert_close(self, actual, expected, double=1e-11, single=2e-5):
        """Equal to within a share of the largest expected value, and native."""
        like = self([0.0])
        assert type(actual) is type(like) or (self.name == "numpy" and actual.ndim == 0)
        assert (actual.dtype, actual.device) == (like.dtype, like.device)
        assert tuple(actual.shape) == np.shape(expected)
        slack = self.pick(double, single) * np.nanmax(np.abs(expected), initial=0)
        np.testing.assert_allclose(host(actual), expected, rtol=0, atol=slack)


def host(array):
    if hasattr(array, "detach"):
        return array.detach().cpu().numpy()
    if type(array).__module__.startswith("array_api_strict"):
        return np.from_dlpack(array)
    return np.asarray(array)


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is third-party data, which is read from ../shared/data if that exists")
    return SHARED / name
