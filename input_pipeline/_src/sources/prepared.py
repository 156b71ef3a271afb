"""The files that `input-pipeline prepare` writes, and how a source finds them.

A folder holds one source:

    prepared.json           the manifest: how the data is made. It is written first.
    part-00000.bin, .idx    a part's tokens, as Megatron stores them
    part-00000.columns      each document's origin and columns
    part-00000.counts.json  the part's counts. It is written last, so it marks the part as done.
    prepared.counts.json    the counts of all parts. It marks the folder as finished.

Formats 1 and 2 have only the manifest and the tokens. Format 2 added chats.
"""

import json
import re
from collections.abc import Callable, Mapping

from ..base import ConfigError, DataError, Json
from ..formats import COLUMNS_ENDING, EMPTY_INDEX_BYTES, PREPARED, FileInfo, PartDetails
from ..storage import Storage, find_files, join_path
from .prepared_counts import Counts

MANIFEST = "prepared.json"
MANIFEST_VERSION = 3
COUNTS_ENDING = ".counts.json"
TOTALS = f"prepared{COUNTS_ENDING}"
PREPARED_CONFIG = "config.yml"
EVALUATION_FOLDER = "eval.sets"
"""It has a folder for each evaluation set. No source's folder has a dot in its name."""
Manifest = dict[str, Json]

_FIRST_WITH_COLUMNS = 3  # the version
_SIDE_FILE = re.compile(r"(part-\d{5,}|prepared)\.(columns|counts\.json)")
_FINISH_IT = "Run the same `input-pipeline prepare` command again to finish it."

# What all the folders of one source must have in common, by the words of the error.
_MUST_BE_ALIKE: dict[str, Callable[[Manifest], object]] = {
    "were not prepared with one tokenizer": lambda each: each["tokenizer"],
    "are not both prepared chats": lambda each: bool(each.get("chats")),
    "are not both prepared pairs": lambda each: bool(each.get("pairs")),
    "were not prepared with one add_bos": lambda each: _special_token(each, "add_bos"),
    "were not prepared with one add_eos": lambda each: _special_token(each, "add_eos"),
    "were not both prepared with long_records=whole_turns": lambda each: bool(each.get("marks")),
}


def part_prefix(folder: str, part: int) -> str:
    """Returns the path of a part's files, without their endings."""
    return join_path(folder, f"part-{part:05}")


def without_side_files(open_parts: Mapping[str, str]) -> dict[str, str]:
    """Leaves out of a pattern's matches what `prepare` wrote beside the source's tokens.

    `open_parts` has the part of each path that the pattern leaves open. So the evaluation sets are
    left out too, unless the pattern names their folder.
    """
    has_manifest = any(path.rpartition("/")[2] == MANIFEST for path in open_parts)

    def is_side_file(open_part: str) -> bool:
        *folders, name = open_part.split("/")
        is_config = has_manifest and name == PREPARED_CONFIG
        return is_config or EVALUATION_FOLDER in folders or bool(_SIDE_FILE.fullmatch(name))

    return {path: part for path, part in open_parts.items() if not is_side_file(part)}


def manifest_of(paths: list[str], storage: Storage) -> Manifest | None:
    """Returns one manifest for all these files, if `prepare` wrote them.

    It has the folders' totals under `counts`, if they store any. It refuses a folder that is not
    finished, and folders that were not prepared alike.
    """
    folders = sorted({path.rpartition("/")[0] for path in paths})
    found = {folder: _finished_manifest(folder, storage) for folder in folders}
    manifests = {folder: manifest for folder, manifest in found.items() if manifest}
    if not manifests:
        return None
    first = next(iter(manifests))
    for folder in folders:
        if folder not in manifests:
            raise ConfigError(
                f"{first} is prepared data, and {folder} is not. Make them two sources."
            )
        for problem, value_of in _MUST_BE_ALIKE.items():
            if value_of(manifests[folder]) != value_of(manifests[first]):
                raise ConfigError(f"{first} and {folder} {problem}. Make them two sources.")
    return _merged(list(manifests.values()))


def has_columns(manifest: Manifest) -> bool:
    """Whether the data has `.columns` files and counts."""
    return manifest["version"] >= _FIRST_WITH_COLUMNS


