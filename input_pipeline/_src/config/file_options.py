"""The keys of a source that say how its files are written, where their names cannot."""

from typing import NamedTuple


class FileOptions(NamedTuple):
    """Each is None unless the source sets it."""

    compression: str | None = None
    delimiter: str | None = None
    quoting: str | None = None
    field: str | None = None
