"""Immutable records whose expensive fields are computed on first access."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from ratefit.parallel import limit_blas_threads


def freeze_arrays[T](value: T) -> T:
    """Mark every array in `value` read-only, through tuples, dicts and dataclasses, and return `value`."""
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    elif isinstance(value, tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            freeze_arrays(item)
    elif hasattr(value, "__dataclass_fields__") and not isinstance(value, Record):  # a Record freezes its own
        freeze_arrays(tuple(vars(value).values()))
    return value


class Lazy[T]:
    """A memoized computation. It is pickled as its value.

    There is no lock for a forked child to inherit: concurrent first calls each compute the same value.
    """

    def __init__(self, compute: Callable[[], T]) -> None:
        self._compute = compute

    def get_value(self) -> T:
        if "_value" not in vars(self):
            with limit_blas_threads(), np.errstate(all="ignore"):
                vars(self).setdefault("_value", freeze_arrays(self._compute()))
        value: T = vars(self)["_value"]
        return value

    def __getstate__(self) -> dict[str, T]:
        return {"_value": self.get_value()}

    def __setstate__(self, state: dict[str, T]) -> None:
        vars(self).update(freeze_arrays(state))


class LazyField[T]:
    """A required dataclass field that is initialized with a `T` or a `Lazy[T]`, and always reads as a `T`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __set__(self, instance: object, value: T | Lazy[T]) -> None:
        vars(instance)[self._name] = value

    def __get__(self, instance: object, owner: type) -> T:
        if instance is None:
            raise AttributeError(self._name)  # tells `dataclass` that the field has no default
        value: T | Lazy[T] = vars(instance)[self._name]
        return value.get_value() if isinstance(value, Lazy) else value


class Record:
    """Base of frozen dataclasses whose arrays are read-only, and whose caches are not pickled."""

    def __post_init__(self) -> None:
        freeze_arrays(vars(self))

    def __getstate__(self) -> dict[str, Any]:
        assert is_dataclass(self)
        return {field.name: vars(self)[field.name] for field in fields(self)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()


def replace_fields[R: Record](record: R, **changes: Any) -> R:
    """`dataclasses.replace`, without computing the lazy fields."""
    return type(record)(**Record.__getstate__(record) | changes)
