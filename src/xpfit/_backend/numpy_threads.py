"""Blocks of NumPy rows on threads, where BLAS makes poor use of the cores."""

from __future__ import annotations

import contextvars
import functools
import operator
import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from xpfit._backend.flow import Flow
from xpfit._backend.trees import map_arrays
from xpfit._types import Merge

#: Each thread holds a block, so there are few enough that theirs stay this share of the table.
_HELD_SHARE = 1 / 8
#: Four blocks.
_LARGER_THAN_A_BLOCK = 2**24
_THREAD_SETTINGS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


class ThreadedFlow(Flow):
    def reduce_blocks[T](
        self,
        measure: Callable[[int, int], T],
        rows: int,
        size: int,
        merge: Merge = operator.add,
        parallel: bool = False,
    ) -> T:
        _let_blocks_reuse_memory()
        if rows <= size:
            return measure(0, rows)
        parts = _each_block(measure, rows, size, parallel)
        merge = operator.iadd if merge is operator.add else merge
        return functools.reduce(functools.partial(map_arrays, merge), parts)

    def map_each[T](self, compute: Callable[[int], T], items: range, parallel: bool) -> list[T]:
        return list(_each(compute, items, parallel))

    def map_blocks(
        self, compute: Callable[[int, int], Any], rows: int, size: int, parallel: bool = False
    ) -> Any:
        if rows <= size:
            return compute(0, rows)
        result = None
        for index, part in enumerate(_each_block(compute, rows, size, parallel)):
            if result is None:
                result = np.empty((*part.shape[:-2], rows, part.shape[-1]), part.dtype)
            result[..., index * size : (index + 1) * size, :] = part
        return result


def _each_block[T](
    compute: Callable[[int, int], T], rows: int, size: int, parallel: bool
) -> Iterator[T]:
    """Results in row order, so that their sum does not depend on the number of threads."""
    return _each(
        lambda start: compute(start, min(size, rows - start)), range(0, rows, size), parallel
    )


def _each[T](compute: Callable[[int], T], items: range, parallel: bool) -> Iterator[T]:
    _let_blocks_reuse_memory()
    most = min(len(items) // 2, max(2, int(_HELD_SHARE * len(items))))
    threads = min(_threads(), most) if parallel else 1
    if threads <= 1:
        yield from map(compute, items)
        return
    context = contextvars.copy_context()  # holds the caller's `errstate`
    pool = ThreadPoolExecutor(threads)
    try:
        yield from pool.map(lambda item: context.copy().run(compute, item), items)
    finally:
        pool.shutdown(cancel_futures=True)


@functools.cache
def _let_blocks_reuse_memory() -> None:
    """glibc keeps freed memory for reuse only up to twice the largest array that it has seen freed.

    A block's temporaries exceed that together, so each block would page them in anew. Weighted and
    ill-conditioned fits then take nearly three times as long. Freeing one larger array, as most
    programs have long since done, prevents it. It is never touched, and so costs no memory.
    """
    np.empty(_LARGER_THAN_A_BLOCK, np.uint8)


def _threads() -> int:
    """As many as BLAS may use. joblib's workers say so in the environment."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    settings = (os.environ.get(name, "") for name in _THREAD_SETTINGS)
    limits = [int(one) for one in settings if one.isdigit() and int(one)]
    if "threadpoolctl" in sys.modules:  # or else nothing can have set a limit through it
        limits += [library.num_threads for library in _blas_libraries()]
    return min([cores or 1, *limits])


@functools.cache
def _blas_libraries() -> list[Any]:
    """Finding them takes milliseconds, but NumPy's was loaded before this module."""
    controller = sys.modules["threadpoolctl"].ThreadpoolController()
    return list(controller.select(user_api="blas").lib_controllers)
