"""A progress bar on stderr, shown in a terminal or a notebook once a loop has run for `QUIET_SECONDS`."""

import sys
import time
from collections.abc import Iterable, Iterator

lazy from tqdm import tqdm

QUIET_SECONDS = 1.0


def is_stderr_interactive() -> bool:
    """Whether stderr is a terminal or a Jupyter kernel's output stream."""
    stream = sys.stderr
    if hasattr(stream, "isatty") and stream.isatty():  # a replacement stream may lack the method
        return True
    # A kernel's stream is no TTY. Hosted notebooks subclass it.
    return any(base.__module__.startswith("ipykernel.") for base in type(stream).__mro__)


def track_progress[T](
    items: Iterable[T], description: str, total: int | None = None, unit: str = "it"
) -> Iterator[T]:
    iterator, start_time = iter(items), time.monotonic()
    for completed_count, item in enumerate(iterator, 1):
        yield item
        if time.monotonic() - start_time > QUIET_SECONDS:
            if not is_stderr_interactive():
                yield from iterator
                return
            with tqdm(
                iterator, description, total, initial=completed_count, unit=unit, leave=False, file=sys.stderr
            ) as bar:
                yield from bar
            return
