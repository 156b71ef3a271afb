"""Which of the files that a source's paths match are its data."""

import collections
import functools
import itertools
import os
import re

import braceexpand

from ..base import ConfigError, DataError, log, redact
from ..config import SourceSpec
from ..storage import Storage, file_name, find_files, is_remote, is_web, local_path
from .mmap import EMPTY_INDEX_BYTES, index_path
from .prepared import MANIFEST
from .registry import UNREAD, format_by_name, is_stray

_MOST_EXPANSIONS = 100_000


def match(spec: SourceSpec, storage: Storage) -> dict[str, int]:
    """The sizes of the files, in the order of the source's paths and then of their names."""
    sizes: dict[str, int] = {}
    for path in spec.paths:
        patterns = _expand(path, spec, storage)
        found = storage.pools.requests.map(lambda pattern: _match(pattern, spec, storage), patterns)
        sizes |= sorted(item for each in found for item in each.items())
    _warn_of_missing_shards(sizes, spec)
    return sizes


def _expand(path: str, spec: SourceSpec, storage: Storage) -> list[str]:
    """Braces, as in `part-{00..09}.jsonl`, unless they are part of a name."""
    if "{" not in path or (not is_web(path) and find_files(storage, path)):
        return [path]
    try:
        patterns = list(itertools.islice(braceexpand.braceexpand(path, escape=False), _MOST_EXPANSIONS + 1))
    except ValueError:  # The braces are not balanced.
        return [path]
    if len(patterns) > _MOST_EXPANSIONS:
        raise ConfigError(f"The braces in {spec.key} give over the limit of {_MOST_EXPANSIONS:,} names. Use * instead.")
    return patterns


def _match(pattern: str, spec: SourceSpec, storage: Storage) -> dict[str, int]:
    found = find_files(storage, pattern) or find_files(storage, f"{pattern}.bin")  # Megatron's data goes by its prefix.
    # Only the part of a path that the pattern leaves open can make it a stray.
    absolute = pattern.rstrip("/") if is_remote(pattern) else os.path.abspath(local_path(pattern))
    fixed = re.match(r"[^*?[]*/", f"{absolute}/")
    depth = fixed.group().count("/") if fixed else 0
    inner = {path: "/".join(path.split("/")[min(depth, path.count("/")) :]) for path in found}
    named = len(found) == 1 and absolute in found and not absolute.endswith(".idx")
    data = {path: size for path, size in found.items() if named or not is_stray(inner[path])}
    if not data:
        stray = f", only {next(iter(found))}" if found else ""
        raise ConfigError(
            f"{spec.key}={pattern!r} matches no data file{stray}. Check the path; a pattern may have *, ?, [0-3] and "
            "{00..09}. Several go in a list, as in [a.jsonl, b.jsonl]."
        )
    if ignored := [path for path in found if path not in data and not path.endswith((".idx", MANIFEST))]:
        _warn_of(ignored, "that are not data", spec)
    indices = {index_path(path) for path in data if path.lower().endswith(".bin")} & found.keys()
    if indices and not any(path.endswith(MANIFEST) for path in found):  # A prepared folder has a check of its own.
        for path in sorted(found.keys() - indices):
            if path.endswith(".idx") and found[path] > EMPTY_INDEX_BYTES and not is_stray(inner[path][:-4]):
                raise DataError(f"{path[:-4]}.bin is missing, but its .idx file is there. Copy it, or remove both.")
    return data


def to_leave_out(paths: list[str], format: str, spec: SourceSpec) -> dict[str, str]:
    """Finds the files that are not data, each with the reason.

    Those are second ways to one file, and files that a format with no header would take for ids.
    """
    real_folder, first_ways = functools.cache(os.path.realpath), dict[str, str]()

    def real(path: str) -> str:
        folder, name = os.path.split(path)
        return os.path.realpath(path) if os.path.islink(path) else os.path.join(real_folder(folder), name)

    reals = {path: path if is_remote(path) else real(path) for path in paths}
    for path in sorted(paths, key=lambda path: reals[path] != path):
        first_ways.setdefault(reals[path], path)
    if twice := [path for path in paths if first_ways[reals[path]] != path]:
        _warn_of(twice, "that a link leads to a second time", spec)
    foreign = [path for path in paths if format == "npy" and _is_not_tokens(path)]
    if len(foreign) == len(paths):
        raise ConfigError(f"{spec.key} has no file of token ids, only such as {paths[0]}. Check grain_file_type.")
    if foreign:
        _warn_of(foreign, "that are not token ids", spec)
    return dict.fromkeys(twice, "a second link") | dict.fromkeys(foreign, "not token ids")


def _is_not_tokens(path: str) -> bool:
    ending = os.path.splitext(file_name(path))[1]
    return format_by_name(ending) not in ("npy", "mmap", None) or bool(UNREAD.match(ending))


def _warn_of(paths: list[str], reason: str, spec: SourceSpec) -> None:
    log.warning("%s: leaving out %d files %s, such as %s", spec.key, len(paths), reason, redact(paths[0]))


def _warn_of_missing_shards(sizes: dict[str, int], spec: SourceSpec) -> None:
    """A few gaps are more likely a loss than a choice."""
    shards = (re.fullmatch(r"(.*\D)\d+-of-(\d+)(\D.*|)", path) for path in sizes)
    for (start, total, end), count in collections.Counter(shard.groups() for shard in shards if shard).items():
        if 0.9 * int(total) - 1 <= count < int(total) and count > 1:
            name = redact(f"{start}*-of-{total}{end}")
            log.warning("%s has only %d of the %d files %s.", spec.key, count, int(total), name)
