"""JSON files that are parsed whole: an array, indented objects, or records under a `field`."""

import codecs
import json
import re
from collections.abc import Iterator

from ..base import DataError, Json

# An object's first line leaves it open, and the second is indented or starts with a key.
_INDENTED_OBJECT = re.compile(rb'\{(?:[^\n]*[,\[{])?[ \t\r]*\n(?:[ \t]+\S|")')
_SPACES = re.compile(r"[ \t\r\n\ufeff]*")


def is_array(head: bytes) -> bool:
    return _trimmed(head).startswith(b"[")


def is_document(head: bytes) -> bool:
    """Whether a file that starts so is not JSON Lines."""
    return is_array(head) or _INDENTED_OBJECT.match(_trimmed(head)) is not None


def _trimmed(head: bytes) -> bytes:
    return head.removeprefix(codecs.BOM_UTF8).lstrip()


def records_of(data: bytes, field: str | None, path: str) -> Iterator[Json]:
    """The records of a file, as `datasets` finds them. An object is one record, and an array many."""
    for value in _values(data, path):
        if field is not None:
            yield from _under_field(value, field, path)
        elif isinstance(value, list):
            yield from value
        else:
            yield value


def _values(data: bytes, path: str) -> Iterator[Json]:
    """The values that follow one another in a file, as `jq` writes them. Most files have one."""
    decoder = json.JSONDecoder()
    try:
        text = data.decode(errors="surrogatepass")
        at = _after_spaces(text, 0)
        while at < len(text):
            value, end = decoder.raw_decode(text, at)
            yield value
            at = _after_spaces(text, end)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is truncated or not valid JSON ({error}).") from None


def _after_spaces(text: str, at: int) -> int:
    spaces = _SPACES.match(text, at)
    assert spaces
    return spaces.end()


def _under_field(value: Json, field: str, path: str) -> list[Json]:
    """A field holds a list of records or of texts, or an object with a list for each column."""
    if not isinstance(value, dict) or field not in value:
        found = f"the keys {list(value)[:20]}" if isinstance(value, dict) else "no object"
        raise DataError(
            f"The source's field is {field!r}, but {path} has {found}. Change or remove `field`."
        )
    held = value[field]
    if isinstance(held, list):
        return [{"text": each} if isinstance(each, str) else each for each in held]
    if isinstance(held, dict) and all(isinstance(column, list) for column in held.values()):
        if len({len(column) for column in held.values()}) > 1:
            raise DataError(
                f"The columns under {field!r} in {path} differ in length. Mend the file."
            )
        return [dict(zip(held, row, strict=True)) for row in zip(*held.values(), strict=True)]
    raise DataError(f"{path} has no list of records under {field!r}. Change the source's `field`.")


def field_with_records(record: Json, column: str) -> str | None:
    """The key under which an object has a list of records with this column, if there is one."""
    for key, value in record.items():
        if isinstance(value, list) and value and isinstance(value[0], dict) and column in value[0]:
            return key
    return None
