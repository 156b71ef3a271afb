"""The table of formats, and which files belong to which."""

import importlib
import re
import typing

from ..base import ConfigError
from ..config import FileType
from ..storage import file_name
from .data_file import DataFile


def _load(name: str) -> type[DataFile]:
    """A format is the one subclass of `DataFile` that the module of its name defines."""
    module = importlib.import_module(f"{__package__}.{name}")
    own = (
        each
        for each in vars(module).values()
        if isinstance(each, type) and each.__module__ == module.__name__
    )
    return next(each for each in own if issubclass(each, DataFile))


FORMATS = {
    name: _load(name) for name in (*typing.get_args(FileType), "dataset", "olmo", "mmap_npy")
}
_BY_ENDING = {ending: name for name, format in FORMATS.items() for ending in format.endings}
_STRAY = re.compile(
    r"""_(success|metadata|common_metadata|(started|committed)_\d+)|.*_\$folder\$|thumbs\.db|desktop\.ini
    |(readme|licen[cs]e|(md5|sha\d+)sums?|checksums?)(\.txt|\.rst)?|.*\.(crc|md5|sha\d+|md|idx|index)
    |.*(~|\.(bak|old|orig|swp|tmp|temp|part|partial|gstmp|crdownload|incomplete))
    |(dataset_infos?|dataset_dict|features|state|metadata|prepared)\.json""",
    re.VERBOSE,
)
UNREAD = re.compile(
    r"\.(md|zip|tgz|pkl|pickle|pt|npz|h5|hdf5|xlsx|xml|lance|ya?ml|log|model|py)(\.\w{2,4})?$"
)
"""The endings of formats that we know we do not read."""


def is_stray(path: str) -> bool:
    """Whether a relative path is hidden, or a marker, checksum, note, index, backup or draft beside the data."""
    parts = path.lower().split("/")
    hidden = any(part.startswith(".") or part in ("_temporary", "__macosx") for part in parts)
    return hidden or _STRAY.fullmatch(parts[-1]) is not None


def format_by_name(path: str) -> str | None:
    """By the last ending that we know, as in `a.jsonl.gz` or `a.tfrecord-00001-of-00008`."""
    endings = re.findall(r"\.array-record|\.[a-z_]+", file_name(path))
    return next((_BY_ENDING[ending] for ending in reversed(endings) if ending in _BY_ENDING), None)


def infer_format(paths: list[str], key: str) -> str:
    examples = {format_by_name(path): path for path in paths}
    if len(examples) > 1:
        found = ", ".join(f"{path} ({name or 'unknown'})" for name, path in examples.items())
        raise ConfigError(
            f"{key} matches files of several formats: {found}. Narrow the pattern, or set grain_file_type."
        )
    if None in examples and (ending := UNREAD.search(file_name(paths[0]))):
        raise ConfigError(
            f"{key}: {paths[0]} is a .{ending.group(1)} file, which is not read. Convert it to JSON Lines, "
            "or set grain_file_type if it holds one of the formats that are."
        )
    return next(iter(examples)) or "arrayrecord"
