"""The files that a data source reads, for the overwrite guard in `ratefit.writing`."""

import os
from contextlib import suppress
from pathlib import Path

from ratefit.data.files import expand_paths
from ratefit.data.sources import File
from ratefit.errors import RatefitError


def resolve_input_paths(*sources: object) -> tuple[Path, ...]:
    """Return the absolute paths behind `sources`: paths, globs, `File`s and open files.

    Any other source, such as a frame, contributes none. So does a path without a match, which the reader
    reports itself.
    """
    paths: list[Path] = []
    for source in sources:
        location = source.path if isinstance(source, File) else source
        if hasattr(type(location), "read"):  # on the type, since a pandas column can have any name
            location = getattr(location, "name", None)
        if isinstance(location, str | os.PathLike):
            with suppress(RatefitError):
                paths += [path.resolve() for path in expand_paths(location) if isinstance(path, Path)]
    return tuple(paths)
