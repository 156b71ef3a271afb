"""Begins and finishes the folder of one source. Any number of jobs may do each at once."""

import json
from collections.abc import Iterable, Mapping, Sequence

from ..base import ConfigError, DataError, Json, order
from ..sources import (
    COUNTS_ENDING,
    MANIFEST,
    MANIFEST_VERSION,
    TOTALS,
    Counts,
    Manifest,
    missing_file,
    part_prefix,
    read_manifest,
)
from ..storage import find_files, join_path
from .preparation import USER_FILES, Preparation, refuse_bad_records
from .writing import remove_drafts, write_small_file

_ANOTHER_FOLDER = "Give --output an empty folder."


def begin(preparation: Preparation) -> set[int]:
    """Writes or checks the manifest, and returns the parts that are done."""
    folder = preparation.folder
    # A job writes the manifest first. So if this listing has any of its files, that is there too.
    sizes = find_files(preparation.storage, join_path(folder, "*"))
    stored = read_manifest(folder, preparation.storage)
    holds_only_a_manifest = stored is not None and len(sizes) <= 1  # Its job made no part.
    if stored and _fingerprint(stored) == _fingerprint(preparation.manifest):
        changed = _changed_user_file(stored, preparation.manifest)
        if not changed:
            return _done_among(sizes, preparation)
        if not holds_only_a_manifest:
            raise ConfigError(
                f"{changed}, which your code reads, was changed, added or removed since the data "
                f"in {folder} was prepared. {_ANOTHER_FOLDER}"
            )

    if stored and stored["version"] < MANIFEST_VERSION:
        raise ConfigError(
            f"{folder} already holds data that an earlier release prepared. If that is finished, "
            f"train on it as it is. To prepare it anew: {_ANOTHER_FOLDER.lower()}"
        )
    if sizes and not holds_only_a_manifest:
        raise ConfigError(
            f"{folder} already holds other files, or data prepared from another source, "
            f"tokenizer, code or columns. {_ANOTHER_FOLDER}"
        )
    content = json.dumps(preparation.manifest, indent=2).encode()
    write_small_file(preparation.storage, join_path(folder, MANIFEST), content)
    return set()


def refuse_edited_files(preparation: Preparation, done: Iterable[int]) -> None:
    """Raises if a local file of these parts was written to after the preparing began.

    The manifest has checksums of objects on GCS, but only a few samples of local files.
    """
    storage = preparation.storage
    files = preparation.source.listing.files
    paths = {files[piece.file].path for part in done for piece in preparation.parts[part].pieces}
    local_paths = sorted(paths & storage.stamps.keys())
    if not local_paths:
        return
    manifest = join_path(preparation.folder, MANIFEST)
    began = storage.ask(manifest, lambda: storage.filesystem(manifest).modified(manifest))
    for path in local_paths:
        if storage.stamps[path].modified_ns / 1e9 > began.timestamp():
            raise ConfigError(
                f"{path} was written to after it was prepared into {preparation.folder}. "
                f"{_ANOTHER_FOLDER} If it was only copied, copy it with its time, as `cp -p` does."
            )


def check_manifest(preparation: Preparation) -> None:
    """Raises unless this machine sees the manifest that `begin` wrote."""
    stored = read_manifest(preparation.folder, preparation.storage)
    if stored is None:
        raise ConfigError(
            f"This machine does not see {join_path(preparation.folder, MANIFEST)}. "
            "Give --output a bucket, or a folder that all machines share."
        )
    if not _is_same_data(stored, preparation.manifest):
        raise _used_by_another(preparation)


def done_parts(preparation: Preparation) -> set[int]:
    sizes = find_files(preparation.storage, join_path(preparation.folder, "part-*"))
    return _done_among(sizes, preparation)


