"""Takes text or ids from a record, and says what is wrong when it cannot."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from input_pipeline.config.datasets import SourceSpec
from input_pipeline.errors import suggest
from input_pipeline.sources.reader import MAX_RECORD_BYTES, TOO_LARGE, Bad


class BadRecord(Exception):
    def __init__(self, problem: str, misfit: bool = False) -> None:
        self.bad = Bad(problem, misfit)


def column_of(record: Mapping[str, Any], column: str, spec: SourceSpec) -> Any:
    if column not in record:
        names = [str(name) for name in record]
        found = f"has the columns {', '.join(names[:20])}" if names else "has no columns"
        problem = f"{found}, but {spec.columns_key}={list(spec.columns)}.{suggest(column, names)}"
        raise BadRecord(problem.removesuffix("."), misfit=True)
    if record[column] is None:
        raise BadRecord(f"has null in the column {column!r}")
    return record[column]


def as_text(value: Any, column: str, spec: SourceSpec) -> str:
    if isinstance(value, bytes | str):
        if len(value) > MAX_RECORD_BYTES:
            raise BadRecord(TOO_LARGE)
        try:
            if isinstance(value, bytes):
                return value.decode()
            value.isascii() or value.encode()  # JSON can spell half of a surrogate pair.
        except (UnicodeDecodeError, UnicodeEncodeError) as error:
            raise BadRecord(f"has text in the column {column!r} that is not UTF-8 ({error.reason})") from None
        return value
    if isinstance(value, list | np.ndarray) and len(value) and isinstance(value[0], int | np.integer):
        raise BadRecord(f"has token ids in the column {column!r}. Set {spec.tokenize_key}=false", misfit=True)
    raise BadRecord(f"has {_kind(value)} in the column {column!r}. Set {spec.columns_key} to a column of text", True)


def as_ids(value: Any, column: str, spec: SourceSpec) -> np.ndarray:
    if type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind in "iu":
        return value
    if isinstance(value, bytes | str):
        raise BadRecord(f"has text in the column {column!r}. Set {spec.tokenize_key}=true", misfit=True)
    items = value.tolist() if hasattr(value, "tolist") else value
    if not isinstance(items, list | tuple) or not set(map(type, items)) <= {int, np.int32, np.int64}:
        raise BadRecord(f"has {_kind(value)} in the column {column!r}. Set {spec.columns_key} to a column of ids", True)
    try:
        return np.array(items, np.int64)
    except OverflowError:
        raise out_of_range(max(items, key=abs), column, spec) from None


def out_of_range(id: int, column: str, spec: SourceSpec) -> BadRecord:
    return BadRecord(
        f"has the id {id} in the column {column!r}, but ids must be from 0 to 2**31 - 1 to fit int32. "
        f"Check {spec.columns_key}, and how the ids were saved",
        misfit=True,
    )


def _kind(value: Any) -> str:
    if isinstance(value, list | np.ndarray) and len(value):
        return f"a list of {', '.join(sorted({type(item).__name__ for item in value}))}"
    return f"a value of type {type(value).__name__}"
