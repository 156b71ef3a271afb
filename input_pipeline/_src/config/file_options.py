"""The keys of a source that say how its files are written, where their names cannot."""

from typing import NamedTuple

from ..base import ConfigError, Json

# Each spelling that is accepted, with the one that we use.
_COMPRESSIONS = {
    "none": "none",
    "gzip": "gzip",
    "gz": "gzip",
    "zlib": "zlib",
    "zstd": "zstd",
    "zst": "zstd",
    "xz": "xz",
    "bzip2": "bzip2",
    "bz2": "bzip2",
    "lz4": "lz4",
}
# The numbers are the constants of Python's `csv`, as a Hub card gives them. 0 to 2 are read alike.
_QUOTINGS = dict.fromkeys(("none", "false", "3"), "none")
_QUOTINGS |= dict.fromkeys(("minimal", "all", "nonnumeric", "true", "0", "1", "2"), "minimal")
_TAB_NAMES = ("tab", "\\t")  # YAML keeps the backslash, unless it is within double quotes.


class FileOptions(NamedTuple):
    """How a source's files are written. Each option is None unless the source sets it."""

    compression: str | None = None  # as in "gzip", or "none" whatever the names say
    delimiter: str | None = None  # of CSV: one character
    quoting: str | None = None  # of CSV: "minimal" or "none"
    field: str | None = None  # of JSON: the key that the records are under

    def given(self) -> dict[str, Json]:
        """Returns the options that are set."""
        return {name: value for name, value in self._asdict().items() if value is not None}

    def with_first(self, others: "FileOptions") -> "FileOptions":
        """Returns these options, with `others` in their place wherever those are set."""
        return self._replace(**others.given())

    def checked(self, owner: str) -> "FileOptions":
        """Returns these options in their one spelling. `owner` says who set them, for an error.

        >>> FileOptions(compression="ZLIB", delimiter="tab", quoting=3).checked("mixture.a")
        FileOptions(compression='zlib', delimiter='\\t', quoting='none', field=None)
        """

        def refusal(name: str, allowed: str) -> ConfigError:
            return ConfigError(
                f"{owner} sets {name}={getattr(self, name)!r}, but it must be {allowed}."
            )

        compression = _COMPRESSIONS.get(str(self.compression).lower())
        if compression is None:
            raise refusal("compression", "gzip, zlib, zstd, xz, bzip2, lz4 or none")
        quoting = _QUOTINGS.get(str(self.quoting).lower().removeprefix("quote_"))
        if quoting is None:
            raise refusal("quoting", "minimal or none")
        delimiter = self.delimiter
        if delimiter in _TAB_NAMES:
            delimiter = "\t"
        if delimiter is not None and not _can_delimit(delimiter):
            raise refusal("delimiter", "one character in quotes, or tab")
        if not isinstance(self.field, str | None):
            raise refusal("field", "the name of a key")
        spelt = {
            "compression": compression,
            "delimiter": delimiter,
            "quoting": quoting,
            "field": self.field,
        }
        return FileOptions(**{name: spelt[name] for name in self.given()})


def _can_delimit(value: object) -> bool:
    """Tells whether a value is one character that has no other meaning in CSV."""
    return isinstance(value, str) and len(value) == 1 and value not in '"\r\n'
