"""The table of formats, and which files belong to which."""

import re

from input_pipeline.errors import ConfigError
from input_pipeline.sources.arrayrecord import ArrayRecord
from input_pipeline.sources.delimited import Csv, Tsv
from input_pipeline.sources.lines import JsonLines, Text
from input_pipeline.sources.map_dataset import MapDataset
from input_pipeline.sources.megatron import Megatron
from input_pipeline.sources.npy import Npy
from input_pipeline.sources.reader import Reader
from input_pipeline.sources.storage import file_name
from input_pipeline.sources.tables import Arrow, Parquet
from input_pipeline.sources.tfrecord import TFRecord

READERS: dict[str, type[Reader]] = {
    "arrayrecord": ArrayRecord,
    "tfrecord": TFRecord,
    "parquet": Parquet,
    "arrow": Arrow,
    "jsonl": JsonLines,
    "csv": Csv,
    "tsv": Tsv,
    "text": Text,
    "mmap": Megatron,
    "npy": Npy,
    "dataset": MapDataset,
}

_BY_ENDING = {ending: name for name, reader in READERS.items() for ending in reader.endings}
_STRAY = re.compile(
    r"""_(success|metadata|common_metadata|(started|committed)_\d+)|.*_\$folder\$|thumbs\.db|desktop\.ini
    |(readme|licen[cs]e|(md5|sha\d+)sums?|checksums?)(\.txt|\.rst)?|.*\.(crc|md5|sha\d+|md|idx|index)
    |.*(~|\.(bak|old|orig|swp|tmp|temp|part|partial|gstmp|crdownload|incomplete))
    |(dataset_infos?|dataset_dict|features|state|metadata|prepared)\.json""",
    re.VERBOSE,
)
UNREAD = re.compile(r"\.(md|zip|tar|tgz|pkl|pickle|pt|npz|h5|hdf5|xlsx|xml|lance|ya?ml|log|model|py)(\.\w{2,4})?$")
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