def as_prepared(manifest: Manifest, files: list[FileInfo]) -> tuple[str, list[FileInfo]]:
    """Returns the format that reads prepared `.bin` files, and the files as it needs them."""
    if not has_columns(manifest):
        return "mmap", files
    details = PartDetails(
        columns=[*manifest["columns"], *manifest["extra_columns"]],
        has_marks=manifest["marks"],
        are_text=manifest["columns_are_text"],
    )
    return PREPARED, [file._replace(details=list(details)) for file in files]


def read_manifest(folder: str, storage: Storage) -> Manifest | None:
    """Returns a folder's manifest, or None if it has none."""
    path = join_path(folder, MANIFEST)
    data = storage.read_if_there(path)
    if data is None:
        return None
    damaged = DataError(f"{path} is damaged. Prepare the data again.")
    try:
        manifest = json.loads(data)
    except ValueError:
        raise damaged from None
    if not isinstance(manifest, dict) or not isinstance(manifest.get("version"), int):
        raise damaged
    if manifest["version"] > MANIFEST_VERSION:
        raise DataError(
            f"{path} has format version {manifest['version']}, which is newer than this release. "
            "Upgrade input_pipeline."
        )
    required = {"parts", "tokenizer"}
    if has_columns(manifest):
        required |= {"columns", "extra_columns", "columns_are_text", "marks", "applied"}
    if not required <= manifest.keys():
        raise damaged
    return manifest


def missing_file(prefix: str, sizes: Mapping[str, int], manifest: Manifest) -> str | None:
    """Returns a file that a part lacks, or None if it is done. `sizes` has the folder's files.

    A part with no documents has no `.bin` file.
    """
    endings = [".idx"]
    if sizes.get(f"{prefix}.idx", 0) > EMPTY_INDEX_BYTES:
        endings.append(".bin")
    if has_columns(manifest):
        endings += [COLUMNS_ENDING, COUNTS_ENDING]
    return next((prefix + ending for ending in endings if prefix + ending not in sizes), None)


def _finished_manifest(folder: str, storage: Storage) -> Manifest | None:
    """Returns a folder's manifest with its totals. Raises unless the folder is finished."""
    manifest = read_manifest(folder, storage)
    if manifest is None:
        return None
    parts = manifest["parts"]
    sizes = find_files(storage, join_path(folder, "part-*"))
    by_part = [missing_file(part_prefix(folder, part), sizes, manifest) for part in range(parts)]
    missing = [path for path in by_part if path]
    if missing:
        raise DataError(
            f"{folder} holds {parts - len(missing)} of its {parts} parts: {missing[0]} is missing. "
            f"{_FINISH_IT}"
        )
    if not has_columns(manifest):
        return manifest
    return manifest | {"counts": _read_totals(folder, storage).to_json()}


def _read_totals(folder: str, storage: Storage) -> Counts:
    path = join_path(folder, TOTALS)
    data = storage.read_if_there(path)
    if data is None:
        raise DataError(f"{folder} is not finished: {path} is missing. {_FINISH_IT}")
    try:
        return Counts.from_json(json.loads(data))
    except (KeyError, TypeError, ValueError):
        raise DataError(f"{path} is damaged. {_FINISH_IT}") from None


def _special_token(manifest: Manifest, key: str) -> bool | None:
    """Returns `add_bos` or `add_eos`, or None for ids and chats, which do not depend on them."""
    if not manifest["tokenizer"] or manifest.get("chats"):
        return None
    return manifest.get(key)


def _merged(manifests: list[Manifest]) -> Manifest:
    """Describes the folders of one source together. It has the columns that all of them have."""
    first = manifests[0]
    if not all(map(has_columns, manifests)):
        return next(each for each in manifests if not has_columns(each))

    def shared(key: str) -> list[str]:
        return [name for name in first[key] if all(name in each[key] for each in manifests)]

    columns = shared("columns")
    if columns and len({each["columns_are_text"] for each in manifests}) > 1:
        columns = []  # A filter would compare their numbers in two ways.
    counts = Counts.total(Counts.from_json(each["counts"]) for each in manifests)
    return first | {
        "columns": columns,
        "extra_columns": shared("extra_columns"),
        "applied": sorted({step for each in manifests for step in each["applied"]}),
        "counts": counts.to_json(),
    }
