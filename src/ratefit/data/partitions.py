"""Partitioned data. Higher layers access it only by mapping a function and summing the results."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

import numpy as np

from ratefit.errors import RatefitError
from ratefit.parallel import map_in_threads

FEW_PARTS = 8  # partitions of an in-memory frame, when each returns a sum for every group


def add_results(left: Any, right: Any) -> Any:
    """Add tuples and dicts elementwise, and concatenate lists. None is the identity."""
    if left is None or right is None:
        return right if left is None else left
    if isinstance(left, tuple):
        summed = map(add_results, left, right, strict=False)
        return type(left)(*summed) if hasattr(left, "_fields") else tuple(summed)
    if isinstance(left, dict):
        return {key: add_results(left.get(key), right.get(key)) for key in left | right}
    return left + right


def sum_results[U](sums: Iterable[U]) -> U:
    return reduce(add_results, sums)


def call_ignoring_float_errors[T, U](function: Callable[[T], U], part: T) -> U:
    """Overflow in a pass means a rejected step. Threads and workers do not inherit `np.errstate`."""
    with np.errstate(all="ignore"):
        return function(part)


class Partitions[T](ABC):
    is_remote = False  # whether the partitions can become unavailable while a result exists

    @abstractmethod
    def map_partitions[U](self, function: Callable[[T], U]) -> Partitions[U]: ...

    @abstractmethod
    def map_reduce[U](self, function: Callable[[T], U]) -> U:
        """Sum `function` over the partitions with `add_results`, in one pass."""

    @abstractmethod
    def find_first[U](self, function: Callable[[T], U | None]) -> U | None:
        """Return the first result that is not None, without a full pass."""

    def persist_results(self) -> Partitions[T]:
        """Store the results of `map_partitions`, if each pass would compute them again."""
        return self

    def map_and_collect[U](self, function: Callable[[T], U], join: Callable[[list[U]], U]) -> Partitions[U]:
        """Like `map_partitions` for small results, which are joined in memory unless they are remote."""
        return InMemoryPartitions([join(self.map_reduce(lambda part: [function(part)]))])

    def require_in_memory(self, purpose: str) -> list[T]:
        raise RatefitError(
            f"{purpose} needs all the rows in memory, and these data are streamed or distributed. "
            "If they fit, load them into a frame first, with ratefit.read(path) for a file."
        )


class InMemoryPartitions[T](Partitions[T]):
    def __init__(self, parts: list[T]) -> None:
        self.parts = parts

    def map_partitions[U](self, function: Callable[[T], U]) -> InMemoryPartitions[U]:
        return InMemoryPartitions(list(map_in_threads(function, self.parts)))

    def map_reduce[U](self, function: Callable[[T], U]) -> U:
        return sum_results(map_in_threads(partial(call_ignoring_float_errors, function), self.parts))

    def find_first[U](self, function: Callable[[T], U | None]) -> U | None:
        return next((result for result in map(function, self.parts) if result is not None), None)

    def require_in_memory(self, purpose: str) -> list[T]:
        return self.parts


class ConcatenationBuffer[T]:
    """A sum with cheap addition: pieces are concatenated at a size threshold, or when pickled."""

    _MIN_CAPACITY = 4_000_000

    def __init__(self, pieces: list[T], size: int, join: Callable[[list[T]], tuple[T, int]]) -> None:
        self.pieces, self._size, self._join = pieces, size, join
        self._capacity = self._MIN_CAPACITY

    def __add__(self, other: ConcatenationBuffer[T]) -> ConcatenationBuffer[T]:
        total = ConcatenationBuffer(self.pieces + other.pieces, self._size + other._size, self._join)
        total._capacity = max(self._capacity, other._capacity)
        if total._size > total._capacity and len(total.pieces) > FEW_PARTS:
            total.concatenate_pieces()
        return total

    def __getstate__(self) -> dict[str, Any]:
        self.concatenate_pieces()
        return self.__dict__

    def concatenate_pieces(self) -> T:
        joined, self._size = self._join(self.pieces)
        self.pieces, self._capacity = [joined], max(self._MIN_CAPACITY, 3 * self._size)
        return joined
