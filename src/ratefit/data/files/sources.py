"""Finding files, opening them, and telling their format."""

import glob
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import polars as pl

from ratefit.data.labels import sort_naturally
from ratefit.errors import RatefitError

type Location = str | os.PathLike[str] | IO[bytes]
type Source = Path | IO[bytes]

# Contents decide, since standard input has no name and many an "xls" export is tab-separated text.
_SIGNATURES = {
    "parquet": rb"PAR1",
    "arrow": rb"ARROW1",
    "arrow stream": rb"\xff\xff\xff\xff",
    "workbook": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "dta": rb"<stata_dta>|[\x66-\x73][\x01\x02]\x01",
    "sav": rb"\$FL[23]",
    "sas7bdat": rb"\0{12}\xc2\xea\x81\x60",
    "xport": rb"HEADER RECORD\*{7}LIB",
    # R compresses with gzip, bzip2 or xz.
    "r": rb"RD[ABX][23]\n|[ABX]\n(\0\0\0[\2\3]|[23]\n\d{6}\n)|BZh\d1AY&SY|\xfd7zXZ",
}
_BINARY_SUFFIXES = {".parquet", ".arrow", ".feather", ".ipc", ".xlsx", ".dta", ".sav", ".sas7bdat", ".xpt"}
_CORRUPTION_ERRORS = (
    EOFError,
    zlib.error,
    gzip.BadGzipFile,
    pl.exceptions.PolarsError,
    pl.exceptions.PanicException,
)


class _Buffer(io.BytesIO):
    """Contents that every reader reads from the start."""


@dataclass(frozen=True)
class OpenFile:
    stream: IO[bytes]
    format: str
    path: Path | None  # None unless the stream's bytes lie on disk as they are

    def to_seekable(self) -> Path | io.BytesIO:
        """For readers that seek."""
        return self.path or io.BytesIO(self.stream.read())


def expand_paths(location: Location) -> list[Source]:
    """The files that a path or a glob stands for, in natural order."""
    if not isinstance(location, str | os.PathLike):
        if isinstance(location, io.TextIOBase) or not hasattr(location, "read"):
            raise RatefitError(f"Expected a path or a binary file, not a {type(location).__name__}.")
        return [location]
    name = os.path.expanduser(location)  # noqa: PTH111 (Path.expanduser raises on "~$book.xlsx")
    if re.match(r"\w{2,}://", name):
        raise RatefitError(f"{name} is a URL, and only local files are read. Download it first.")
    if os.path.lexists(name):
        return [Path(name)]
    # An existing directory is meant literally, even with brackets in its name.
    directory = next((parent for parent in Path(name).parents if os.path.lexists(parent)), Path())
    pattern = str(Path(name).relative_to(directory))
    if not glob.has_magic(pattern):
        raise RatefitError(f"There is no file {name}.")
    if matches := glob.glob(pattern, root_dir=directory, recursive=True):  # noqa: PTH207 (skips hidden files)
        # A file can match more than once: through repeated ** patterns, or through links.
        paths = [directory / str(match) for match in sort_naturally(matches)]
        files = {path.resolve(): path for path in paths if not path.is_dir()}
        return list(files.values()) or [paths[0]]
    raise RatefitError(f"There is no file that matches {name}.")


def buffer_pipe(location: Location) -> Location:
    """Return a location that can be read repeatedly: a pipe or an open file becomes its contents."""
    if isinstance(location, str | os.PathLike):
        return _Buffer(Path(location).read_bytes()) if Path(location).is_fifo() else location
    [stream] = expand_paths(location)
    return stream if isinstance(stream, Path | _Buffer) else _Buffer(stream.read())


@contextmanager
def open_source(source: Source) -> Iterator[OpenFile]:
    """The file, decompressed. Whatever goes wrong while it is open is refused under its name."""
    name = source if isinstance(source, Path) else getattr(source, "name", "The input")
    try:
        with ExitStack() as stack:
            yield _open_file(source, stack)
    except RatefitError as error:
        error.args = (f"{name}: {error}",)
        raise
    except UnicodeError as error:
        raise RatefitError(f"{name}: The text cannot be decoded ({error}). Set encoding.") from None
    except _CORRUPTION_ERRORS as error:
        raise RatefitError(f"{name}: {make_corruption_error(error)}") from error
    except OSError as error:
        raise RatefitError(f"{name}: The file cannot be read ({error.strerror or error}).") from error


def make_corruption_error(cause: object) -> RatefitError:
    reason = str(cause).partition("\n")[0]
    return RatefitError(f"The file is corrupt or cut short ({reason}). Export or copy it again.")


def _open_file(source: Source, stack: ExitStack) -> OpenFile:
    path = source if isinstance(source, Path) else None
    if path and path.is_dir():
        raise RatefitError(f"This is a directory. Name a file, or a glob such as '{path / '*.parquet'}'.")
    stream: Any = stack.enter_context(path.open("rb")) if path else source
    if not hasattr(stream, "peek"):
        stream = io.BufferedReader(
            io.BytesIO(stream.getvalue() if isinstance(stream, _Buffer) else stream.read())
        )
    if stream.peek(2).startswith(b"\x1f\x8b"):
        stream, path = stack.enter_context(gzip.open(stream)), None  # noqa: SIM115
    start = stream.peek(32)
    if not start:
        raise RatefitError("The file is empty.")
    format = next((name for name, signature in _SIGNATURES.items() if re.match(signature, start)), "text")
    if format == "text" and path and path.suffix.lower() in _BINARY_SUFFIXES:
        raise make_corruption_error(f"it does not begin as a {path.suffix} file does")
    return OpenFile(stream, format, path if path and path.is_file() else None)
