"""Parses and validates JSON request bodies."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import pandas as pd
from pydantic_core import from_json

from evorun.data.readers.frames import as_frame
from evorun.data.readers.header_layout import clean_name
from evorun.data.schema.column_formats import match_column_case
from evorun.errors import InputError
from evorun.models.pandas_lock import hold_pandas_lock

MAX_BODY_BYTES = 10_000_000

type Record = dict[str, Any]


def parse_body(body: bytes) -> Any:
    try:
        return from_json(body)
    except ValueError as error:
        raise InputError(f"the body is not valid JSON: {error}", code="invalid_json") from None


@contextmanager
def attribute_errors(*location: str | int) -> Iterator[None]:
    """Set the `key` of an InputError to `location`, the path of the field at fault."""
    try:
        yield
    except InputError as error:
        raise InputError(str(error), location, code=error.code) from None


def select_fields(
    record: Any, names: Collection[str], *location: str | int, is_required: bool = True
) -> Record:
    """Return the cells of `record` under `names`, which match as a file's header does."""
    if not isinstance(record, dict):
        message = f"a record must be an object with a field per column, not {record!r:.40}"
        raise InputError(message, location, code="invalid_record")
    if any(name not in record for name in names):
        record = dict(zip(_match_names(tuple(record), tuple(names)), record.values(), strict=True))
    for name in names:
        if is_required and name not in record:
            message = f"the record lacks the field {name!r}. For a missing value, send null"
            raise InputError(message, (*location, name), code="missing_column")
        if isinstance(record.get(name), list | dict):
            message = f"{name!r} must be a number, a string, a boolean or null"
            raise InputError(message, (*location, name), code="invalid_field")
    return {name: record[name] for name in names if name in record}


@lru_cache(maxsize=4)  # the records of a list have the same fields
def _match_names(fields: tuple[str, ...], names: tuple[str, ...]) -> list[str]:
    """Return `fields` as the columns of a file would be renamed."""
    with hold_pandas_lock():
        header = pd.DataFrame(columns=list(map(clean_name, fields)))
        return match_column_case(header, names).columns.tolist()


def to_frame(records: list[Record], names: Collection[str]) -> pd.DataFrame:
    """Return unparsed cells. Without records, the frame has the columns `names`."""
    return as_frame(records or dict.fromkeys(names, []))
