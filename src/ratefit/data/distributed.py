"""Partitions that stay on the workers of a Dask cluster."""

import io
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import partial
from operator import getitem
from pathlib import Path
from types import LazyImportType
from typing import Any

import cloudpickle
import dask
import polars as pl
lazy import dask.dataframe as dd
lazy from distributed import Client

from ratefit.data.columns import Origin
from ratefit.data.files import expand_paths
from ratefit.data.files.options import ReadOptions
from ratefit.data.files.reading import read_batches
from ratefit.data.frames import to_frame
from ratefit.data.partitions import Partitions, call_ignoring_float_errors, sum_results
from ratefit.errors import RatefitError

_FAN_IN = 8


class _FunctionPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> Any:
        """Resolve a `lazy import` among a closure's globals, which cloudpickle cannot serialize."""
        if isinstance(value, LazyImportType):
            return getitem, ([value.resolve()], 0)
        return super().reducer_override(value)


def _serialize_function(function: Callable[..., object]) -> bytes:
    _FunctionPickler(buffer := io.BytesIO()).dump(function)
    return buffer.getvalue()


class DaskPartitions[T](Partitions[T]):
    """Partitions are persisted with their task graphs, so the scheduler rebuilds those of a lost worker."""

    is_remote = True

    def __init__(self, parts: Sequence[Any], scheduler: Any = None) -> None:
        # Later passes use the scheduler that holds the partitions, whichever client is then the default.
        self._scheduler = scheduler or dask.base.get_scheduler(collections=parts)
        self._process_id = os.getpid()
        self._parts = dask.persist(*parts, scheduler=self._scheduler)

    @contextmanager
    def _require_client(self) -> Iterator[None]:
        client = getattr(self._scheduler, "__self__", None)  # a local scheduler is a plain function
        error = RatefitError(
            "The fitted rows are on a Dask client that is closed, was restarted or belongs to another "
            "process. Connect a client, and attach the rows with result.with_data(data)."
        )
        if client is not None and (client.status != "running" or self._process_id != os.getpid()):
            raise error
        try:
            yield
        except CancelledError as cause:
            raise error from cause

    def _build_tasks(self, function: Callable[[T], object]) -> list[Any]:
        # As a separate task, the function and its coefficients are sent to each worker once. They are sent
        # as bytes: Dask hangs if a worker transfers an object whose caches one of its tasks is filling.
        payload = dask.delayed(partial(bytes, _serialize_function(function)), pure=False)()
        return [dask.delayed(_apply_function, pure=False)(payload, part) for part in self._parts]

    def map_partitions[U](self, function: Callable[[T], U]) -> DaskPartitions[U]:
        with self._require_client():
            return DaskPartitions(self._build_tasks(function), self._scheduler)

    def map_reduce[U](self, function: Callable[[T], U]) -> U:
        with self._require_client():
            sums = self._build_tasks(function)
            while len(sums) > 1:
                starts = range(0, len(sums), _FAN_IN)
                sums = [dask.delayed(sum_results)(sums[start : start + _FAN_IN]) for start in starts]
            result: U = sums[0].compute(scheduler=self._scheduler)
        return result

    def find_first[U](self, function: Callable[[T], U | None]) -> U | None:
        with self._require_client():
            results = (task.compute(scheduler=self._scheduler) for task in self._build_tasks(function))
            return next((result for result in results if result is not None), None)

    def map_and_collect[U](
        self, function: Callable[[T], U], join: Callable[[list[U]], U]
    ) -> DaskPartitions[U]:
        return self.map_partitions(function)


def from_dask[T](
    frame: Any,
    columns: Sequence[str],
    prepare: Callable[[pl.DataFrame, Origin], T],
    validate_first: Callable[[Any], None],
) -> Partitions[T]:
    """`validate_first` receives the first partition, which alone is loaded with all its columns."""
    # A separate graph: Dask may fuse partitions after a column selection, so their indexes do not correspond.
    dask.delayed(validate_first, pure=False)(frame.partitions[0].to_delayed()[0]).compute()
    task = dask.delayed(partial(_prepare_partition, list(columns), prepare), pure=False)
    return DaskPartitions([task(part, index) for index, part in enumerate(frame[list(columns)].to_delayed())])


@contextmanager
def open_parquet_on_cluster(path: str, scheduler: str) -> Iterator[Any]:
    try:
        client = Client(scheduler)
    except (OSError, ValueError) as error:
        raise RatefitError(f"Cannot reach a Dask scheduler at {scheduler}: {error}") from None
    with client:
        expand_paths(path)  # Dask takes a glob without matches for an empty table
        try:
            frame = dd.read_parquet(Path(path).absolute().as_posix())
        except (OSError, ValueError) as error:
            raise RatefitError(
                f"On a cluster the data must be Parquet files. Reading {path}: {error}"
            ) from None
        try:
            yield frame
        except RatefitError:
            raise
        except OSError, ValueError, KeyError:
            # Dask does not say which file it could not read, so find it by reading them here.
            for _ in read_batches(path, ReadOptions(list(frame.columns))):
                pass
            raise


def _prepare_partition[T](
    columns: list[str], prepare: Callable[[pl.DataFrame, Origin], T], part: Any, index: int
) -> T:
    return prepare(to_frame(part, columns), Origin(location=f" of partition {index}"))


def _apply_function(payload: bytes, part: object) -> Any:
    return call_ignoring_float_errors(cloudpickle.loads(payload), part)
