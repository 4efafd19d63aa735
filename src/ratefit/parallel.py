"""A thread pool over partitions, with BLAS limited to one thread so that the two do not oversubscribe."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from typing import Any

lazy from threadpoolctl import ThreadpoolController

from ratefit.memory import enable_slabs, raise_heap_threshold

THREAD_COUNT = min(os.process_cpu_count() or 1, 8)  # passes are bound by memory bandwidth beyond this


@functools.cache
def _get_controller() -> Any:
    return ThreadpoolController()


class _BlasLimit:
    """The process-wide limit, applied by its first holder and restored by its last."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # the garbage collector may close a generator that is a holder
        self._thread_ids: dict[object, int] = {}  # by holder
        self._limiter: Any = None

    def add_holder(self, holder: object) -> None:
        with self.lock:
            self._thread_ids[holder] = threading.get_ident()
            if self._limiter is None:
                self._limiter = _get_controller().limit(limits=1, user_api="blas")

    def remove_holders(self, holders: Iterable[object]) -> None:
        with self.lock:
            for holder in holders:
                self._thread_ids.pop(holder, None)
            if not self._thread_ids and self._limiter is not None:
                limiter, self._limiter = self._limiter, None
                limiter.restore_original_limits()

    def reset_after_fork(self) -> None:
        """Remove the holders of other threads, which do not exist in the child."""
        self.lock, current_id = threading.RLock(), threading.get_ident()
        self.remove_holders([holder for holder, owner in self._thread_ids.items() if owner != current_id])


_BLAS_LIMIT = _BlasLimit()
if sys.platform != "win32":
    os.register_at_fork(
        before=lambda: _BLAS_LIMIT.lock.acquire(),
        after_in_parent=lambda: _BLAS_LIMIT.lock.release(),
        after_in_child=_BLAS_LIMIT.reset_after_fork,
    )


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. Blocks may nest, and may overlap across threads."""
    holder = object()
    try:
        _BLAS_LIMIT.add_holder(holder)
        yield
    finally:
        _BLAS_LIMIT.remove_holders([holder])


def map_in_threads[T, U](function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map(function, items)`, in order, with a bounded number of pending results."""
    if isinstance(items, Sequence) and len(items) < 2:
        return map(function, items)
    return _map_on_pool(function, iter(items))


def _map_on_pool[T, U](function: Callable[[T], U], items: Iterator[T]) -> Iterator[U]:
    raise_heap_threshold()
    with limit_blas_threads(), ThreadPoolExecutor(THREAD_COUNT, initializer=enable_slabs) as pool:
        yield from pool.map(function, items, buffersize=THREAD_COUNT + 1)


def split_range(length: int, max_length: int) -> list[slice]:
    """Split `range(length)` into one or more nearly equal slices of at most `max_length`."""
    count = max(1, -(-length // max(max_length, 1)))
    return [slice(i * length // count, (i + 1) * length // count) for i in range(count)]


def prefetch_items[T](items: Iterator[T]) -> Iterator[T]:
    """Yield `items`. From the third on, each is computed in a thread while the caller uses the one before."""
    yield from islice(items, 1)
    if (item := next(items, None)) is None:
        return
    with ThreadPoolExecutor(1) as pool:
        while item is not None:
            future = pool.submit(next, items, None)
            yield item
            item = future.result()
