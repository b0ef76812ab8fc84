"""Read a Parquet file, or a directory of parts, as frames of exact values."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.dataset as ds
from pandas.io.parquet import get_engine
from pyarrow.fs import LocalFileSystem

from evorun.data.readers.frames import UNNAMED_INDEX_PREFIX, convert_arrow_table
from evorun.data.readers.header_layout import Header, build_column_names, map_spellings
from evorun.errors import InputError
from evorun.formatting import format_list, sort_names

MAX_BATCH_ROWS = 1 << 20
PARTITION_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,14}|__HIVE_DEFAULT_PARTITION__")  # or a null


def read_parquet(
    path: Path, suffixes: tuple[str, ...], notes: list[str], cell_count: int | None
) -> tuple[Header, Iterator[pd.DataFrame]]:
    """Return the header, and frames of about `cell_count` cells, or of all rows if it is None."""
    get_engine("pyarrow")  # registers pandas' period type, which Arrow would read as integers
    path = path.resolve() if path.is_dir() else path.absolute()
    dataset = _open_directory(path, suffixes) if path.is_dir() else _open_dataset(path)
    fragments = list(dataset.get_fragments())
    indexes = [_read_range_index(fragment, notes) for fragment in fragments]
    schema = dataset.schema
    for name in dict.fromkeys(name for index in indexes for name in index):
        if name not in schema.names:
            schema = schema.append(pa.field(name, pa.int64()))
    names = _select_columns(schema, notes)

    def read_tables(row_count: int) -> Iterator[pa.Table]:
        for fragment, index in zip(fragments, indexes, strict=True):
            offset = 0
            for batch in fragment.to_batches(
                schema=schema, columns=list(names), batch_size=row_count, use_threads=not cell_count
            ):
                table = pa.table(batch)
                for name, values in index.items():
                    part = values[offset : offset + len(table)]
                    column = pa.array(np.arange(part.start, part.stop, part.step))
                    position = table.column_names.index(name)
                    field = table.field(position)
                    table = table.set_column(position, field, column.cast(field.type))
                offset += len(table)
                yield table

    columns = list(names.values())
    tables: Iterable[pa.Table]
    if cell_count is None:
        tables = [pa.concat_tables(parts)] if (parts := list(read_tables(MAX_BATCH_ROWS))) else []
    else:
        tables = read_tables(max(1, cell_count // len(names)))
    tables = (table.rename_columns(columns).replace_schema_metadata() for table in tables)
    header = Header(columns, spellings=map_spellings(columns, list(names)))
    return header, map(convert_arrow_table, tables)


def _open_dataset(source: Path | list[str], **options: object) -> ds.Dataset:
    """Name the file system, since Arrow otherwise parses a path with a colon as a URI."""
    return ds.dataset(source, format="parquet", filesystem=LocalFileSystem(), **options)


def _read_range_index(fragment: ds.ParquetFileFragment, notes: list[str]) -> dict[str, range]:
    """Return a named pandas RangeIndex by its name. It is stored only in the file's metadata."""
    schema = fragment.physical_schema
    try:
        (index,) = schema.pandas_metadata["index_columns"]
        name, values = index["name"], range(index["start"], index["stop"], index["step"])
        row_count = len(values)
    except TypeError, ValueError, KeyError, OverflowError:  # no RangeIndex
        return {}
    if name is None or str(name) in schema.names:
        return {}
    if row_count == fragment.metadata.num_rows:
        return {str(name): values}
    note = f"The index {name!r} is not stored with the rows. Save it after `reset_index()`."
    if note not in notes:  # `partition_cols` gives each part the range of the whole frame
        notes.append(note)
    return {}


def _open_directory(directory: Path, suffixes: tuple[str, ...]) -> ds.Dataset:
    """Open the parts in natural order of their paths. `key=value` directories are columns."""
    files = [
        file
        for file in directory.rglob("*")
        if file.suffix.lower() in suffixes and file.is_file() and not _is_hidden(file, directory)
    ]
    if not files:
        raise InputError("the directory has no Parquet files", code="no_parquet_files")
    paths = sort_names(file.as_posix() for file in files)
    schemas = [part.physical_schema for part in _open_dataset(paths).get_fragments()]
    stored = pa.unify_schemas(schemas, promote_options="permissive")
    directories = {name for file in files for name in file.relative_to(directory).parent.parts}
    partitions = _infer_partition_schema(sorted(directories), stored)
    return _open_dataset(
        paths,
        schema=pa.unify_schemas([stored, partitions], promote_options="permissive"),
        partitioning=ds.HivePartitioning(partitions),
        partition_base_dir=directory.as_posix(),
    )


def _infer_partition_schema(directories: list[str], stored: pa.Schema) -> pa.Schema:
    """Type each key of `key=value` as the files do, or as an integer if lossless, or as text."""
    types: dict[str, pa.DataType] = {}
    for key, separator, value in (name.partition("=") for name in directories):
        if separator:
            name = unquote(key)
            if not PARTITION_INTEGER.fullmatch(value):
                types[name] = pa.string()
            types.setdefault(name, pa.int64())
    return pa.schema(
        stored.field(name) if name in stored.names else (name, inferred)
        for name, inferred in types.items()
    )


def _is_hidden(file: Path, directory: Path) -> bool:
    """Return True for Spark's temporary files and logs. `_site=a` is a partition."""
    return any(
        part.startswith(".") or (part.startswith("_") and "=" not in part)
        for part in file.relative_to(directory).parts
    )


def _select_columns(schema: pa.Schema, notes: list[str]) -> dict[str, str]:
    """Return the frame's name for each scalar column, by its name in the file."""
    names = {}
    nested = []
    for column, name in zip(schema, build_column_names(schema.names), strict=True):
        stored = getattr(column.type, "storage_type", column.type)
        is_period = getattr(column.type, "extension_name", "") == "pandas.period"
        if pa.types.is_nested(stored):
            nested.append(name)
        elif not name.startswith(UNNAMED_INDEX_PREFIX):
            names[column.name] = name
        elif pa.types.is_temporal(column.type) or is_period:
            is_name_free = "time" not in map(str.lower, [*schema.names, *names.values()])
            names[column.name] = "time" if is_name_free else name
            notes.append(f"Named the unnamed time index {names[column.name]!r}.")
    if nested:
        notes.append(f"Skipped the nested columns {format_list(nested)}.")
    if not names:
        raise InputError("the file has no scalar column", code="no_columns")
    return names
