"""Parquet and Arrow, whose types and labels are taken as stored."""

import io
from collections.abc import Iterator
from pathlib import Path

import polars as pl
lazy import pyarrow.ipc as ipc
lazy import pyarrow.parquet as pq

from ratefit.data.dtypes import has_declared_order, normalize_dtype
from ratefit.data.files.options import ReadOptions
from ratefit.data.files.sources import OpenFile, make_corruption_error

_WINDOW_ROWS = 1 << 20  # the row group of most writers

type _Contents = Path | io.BytesIO


def read_columnar(file: OpenFile, options: ReadOptions, batch_rows: int | None) -> Iterator[pl.DataFrame]:
    contents = file.to_seekable()
    query = scan_columnar(contents, file.format)
    schema = query.collect_schema()
    header = schema.names()
    names = {name: header[index] for name, index in options.locate_columns(header).items()}
    categorical = [stored for stored in set(names.values()) if schema[stored] == pl.Categorical]
    enums = _read_enums(contents, file.format, categorical) if categorical else {}
    dtypes = schema | enums
    query = query.select(pl.nth(header.index(v)).cast(dtypes[v]).alias(name) for name, v in names.items())
    for frame in _iterate_batches(query, batch_rows) if batch_rows else [query.collect()]:
        yield pl.DataFrame([normalize_dtype(column) for column in frame])


def _read_enums(contents: _Contents, file_format: str, names: list[str]) -> dict[str, pl.Enum]:
    """Read the declared order of categories, which polars discards unless it wrote the file."""
    source = contents if isinstance(contents, Path) else io.BytesIO(contents.getvalue())
    if file_format == "parquet":
        reader = pq.ParquetFile(source)
        schema, batches = reader.schema_arrow, reader.iter_batches(_WINDOW_ROWS, columns=names)
    elif file_format == "arrow":
        reader = ipc.open_file(source)
        schema, batches = reader.schema, map(reader.get_batch, range(min(1, reader.num_record_batches)))
    else:
        batches = ipc.open_stream(source)
        schema = batches.schema
    levels: dict[str, dict[str, None]] = {
        name: {} for name in names if has_declared_order(schema.field(name).type, schema.metadata)
    }
    for batch in batches if levels else ():
        for name in levels:
            levels[name] |= dict.fromkeys(batch[name].dictionary.to_pylist())
    return {name: pl.Enum(list(categories)) for name, categories in levels.items()}


def _iterate_batches(query: pl.LazyFrame, batch_rows: int) -> Iterator[pl.DataFrame]:
    # One long query would read ahead on every core, and keep the whole of an Arrow file mapped.
    for start in range(0, count_rows(query), _WINDOW_ROWS):
        yield from query.slice(start, _WINDOW_ROWS).collect_batches(chunk_size=batch_rows)


def count_rows(query: pl.LazyFrame) -> int:
    return int(query.select(pl.len()).collect().item())


def scan_columnar(contents: _Contents, file_format: str) -> pl.LazyFrame:
    if file_format == "parquet":
        return pl.scan_parquet(contents, glob=False, hive_partitioning=False)
    if file_format == "arrow":
        return pl.scan_ipc(contents, glob=False, hive_partitioning=False)
    data = contents.read_bytes() if isinstance(contents, Path) else contents.getvalue()
    if not data.endswith(b"\xff\xff\xff\xff\0\0\0\0"):
        raise make_corruption_error("the Arrow stream lacks its end marker")
    return pl.read_ipc_stream(data).lazy()
