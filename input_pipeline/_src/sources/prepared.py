"""What `input-pipeline prepare` records about the files that it writes."""

import json

from ..base import ConfigError, DataError, Json
from ..formats import EMPTY_INDEX_BYTES
from ..storage import Storage, find_files, join_path

MANIFEST = "prepared.json"
MANIFEST_VERSION = 2
"""Only data with masks needs it. Other data is written as version 1, which every release reads."""
Manifest = dict[str, Json]


def manifest_of(paths: list[str], storage: Storage) -> Manifest | None:
    """Returns the manifest of these files, if `prepare` wrote them.

    It refuses a folder that lacks a part, and folders that were not prepared alike.
    """
    manifests = []
    for folder in sorted({path.rpartition("/")[0] for path in paths}):
        manifest = read_manifest(folder, storage)
        if manifest:
            _refuse_unfinished(folder, manifest["parts"], storage)
        manifests.append(manifest)
    both = f"{paths[0]} and {paths[-1]}"
    if len({manifest and manifest["tokenizer"] for manifest in manifests}) > 1:
        raise ConfigError(f"{both} were not prepared with one tokenizer. Make them two sources.")
    if len({bool(manifest and manifest.get("chats")) for manifest in manifests}) > 1:
        raise ConfigError(f"{both} are not both prepared chats. Make them two sources.")
    return manifests[0]


def read_manifest(folder: str, storage: Storage) -> Manifest | None:
    """Returns a folder's manifest, or None if it has none."""
    path = join_path(folder, MANIFEST)
    data = storage.read_if_there(path)
    if data is None:
        return None
    try:
        manifest = json.loads(data)
    except ValueError:
        manifest = None
    if not _is_well_formed(manifest):
        raise DataError(f"{path} is damaged. Prepare the data again.")
    if manifest["version"] > MANIFEST_VERSION:
        raise DataError(
            f"{path} has format version {manifest['version']}, which is newer than this release. "
            "Upgrade input_pipeline."
        )
    return manifest


def _is_well_formed(manifest: Json) -> bool:
    if not isinstance(manifest, dict) or not {"version", "parts", "tokenizer"} <= manifest.keys():
        return False
    return isinstance(manifest["version"], int)


def is_done(prefix: str, sizes: dict[str, int]) -> bool:
    """Tells from the sizes of a folder's files whether a part has been written.

    Its index is written last. A part with no documents has no .bin file.
    """
    index_bytes = sizes.get(f"{prefix}.idx")
    if index_bytes is None:
        return False
    return index_bytes <= EMPTY_INDEX_BYTES or f"{prefix}.bin" in sizes


def _refuse_unfinished(folder: str, parts: int, storage: Storage) -> None:
    sizes = find_files(storage, join_path(folder, "part-*"))
    prefixes = [join_path(folder, f"part-{part:05}") for part in range(parts)]
    missing = [prefix for prefix in prefixes if not is_done(prefix, sizes)]
    if not missing:
        return
    example = f"{missing[0]}.idx"
    if example in sizes:
        example = f"{missing[0]}.bin"
    raise DataError(
        f"{folder} holds {parts - len(missing)} of its {parts} parts: {example} is missing. "
        "Run the same `input-pipeline prepare` command again to finish it."
    )
