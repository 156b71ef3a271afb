"""The class of each format, and which files belong to which.

The formats' names are listed in `FileType` in config/keys.py. Each has a module of that name here.
"""

import importlib
import re
import typing

from ..base import ConfigError
from ..config import FileType
from ..storage import file_name
from .data_file import DataFile

_DEFAULT_FORMAT = "arrayrecord"  # as in MaxText
_STRAY = re.compile(
    r"""
    _(success|metadata|common_metadata|(started|committed)_\d+)  # the markers of Spark and Hadoop
    |.*_\$folder\$|thumbs\.db|desktop\.ini
    |(readme|licen[cs]e|(md5|sha\d+)sums?|checksums?)(\.txt|\.rst)?
    |.*\.(crc|md5|sha\d+|md|idx|index)
    |.*(~|\.(bak|old|orig|swp|tmp|temp|part|partial|gstmp|crdownload|incomplete))
    |(dataset_infos?|dataset_dict|features|state|metadata|prepared)\.json
    """,
    re.VERBOSE,
)
_STRAY_FOLDERS = ("_temporary", "__macosx")

UNREAD = re.compile(
    r"\.(md|zip|tgz|pkl|pickle|pt|npz|h5|hdf5|xlsx|xml|lance|ya?ml|log|model|py)(\.\w{2,4})?$"
)
"""The endings of formats that we know we do not read."""

FORMATS: dict[str, type[DataFile]] = {}
"""The class that reads each format, by the name that `Listing.format` and a state have for it."""

_BY_ENDING: dict[str, str] = {}


def register_format(name: str, file_class: type[DataFile]) -> None:
    """Adds a format to the table. A preset does this for its own, when it is imported."""
    FORMATS[name] = file_class
    for ending in file_class.endings:
        _BY_ENDING[ending] = name


def _class_in_module(name: str) -> type[DataFile]:
    """Returns the one subclass of `DataFile` that this folder's module of that name defines."""
    module = importlib.import_module(f"{__package__}.{name}")
    for value in vars(module).values():
        is_own_class = isinstance(value, type) and value.__module__ == module.__name__
        if is_own_class and issubclass(value, DataFile):
            return value
    raise ImportError(f"{module.__name__} defines no subclass of DataFile.")


for _name in (*typing.get_args(FileType), "dataset"):
    register_format(_name, _class_in_module(_name))


def is_stray(path: str) -> bool:
    """Tells whether a relative path is hidden, or a marker, checksum, note, index or backup."""
    parts = path.lower().split("/")
    is_hidden = any(part.startswith(".") or part in _STRAY_FOLDERS for part in parts)
    return is_hidden or _STRAY.fullmatch(parts[-1]) is not None


def format_by_name(path: str) -> str | None:
    """Returns the format of the last ending that we know in a file's name, if there is one.

    >>> format_by_name("a.jsonl.gz"), format_by_name("a.tfrecord-00001-of-00008")
    ('jsonl', 'tfrecord')
    """
    endings = re.findall(r"\.array-record|\.[a-z_]+", file_name(path))
    for ending in reversed(endings):
        if ending in _BY_ENDING:
            return _BY_ENDING[ending]
    return None


def infer_format(paths: list[str], key: str) -> str:
    """Returns the one format that the files' names show. `key` is the one that matched them."""
    examples = {format_by_name(path): path for path in paths}
    if len(examples) > 1:
        found = ", ".join(f"{path} ({name or 'unknown'})" for name, path in examples.items())
        raise ConfigError(
            f"{key} matches files of several formats: {found}. Narrow the pattern. If they do "
            "have one format, name it in a source's `format`."
        )
    [name] = examples
    if name:
        return name
    unread = UNREAD.search(file_name(paths[0]))
    if unread:
        raise ConfigError(
            f"{key}: {paths[0]} is a .{unread.group(1)} file, which is not read. Convert it to "
            "JSON Lines, or set grain_file_type if it holds one of the formats that are."
        )
    return _DEFAULT_FORMAT
