"""Allocation of row-sized arrays. A first write to a 4 KiB page can cost more than the arithmetic on it."""

import functools
import math
import threading

import numpy as np
from numpy.typing import DTypeLike

from ratefit.arrays import Array

_HUGE_PAGE_BYTES = 2**21
_SLAB_BYTES = 2**25
_MIN_SLAB_ALLOCATION_BYTES = 2**16
_ALIGNMENT_BYTES = 64

_thread_state = threading.local()


@functools.cache
def raise_heap_threshold() -> None:
    """Free one large block, so that glibc keeps freed temporaries on its heap, and does not unmap each.

    Its dynamic threshold rises to the size of a freed block, up to 32 MiB (M_MMAP_THRESHOLD in mallopt(3)).
    """
    np.empty(_SLAB_BYTES - _HUGE_PAGE_BYTES, np.uint8)


def enable_slabs() -> None:
    """Make `allocate_array` use slabs in this thread, which must end when its job does."""
    _thread_state.slab = np.empty(0, np.uint8)


def allocate_array(shape: int | tuple[int, ...], dtype: DTypeLike = np.float64) -> Array:
    """`np.empty`, for arrays of all partitions that are freed together.

    They are views of a shared slab, which is large enough for NumPy to request huge pages for it.
    """
    slab = getattr(_thread_state, "slab", None)
    size = (shape if isinstance(shape, int) else math.prod(shape)) * np.dtype(dtype).itemsize
    if slab is None or not _MIN_SLAB_ALLOCATION_BYTES <= size <= _SLAB_BYTES // 2:
        return np.empty(shape, dtype)
    if size > len(slab):
        slab = np.empty(_SLAB_BYTES + _HUGE_PAGE_BYTES, np.uint8)
        slab = slab[-slab.ctypes.data % _HUGE_PAGE_BYTES :]
    _thread_state.slab = slab[size + -size % _ALIGNMENT_BYTES :]
    return slab[:size].view(dtype).reshape(shape)


def copy_array(values: Array, dtype: DTypeLike | None = None) -> Array:
    """Copy `values` into the result of `allocate_array`."""
    copy = allocate_array(values.shape, dtype or values.dtype)
    copy[...] = values
    return copy


def detach_array(values: Array) -> Array:
    """Copy `values` if it is read-only, as every view of a caller's frame is."""
    return values if values.flags.writeable else copy_array(values)
