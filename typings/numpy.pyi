# NumPy's own overloads take mypy exponential time in the nesting of calls: many minutes for this package.
# So arrays are untyped, and only the decorator is declared, which would otherwise erase signatures.
from contextlib import ContextDecorator
from typing import Any

inf: float
nan: float

class errstate(ContextDecorator):
    def __init__(self, **actions: str) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *details: object) -> None: ...

def __getattr__(name: str) -> Any: ...
