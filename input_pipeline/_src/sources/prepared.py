"""What `input-pipeline prepare` records about the files that it writes."""

import json

from ..base import ConfigError, DataError, Json
from ..formats import EMPTY_INDEX_BYTES
from ..storage import Storage, find_files, join_path

MANIFEST = "prepared.json"
MANIFEST_VERSION = 2  # Only data with masks needs it. Other data is written as version 1, which every release reads.
Manifest = dict[str, Json]


def manifest_of(paths: list[str], storage: Storage) -> Manifest | None:
    """That of these files, if `prepare` wrote them. Refuses a folder that lacks a part."""
    manifests = []
    for folder in sorted({path.rpartition("/")[0] for path in paths}):
        manifests.append(manifest := read_manifest(folder, storage))
        if manifest:
            _check_whole(
                folder, manifest["parts"], find_files(storage, join_path(folder, "part-*"))
            )
    if len({manifest and manifest["tokenizer"] for manifest in manifests}) > 1:
        raise ConfigError(
            f"{paths[0]} and {paths[-1]} were not prepared with one tokenizer. Make them two sources."
        )
    if len({bool(manifest and manifest.get("chats")) for manifest in manifests}) > 1:
        raise ConfigError(
            f"{paths[0]} and {paths[-1]} are not both prepared chats. Make them two sources."
        )
    return manifests[0]


def is_done(prefix: str, sizes: dict[str, int]) -> bool:
    """A part's index is written last. A part with no documents has no .bin file."""
    index = sizes.get(f"{prefix}.idx")
    return index is not None and (index <= EMPTY_INDEX_BYTES or f"{prefix}.bin" in sizes)


def _check_whole(folder: str, parts: int, sizes: dict[str, int]) -> None:
    prefixes = (join_path(folder, f"part-{part:05}") for part in range(parts))
    if missing := [prefix for prefix in prefixes if not is_done(prefix, sizes)]:
        ending = ".bin" if f"{missing[0]}.idx" in sizes else ".idx"
        raise DataError(
            f"{folder} holds {parts - len(missing)} of its {parts} parts: {missing[0]}{ending} is missing. "
            "Run the same `input-pipeline prepare` command again to finish it."
        )


def read_manifest(folder: str, storage: Storage) -> Manifest | None:
    path = join_path(folder, MANIFEST)
    if (data := storage.read_if_there(path)) is None:
        return None
    try:
        manifest = json.loads(data)
        version, _, _ = manifest["version"] + 0, manifest["parts"], manifest["tokenizer"]
    except (ValueError, KeyError, TypeError):
        raise DataError(f"{path} is damaged. Prepare the data again.") from None
    if version > MANIFEST_VERSION:
        raise DataError(
            f"{path} has format version {version}, which is newer than this release. Upgrade input_pipeline."
        )
    return manifest
