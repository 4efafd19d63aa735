"""Reading data files, as programs write them and as people save them."""

from ratefit.data.files.reading import read
from ratefit.data.files.sources import expand_paths

__all__ = ["expand_paths", "read"]
