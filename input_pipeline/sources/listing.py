"""Finds a source's files. One reader does this, and the other hosts get its result."""

import json
import os
import re
from typing import Any, NamedTuple

from input_pipeline import order, threads
from input_pipeline.config.datasets import SourceSpec
from input_pipeline.errors import ConfigError, DataError, log, redact
from input_pipeline.sources import formats, hub, tfds
from input_pipeline.sources.reader import File, Indexed, Options
from input_pipeline.sources.storage import Storage, is_remote, join, local_path

MANIFEST = "prepared.json"
MANIFEST_VERSION = 1
_FEW_FILES = 256
_SAMPLED_FILES = 2
_MAY_HOLD_NOTHING = {"arrayrecord": 128 << 10}  # the largest file with no records, where it is over 4 KiB


class Listing(NamedTuple):
    format: str
    files: list[File]
    revision: str = ""  # of a Hub data set
    manifest: dict[str, Any] | None = None  # of prepared data
    sample: str = ""  # a fingerprint of how a few files begin, since names and sizes may be alike; "" if not taken

    @classmethod
    def from_json(cls, value: list[Any]) -> "Listing":
        return cls(value[0], [File(*file) for file in value[1]], *value[2:])

    def fingerprint(self) -> str:
        """Stays the same when the files move to another folder or bucket."""
        folder = len(os.path.commonprefix([file.path for file in self.files]).rpartition("/")[0])
        return order.fingerprint([(f.path[folder:], f.size, f.sliced and [f.first, f.records]) for f in self.files])


def list_source(spec: SourceSpec, options: Options, count: bool, revision: str) -> Listing:
    """With `count`, opens every file of a format that knows how many records it has."""
    listing = _find(spec, options.storage, revision)
    reader = formats.READERS[listing.format]
    for file in listing.files:
        if not file.size and spec.dataset is None:
            if not reader.may_be_empty:
                raise DataError(f"{file.path} is empty: it has 0 bytes. Copy it again, or leave it out of {spec.key}.")
            log.warning("%s is empty.", redact(file.path))

    def describe(file: File) -> File:
        file = file._replace(generation=options.storage.generations.get(file.path, ""))
        described = reader.describe(file, options, len(listing.files) <= _FEW_FILES)
        if file.sliced:
            return described._replace(load=max(1, described.load * file.load // file.size), records=file.records)
        if count and described.records < 0 and (records := reader(described, options).count()) is not None:
            return described._replace(records=records)
        return described

    files = threads.requests.map(describe, [file for file in listing.files if file.size or spec.dataset is not None])
    if not any(_has_records(file, listing.format, options) for file in files):
        raise DataError(f"The source {spec.name!r} has no records. Remove it, or point {spec.key} at other files.")
    if spec.dataset is not None or not (spec.weight.at(0) if spec.weight else spec.repetitions):
        return listing._replace(files=files)  # A source that is not needed yet is not read.
    spread = files[:: -(-len(files) // _SAMPLED_FILES)]
    heads = threads.requests.map(lambda file: options.storage.read(file.path, 0, min(file.size, 4096)).hex(), spread)
    return listing._replace(files=files, sample=order.fingerprint(heads)[:8])


def _has_records(file: File, name: str, options: Options) -> bool:
    if file.records >= 0:
        return file.records > 0
    if file.size > _MAY_HOLD_NOTHING.get(name, 4096):
        return True
    reader = formats.READERS[name](file, options)
    if isinstance(reader, Indexed):
        return reader.count() > 0
    blocks = reader.stream(0, 1, 1 << 16, None, 0) if file.streams else [reader.block(0, 1)]
    return any(not isinstance(item, bytes) or item.strip() for block in blocks for item in block.items)


def _find(spec: SourceSpec, storage: Storage, revision: str) -> Listing:
    if spec.dataset is not None:
        return Listing("dataset", [File(f"the grain.MapDataset of {spec.name}", 0)])
    if spec.dataset_type == "tfds":
        return Listing(*tfds.find(spec, storage))
    if spec.dataset_type == "hf":
        sizes, revision = hub.find(spec, storage, revision)
    else:
        sizes = {path: size for pattern in spec.paths for path, size in sorted(_match(pattern, spec, storage).items())}
    name = spec.format or formats.infer_format(list(sizes), spec.key)
    manifest = _manifest(list(sizes), storage) if name == "mmap" else None
    return Listing(name, [File(path, size) for path, size in sizes.items()], revision, manifest)


def _match(pattern: str, spec: SourceSpec, storage: Storage) -> dict[str, int]:
    found = storage.find(pattern) or storage.find(f"{pattern}.bin")  # Megatron's data goes by its prefix.
    # Only the part of a path that the pattern leaves open can make it a stray.
    absolute = pattern.rstrip("/") if is_remote(pattern) else os.path.abspath(local_path(pattern))
    fixed = re.match(r"[^*?[]*/", f"{absolute}/")
    depth = fixed.group().count("/") if fixed else 0
    inner = {path: "/".join(path.split("/")[min(depth, path.count("/")) :]) for path in found}
    named = len(found) == 1 and absolute in found and not absolute.endswith(".idx")
    data = {path: size for path, size in found.items() if named or not formats.is_stray(inner[path])}
    if not data:
        stray = f", only {next(iter(found))}" if found else ""
        raise ConfigError(
            f"{spec.key}={pattern!r} matches no data file{stray}. Check the path; a pattern may have *, ? and [0-3]. "
            "Several go in a list, as in [a.jsonl, b.jsonl]."
        )
    if ignored := [path for path in found if path not in data and not path.endswith((".idx", MANIFEST))]:
        log.warning(
            "%s: leaving out %d files that are not data, such as %s", spec.key, len(ignored), redact(ignored[0])
        )
    return data


def _manifest(paths: list[str], storage: Storage) -> dict[str, Any] | None:
    """What `input-pipeline prepare` recorded about these files, if it wrote them."""
    manifests = []
    for folder in sorted({path.rpartition("/")[0] for path in paths}):
        names = [path for path in paths if path.rpartition("/")[0] == folder]
        manifests.append(manifest := read_manifest(folder, storage))
        if manifest and (found := len(storage.find(join(folder, "part-*.idx")))) != manifest["parts"]:
            raise DataError(
                f"{folder} holds {found} of its {manifest['parts']} parts, such as {names[0]}. "
                "Run the same `input-pipeline prepare` command again to finish it."
            )
    if len({manifest and manifest["tokenizer"] for manifest in manifests}) > 1:
        raise ConfigError(f"{paths[0]} and {paths[-1]} were not prepared with one tokenizer. Make them two sources.")
    return manifests[0]


def read_manifest(folder: str, storage: Storage) -> dict[str, Any] | None:
    path = join(folder, MANIFEST)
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