def is_done(preparation: Preparation, part: int) -> bool:
    prefix = part_prefix(preparation.folder, part)
    if preparation.storage.read_if_there(prefix + COUNTS_ENDING) is None:
        return False
    sizes = find_files(preparation.storage, f"{prefix}.*")
    return missing_file(prefix, sizes, preparation.manifest) is None


def receipt_of(preparation: Preparation, counts: Counts, sizes: Mapping[str, int]) -> Json:
    """Returns what a part's counts file holds. `sizes` are those of its files, by their endings."""
    return {"manifest": _fingerprint(preparation.manifest), "sizes": sizes, **counts.to_json()}


def read_counts(preparation: Preparation, parts: Iterable[int]) -> Counts:
    """Totals the counts of parts that are done, and checks each against its files."""
    parts = sorted(parts)
    if not parts:
        return Counts()
    storage = preparation.storage
    sizes = find_files(storage, join_path(preparation.folder, "part-*"))
    return Counts.total(
        storage.pools.listers.map(lambda part: _counts_of(preparation, part, sizes), parts)
    )


def check_bad_records(preparations: Sequence[Preparation], counts: Sequence[Counts]) -> None:
    """Applies `max_bad_records` as a run does: to all of training, and to all of evaluation."""
    for is_training in (True, False):
        total = Counts.total(
            own
            for preparation, own in zip(preparations, counts, strict=True)
            if preparation.source.settings.is_training == is_training
        )
        refuse_bad_records(total, preparations[0].max_bad_records)


def write_totals(preparation: Preparation, counts: Counts) -> None:
    """Marks the folder as finished, so that a run may read it."""
    content = json.dumps(counts.to_json()).encode()
    write_small_file(preparation.storage, join_path(preparation.folder, TOTALS), content)
    remove_drafts(preparation.folder)


def _done_among(sizes: Mapping[str, int], preparation: Preparation) -> set[int]:
    return {
        part
        for part in range(len(preparation.parts))
        if not missing_file(part_prefix(preparation.folder, part), sizes, preparation.manifest)
    }


def _counts_of(preparation: Preparation, part: int, sizes: Mapping[str, int]) -> Counts:
    prefix = part_prefix(preparation.folder, part)
    path = prefix + COUNTS_ENDING
    redo = f"Remove {path}, and run the same command again."
    try:
        receipt = json.loads(preparation.storage.read_if_there(path) or b"")
        counts = Counts.from_json(receipt)
        written_sizes = dict(receipt["sizes"])
        fingerprint = receipt["manifest"]
    except (KeyError, TypeError, ValueError):
        raise DataError(f"The counts of {prefix} are damaged. {redo}") from None
    if fingerprint != _fingerprint(preparation.manifest):
        raise _used_by_another(preparation)
    for ending, size in written_sizes.items():
        if sizes.get(prefix + ending) != size:
            raise DataError(f"{prefix}{ending} has not the {size:,} bytes it was given. {redo}")
    return counts


def _used_by_another(preparation: Preparation) -> ConfigError:
    return ConfigError(
        f"Another job prepares other data, or with other keys, in {preparation.folder}. "
        "Give all jobs the same command, and an empty folder."
    )


def _is_same_data(stored: Manifest, ours: Manifest) -> bool:
    return _fingerprint(stored) == _fingerprint(ours) and not _changed_user_file(stored, ours)


def _changed_user_file(stored: Manifest, ours: Manifest) -> str | None:
    """Names a file whose content only one of two jobs has read. Their paths may differ."""
    before = stored.get(USER_FILES, {})
    now = ours.get(USER_FILES, {})
    shared = set(before.values()) & set(now.values())
    for path, content in [*now.items(), *before.items()]:
        if content not in shared:
            return path
    return None


def _fingerprint(manifest: Manifest) -> str:
    """Hashes all but the name of the tokenizer's file, and the user's files."""
    content = manifest | {"tokenizer_name": ""}
    content.pop(USER_FILES, None)
    return order.fingerprint(json.dumps(content, sort_keys=True))
