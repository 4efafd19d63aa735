"""The overwrite guard and the atomic writer that every output file goes through."""

import os
import secrets
import signal
import stat
import threading
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ratefit.errors import RatefitError

type OutputPath = str | os.PathLike[str]
type InputPaths = Collection[Path | int]  # an int is an open file descriptor, such as standard input

# A frame or a pipe does not record the file that it came from, so a file with another suffix than the
# content's is replaced only if it is empty or starts as an earlier output does.
_OUTPUT_PREFIXES = {".json": b'{"format": "ratefit', ".html": b"<!doctype html"}
_TERMINATION_SIGNALS = [member for member in signal.Signals if member.name in ("SIGTERM", "SIGHUP")]


def check_outputs(paths: Iterable[OutputPath], input_paths: InputPaths) -> None:
    """Apply `resolve_output` to each of `paths` before any work is done, and require distinct files."""
    targets = set()
    for path in paths:
        if (target := resolve_output(path, input_paths)) in targets:
            raise RatefitError(f"Cannot write {path}: it is also another output, and would be overwritten.")
        targets.add(target)


def resolve_output(path: OutputPath, input_paths: InputPaths = (), content_suffix: str | None = None) -> Path:
    """Return the absolute file that `path` refers to, or raise RatefitError if it must not be written.

    Args:
        path: The requested output. `~` is expanded and symbolic links are followed.
        input_paths: Files and directories to protect, from `data.input_paths.resolve_input_paths`.
            They are compared by device and inode, so links and case-insensitive names match.
        content_suffix: The format of the content, such as ".json", if the suffix of `path` does not
            select it. An existing file of another format is then protected too.
    """
    name = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(name, str) or not name or name.endswith(("/", os.sep)) or "\0" in name:
        raise RatefitError(f"path must be the name of a file to write, not {path!r}.")
    with _translate_os_errors(name):
        # Path.expanduser raises on "~model.json", which is a valid file name.
        target = Path(os.path.expanduser(name)).resolve()  # noqa: PTH111
        if not target.parent.is_dir():
            raise RatefitError(f"Cannot write {name}: there is no directory {target.parent}.")
        try:
            mode = target.stat().st_mode
        except FileNotFoundError:
            return target
        if not stat.S_ISREG(mode):
            raise RatefitError(f"Cannot write {name}: it is not a regular file.")
        if _is_input(target, input_paths):
            raise RatefitError(f"Cannot write {name}: it is also an input, and would be overwritten.")
        suffix = Path(target.name.lower().removesuffix(".gz")).suffix
        if content_suffix and suffix != content_suffix and _has_other_content(target, content_suffix):
            raise RatefitError(
                f"Cannot write {name}: an existing {suffix} file would be overwritten with "
                f"{content_suffix} content. Use a path that ends in {content_suffix}."
            )
        if not os.access(target, os.W_OK):  # renaming would bypass the file's permissions
            raise RatefitError(f"Cannot write {name}: the file is read-only.")
    return target


def _has_other_content(target: Path, content_suffix: str) -> bool:
    prefix = _OUTPUT_PREFIXES[content_suffix]
    with target.open("rb") as file:
        return file.read(len(prefix)).lower() not in (b"", prefix)


def _is_input(target: Path, input_paths: InputPaths) -> bool:
    """Whether `target` is an input file, or lies in an input directory (a partitioned data set)."""
    candidates = [candidate.stat() for candidate in (target, *target.parents)]
    for input_path in input_paths:
        with suppress(OSError):  # an input that has since been removed needs no protection
            input_status = os.stat(input_path)  # noqa: PTH116 (also takes a file descriptor)
            if any(os.path.samestat(input_status, candidate) for candidate in candidates):
                return True
    return False


@contextmanager
def open_atomically(
    path: OutputPath, input_paths: InputPaths = (), content_suffix: str | None = None
) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` only if the block completes.

    The arguments are those of `resolve_output`. After an exception or SIGTERM, `path` is unchanged and
    the temporary file is removed.
    """
    target = resolve_output(path, input_paths, content_suffix)
    temporary_path = target.with_name(f".ratefit-{secrets.token_hex(6)}.partial")
    with _translate_os_errors(os.fspath(path)), _remove_on_exit(temporary_path):
        with temporary_path.open("xb") as file:
            if target.exists():
                temporary_path.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)


@contextmanager
def _translate_os_errors(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RatefitError(f"Cannot write {name}: {error.strerror or error}.") from error
    except UnicodeEncodeError as error:
        raise RatefitError(f"Cannot write {name!r}: {error}.") from error


@contextmanager
def _remove_on_exit(path: Path) -> Iterator[None]:
    """Remove `path` when the block exits, or when a signal's default action terminates the process.

    The application's own handlers are left in place. Python permits handlers on the main thread only.
    """

    def handle_signal(signal_number: int, _frame: object) -> None:
        with suppress(OSError):
            path.unlink()
        signal.signal(signal_number, signal.SIG_DFL)
        signal.raise_signal(signal_number)

    is_main_thread = threading.current_thread() is threading.main_thread()
    signals = [
        item for item in _TERMINATION_SIGNALS if is_main_thread and signal.getsignal(item) is signal.SIG_DFL
    ]
    for signal_number in signals:
        signal.signal(signal_number, handle_signal)
    try:
        yield
    finally:
        with suppress(OSError):
            path.unlink()
        for signal_number in signals:
            signal.signal(signal_number, signal.SIG_DFL)
