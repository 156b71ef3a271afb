"""JSON files that are read whole: an array, indented objects, or records under a `field`."""

import array
import codecs
import json
import re
from collections.abc import Iterator

import numpy as np

from ..base import Blobs, DataError, Json
from ..storage import Inflater
from .data_file import HEAD_BYTES

AS_LINES = "JSON Lines has one object on each line; `jq -c '.[]'` converts an array"
MAX_ARRAY_BYTES = 256 << 20
"""The limit for a file that is an array, whose elements are parsed one at a time."""
MAX_OBJECT_BYTES = 64 << 20
"""The limit for any other document. Parsed at once, it takes many times its size in memory."""

# An object's first line leaves it open, and the second is indented or starts with a key.
_INDENTED_OBJECT = re.compile(rb'\{(?:[^\n]*[,\[{])?[ \t\r]*\n(?:[ \t]+\S|")')
_SPACES = re.compile(r"(?:[ \t\r\n]+|\xef\xbb\xbf)*")  # with byte-order marks, as Latin-1


def is_array(head: bytes) -> bool:
    return _trimmed(head).startswith(b"[")


def is_document(head: bytes) -> bool:
    """Tells from a file's first bytes that it is not JSON Lines."""
    return is_array(head) or _INDENTED_OBJECT.match(_trimmed(head)) is not None


def _trimmed(head: bytes) -> bytes:
    return head.removeprefix(codecs.BOM_UTF8).lstrip()


def read_as_lines(file: Inflater, field: str | None, path: str) -> Blobs:
    """Returns a line of JSON for each record. Lines take far less memory than objects."""
    parser = _Parser(_read_text(file, path))
    data = bytearray()
    offsets = array.array("q", [0])
    try:
        for record in _records(parser, field, path):
            data += json.dumps(record).encode()
            offsets.append(len(data))
    except DataError:
        raise
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is truncated or not valid JSON ({error}).") from None
    return Blobs.cut(np.frombuffer(data, np.uint8), np.frombuffer(offsets, np.int64))


def _read_text(file: Inflater, path: str) -> str:
    """Reads a whole file as Latin-1, and refuses one that is over its limit."""
    data = file.at_least(MAX_OBJECT_BYTES + 1)
    kind = "object"
    limit = MAX_OBJECT_BYTES
    if is_array(data[:HEAD_BYTES]):
        kind = "array"
        limit = MAX_ARRAY_BYTES
        data += file.at_least(limit + 1 - len(data))
    if len(data) > limit:
        raise DataError(
            f"{path} holds a JSON {kind} that is larger than the limit of {limit >> 20} MiB. "
            f"{AS_LINES}."
        )
    return data.decode("latin-1")


class _Parser:
    """Steps through a file's JSON values.

    The text is the file's bytes as Latin-1. Decoded as UTF-8, one emoji would make Python hold
    all of it in four bytes a character.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self._decoder = json.JSONDecoder()
        self._position = 0
        self._move_to(0)

    def is_at_end(self) -> bool:
        return self._position == len(self._text)

    def skip(self, mark: str) -> bool:
        """Moves past a punctuation mark. Returns False if something else comes next."""
        if not self._text.startswith(mark, self._position):
            return False
        self._move_to(self._position + 1)
        return True

    def value(self) -> Json:
        """Parses the next value."""
        value, end = self._decoder.raw_decode(self._text, self._position)
        source = self._text[self._position : end]
        self._move_to(end)
        if source.isascii():
            return value
        del value  # Its strings were read in the wrong encoding.
        return json.loads(source.encode("latin-1").decode(errors="surrogatepass"))

    def elements(self) -> Iterator[Json]:
        """Parses the elements of an array whose [ has been skipped."""
        if self.skip("]"):
            return
        yield self.value()
        while self.skip(","):
            yield self.value()
        if not self.skip("]"):
            raise json.JSONDecodeError("Expecting ',' delimiter", self._text, self._position)

    def _move_to(self, position: int) -> None:
        """Moves to a position, and past any spaces there."""
        spaces = _SPACES.match(self._text, position)
        assert spaces
        self._position = spaces.end()


def _records(parser: _Parser, field: str | None, path: str) -> Iterator[Json]:
    """Yields the records of a file, as `datasets` finds them.

    An object is one record, and an array is many. Several values may follow one another, as `jq`
    writes them.
    """
    while not parser.is_at_end():
        is_list = parser.skip("[")
        if is_list and field is not None:
            raise _lacks_field(field, path, "no object")
        if is_list:
            yield from map(_as_record, parser.elements())
        elif field is not None:
            yield from _under_field(parser.value(), field, path)
        else:
            yield parser.value()


def _as_record(element: Json) -> Json:
    """Takes a string in a list of records for a text."""
    if isinstance(element, str):
        return {"text": element}
    return element


def _under_field(value: Json, field: str, path: str) -> Iterator[Json]:
    """Yields the records in a field: a list of them, or an object with a list for each column."""
    if not isinstance(value, dict):
        raise _lacks_field(field, path, "no object")
    if field not in value:
        raise _lacks_field(field, path, f"the keys {list(value)[:20]}")
    held = value[field]
    if isinstance(held, list):
        return map(_as_record, held)
    if not isinstance(held, dict) or not all(isinstance(each, list) for each in held.values()):
        raise DataError(
            f"{path} has no list of records under {field!r}. Change the source's `field`."
        )
    if len({len(column) for column in held.values()}) > 1:
        raise DataError(f"The columns under {field!r} in {path} differ in length. Mend the file.")
    return (dict(zip(held, row, strict=True)) for row in zip(*held.values(), strict=True))


def _lacks_field(field: str, path: str, found: str) -> DataError:
    return DataError(
        f"The source's field is {field!r}, but {path} has {found}. Change or remove `field`."
    )


def field_with_records(record: Json, column: str) -> str | None:
    """Finds the key under which an object has a list of records with this column."""
    for key, value in record.items():
        if isinstance(value, list) and value and isinstance(value[0], dict) and column in value[0]:
            return key
    return None
