"""Plain text with one document a line, JSON Lines, and `.json` files that hold one array."""

import codecs
import itertools
import json
from collections.abc import Iterator
from typing import Any, ClassVar

from input_pipeline.errors import DataError
from input_pipeline.sources.framed import Buffer, Framed, in_blocks
from input_pipeline.sources.inflate import Inflater, refuse_compressed
from input_pipeline.sources.reader import MAX_RECORD_BYTES, TOO_LARGE, Bad, Block, File, Options, text_or_bytes
from input_pipeline.sources.storage import file_name

_COUNT_LINES_BYTES = 16 << 20
_HEAD_BYTES = 4096
_AS_LINES = "JSON Lines has one object on each line; `jq -c '.[]'` converts an array"


def refuse_other_encodings(path: str, sample: bytes, first: bool) -> None:
    """Refuses a file that is not UTF-8 text as a whole, which skipping bad records must not hide."""
    wide = first and sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    if wide or (b"\0\0\0\0" not in sample and sample.count(0) > len(sample) / 3):
        raise DataError(f"{path} is UTF-16 or UTF-32. Save it as UTF-8.")
    if first:
        refuse_compressed(path, sample)


def _is_array(head: bytes) -> bool:
    return head.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"[")


class Text(Framed):
    endings: ClassVar[tuple[str, ...]] = (".txt", ".text")

    def _first_start(self, buffer: Buffer, stop: int) -> int:
        return buffer.data.find(b"\n", 0, stop - 1) + 1 or stop

    def _scan(self, buffer: Buffer, start: int, stop: int) -> tuple[list[int], list[Any], int]:
        if start >= stop:
            return [], [], stop
        self._check(buffer.data[:_HEAD_BYTES], buffer.offset == 0)
        while (end := buffer.data.find(b"\n", stop - 1, stop + MAX_RECORD_BYTES)) < 0:
            held = len(buffer.data)
            if held >= stop + MAX_RECORD_BYTES:
                at = buffer.offset + buffer.data.rfind(b"\n", 0, stop) + 1
                raise DataError(f"{self.file.path}: the line at byte {at} {TOO_LARGE}. Split it.")
            buffer.reach(min(stop + 4 * (held - stop) + 16384, stop + MAX_RECORD_BYTES))
            if len(buffer.data) == held:
                end = held
                break
        lines = buffer.data[start:end].split(b"\n")
        if buffer.offset == 0 and lines == [buffer.data.rstrip(b"\n")] and b"\r" in lines[0].rstrip():
            raise DataError(f"{self.file.path} ends its lines with a lone CR. Save it with LF or CRLF line endings.")
        offsets = list(itertools.accumulate((len(line) + 1 for line in lines[:-1]), initial=start))
        return offsets, lines, min(end + 1, len(buffer.data))

    def _check(self, sample: bytes, first: bool) -> None:
        refuse_other_encodings(self.file.path, sample, first)

    @classmethod
    def decode(cls, items: list[Any], options: Options) -> list[Any]:
        lines = (item.removeprefix(codecs.BOM_UTF8).rstrip(b"\r") for item in items)
        return [cls._parse(line) if line and not line.isspace() else None for line in lines]

    @staticmethod
    def _parse(line: bytes) -> dict[str, Any] | Bad:
        return {"text": text_or_bytes(line)}

    def where(self, number: int) -> str:
        if self.file.streams:
            return f"line {number + 1}"
        if number > _COUNT_LINES_BYTES:
            return f"the line at byte {number}"
        return "line " + str(self._read(0, number).count(b"\n") + 1)


class _HoldsArray(DataError):
    """Raised before the first block of a file that is to be parsed whole."""


class JsonLines(Text):
    endings = (".jsonl", ".json", ".ndjson")

    @classmethod
    def describe(cls, file: File, options: Options, few: bool) -> File:
        file = super().describe(file, options, few)
        if not file.streams and cls._may_be_array(file):
            return file._replace(streams=int(_is_array(cls(file, options)._read(0, _HEAD_BYTES))))
        return file

    @staticmethod
    def _may_be_array(file: File) -> bool:
        return "json" in file_name(file.path).split(".")[1:]

    def _blocks(self, block_bytes: int) -> Iterator[Block]:
        try:
            yield from super()._blocks(block_bytes)
        except _HoldsArray:
            yield from self._array_blocks(block_bytes)

    def _array_blocks(self, block_bytes: int) -> Iterator[Block]:
        path = self.file.path
        data = Inflater(path, self.file.size, self._read).at_least(MAX_RECORD_BYTES + 1)
        if len(data) > MAX_RECORD_BYTES:
            limit = f"larger than the limit of {MAX_RECORD_BYTES >> 20} MiB"
            raise DataError(f"{path} holds a JSON array that is {limit}. {_AS_LINES}.")
        try:  # As lines, the elements take little memory and go the way of all others.
            lines = [json.dumps(element).encode() for element in json.loads(data)]
        except (ValueError, RecursionError) as error:
            raise DataError(f"{path} starts a JSON array, but is truncated or not valid JSON ({error}).") from None
        total, load = sum(map(len, lines)), self.file.load
        records = ((-1 - i, line, len(line)) for i, line in enumerate(lines))
        return in_blocks(records, block_bytes, lambda size: size * load // total, load)

    def where(self, number: int) -> str:
        """An array's elements are numbered from -1 downwards."""
        return f"element {-number} of its array" if number < 0 else super().where(number)

    def _check(self, sample: bytes, first: bool) -> None:
        super()._check(sample, first)
        if first and _is_array(sample):
            kind = _HoldsArray if self._may_be_array(self.file) else DataError
            raise kind(f"{self.file.path} holds a JSON array. End its name in .json. {_AS_LINES}.")

    @staticmethod
    def _parse(line: bytes) -> dict[str, Any] | Bad:
        try:
            record = json.loads(line.decode())
        except UnicodeDecodeError:
            return Bad("is not UTF-8")
        except (ValueError, RecursionError) as error:
            return Bad(f"is not valid JSON ({getattr(error, 'msg', error)}). {_AS_LINES}")
        return record if isinstance(record, dict) else Bad(f"is not a JSON object. {_AS_LINES}")
