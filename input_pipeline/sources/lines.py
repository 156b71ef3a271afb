"""Plain text with one document a line, and JSON Lines."""

import codecs
import itertools
import json
from typing import Any, ClassVar

from input_pipeline.errors import DataError
from input_pipeline.sources.framed import Buffer, Framed
from input_pipeline.sources.inflate import refuse_compressed
from input_pipeline.sources.reader import MAX_RECORD_BYTES, TOO_LARGE, Bad, Options

_COUNT_LINES_BYTES = 16 << 20
_AS_LINES = "JSON Lines has one object on each line; `jq -c '.[]'` converts an array"


class Text(Framed):
    endings: ClassVar[tuple[str, ...]] = (".txt", ".text")

    def _first_start(self, buffer: Buffer, stop: int) -> int:
        return buffer.data.find(b"\n", 0, stop - 1) + 1 or stop

    def _scan(self, buffer: Buffer, start: int, stop: int) -> tuple[list[int], list[Any], int]:
        if start >= stop:
            return [], [], stop
        self._check(buffer.data[:4096], buffer.offset == 0)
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
        """Refuses a file that is not UTF-8 text as a whole, which skipping bad records must not hide."""
        wide = first and sample.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        if wide or (b"\0\0\0\0" not in sample and sample.count(0) > len(sample) / 3):
            raise DataError(f"{self.file.path} is UTF-16 or UTF-32. Save it as UTF-8.")
        if first:
            refuse_compressed(self.file.path, sample)

    @classmethod
    def decode(cls, items: list[Any], options: Options) -> list[Any]:
        lines = (item.removeprefix(codecs.BOM_UTF8).rstrip(b"\r") for item in items)
        return [cls._parse(line) if line and not line.isspace() else None for line in lines]

    @staticmethod
    def _parse(line: bytes) -> dict[str, Any] | Bad:
        return {"text": line}

    def where(self, number: int) -> str:
        if self.file.streams:
            return f"line {number + 1}"
        if number > _COUNT_LINES_BYTES:
            return f"the line at byte {number}"
        return "line " + str(self._read(0, number).count(b"\n") + 1)


class JsonLines(Text):
    endings = (".jsonl", ".json", ".ndjson")

    def _check(self, sample: bytes, first: bool) -> None:
        super()._check(sample, first)
        if first and sample.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"["):
            raise DataError(f"{self.file.path} holds a JSON array. {_AS_LINES}.")

    @staticmethod
    def _parse(line: bytes) -> dict[str, Any] | Bad:
        try:
            record = json.loads(line.decode())
        except UnicodeDecodeError:
            return Bad("is not UTF-8")
        except (ValueError, RecursionError) as error:
            return Bad(f"is not valid JSON ({getattr(error, 'msg', error)}). {_AS_LINES}")
        return record if isinstance(record, dict) else Bad(f"is not a JSON object. {_AS_LINES}")
