"""Which of the files that a source's paths match are its data."""

import collections
import fnmatch
import functools
import glob
import itertools
import os
import posixpath
import re
from collections.abc import Iterable

import braceexpand

from ..base import ConfigError, DataError, log, redact
from ..config import SourceSpec
from ..formats import EMPTY_INDEX_BYTES, UNREAD, format_by_name, index_path, is_stray, shards
from ..storage import Storage, file_name, find_files, is_remote, is_web, local_path
from .prepared import MANIFEST, without_side_files

_MOST_EXPANSIONS = 100_000
_NOTE = re.compile(
    r"readme|licen[cs]e|change(log|s)|contributing|citation|not(es?|ice)|data_?sheet|(dataset_)?card"
)


def match(spec: SourceSpec, storage: Storage) -> dict[str, int]:
    """Returns the size of each file, in the order of the source's paths and then by name."""
    sizes: dict[str, int] = {}
    name_patterns = collections.defaultdict(list)  # by folder
    for path in spec.paths:
        patterns = _expand(path, spec, storage)
        found = storage.pools.requests.map(lambda pattern: _match(pattern, spec, storage), patterns)
        sizes |= sorted(item for each in found for item in each.items())
        for pattern, files in zip(patterns, found, strict=True):
            name_pattern = _name_pattern(pattern, files)
            for folder in set(map(posixpath.dirname, files)):
                name_patterns[folder].append(name_pattern)

    def is_asked_for(path: str) -> bool:
        folder, name = posixpath.split(path)
        return any(fnmatch.fnmatchcase(name, pattern) for pattern in name_patterns[folder])

    shards.refuse_missing_shards(sizes, is_asked_for, spec.key)
    return sizes


def _expand(path: str, spec: SourceSpec, storage: Storage) -> list[str]:
    """Expands braces, as in `part-{00..09}.jsonl`, unless they are part of a name."""
    if "{" not in path or (not is_web(path) and find_files(storage, path)):
        return [path]
    try:
        expansions = braceexpand.braceexpand(path, escape=False)
        patterns = list(itertools.islice(expansions, _MOST_EXPANSIONS + 1))
    except ValueError:  # The braces are not balanced.
        return [path]
    if len(patterns) > _MOST_EXPANSIONS:
        raise ConfigError(
            f"The braces in {spec.key} give over the limit of {_MOST_EXPANSIONS:,} names. "
            "Use * instead."
        )
    return patterns


def _name_pattern(pattern: str, paths: Iterable[str]) -> str:
    """Returns what a pattern that matched these paths asks of a name. A folder asks nothing."""
    last = posixpath.basename(pattern)
    for candidate in (last, glob.escape(last), f"{last}.bin"):
        if any(fnmatch.fnmatchcase(posixpath.basename(path), candidate) for path in paths):
            return candidate
    return "*"


def _match(pattern: str, spec: SourceSpec, storage: Storage) -> dict[str, int]:
    """Finds the data files of one pattern, without the markers, notes and backups beside them."""
    found = find_files(storage, pattern)
    if not found:  # Megatron's data goes by its prefix.
        found = find_files(storage, f"{pattern}.bin")
    absolute = pattern.rstrip("/")
    if not is_remote(pattern):
        absolute = os.path.abspath(local_path(pattern))
    open_parts = without_side_files(_open_parts(found, absolute))
    found = {path: found[path] for path in open_parts}

    is_named_in_full = list(found) == [absolute] and not absolute.endswith(".idx")
    data = list(found)
    if not is_named_in_full:
        data = _data_files(open_parts, pattern, spec)
    if not data:
        only = ""
        if found:
            only = f", only {next(iter(found))}"
        raise ConfigError(
            f"{spec.key}={pattern!r} matches no data file{only}. Check the path; a pattern may "
            "have *, ?, [0-3] and {00..09}. Several go in a list, as in [a.jsonl, b.jsonl]."
        )

    sizes = {path: found[path] for path in sorted(data)}
    ignored = [path for path in found if path not in sizes]
    unexpected = [path for path in ignored if not path.endswith((".idx", MANIFEST))]
    _warn_of(unexpected, "that are not data", spec)
    _refuse_lone_indices(found, sizes, open_parts)
    shards.refuse_copies(sizes, spec.key)
    return sizes


def _open_parts(paths: Iterable[str], pattern: str) -> dict[str, str]:
    """Returns the part of each path that an absolute pattern leaves open, or at least its name.

    Only that part can make a file a stray.

    >>> _open_parts(["/.cache/a/b.txt"], "/.cache/*/b.txt")
    {'/.cache/a/b.txt': 'a/b.txt'}
    """
    before_any_wildcard = re.split(r"[*?[]", f"{pattern}/")[0]
    fixed_depth = before_any_wildcard.count("/")
    return {path: path.split("/", fixed_depth)[-1] for path in paths}


def _data_files(open_parts: dict[str, str], pattern: str, spec: SourceSpec) -> list[str]:
    """Leaves out the strays. Markdown files are data only if there is nothing else."""
    data = [path for path, part in open_parts.items() if not is_stray(part)]
    markdown = sorted(path for path, part in open_parts.items() if _is_markdown_text(part))
    if not data:
        return markdown
    if markdown and (spec.format or format_by_name(data[0])) == "text":
        raise ConfigError(
            redact(
                f"{spec.key}={pattern!r} matches {markdown[0]}, which may be data or a note. "
                "Narrow it to the text files; or give it a second pattern, *.md, and set "
                "grain_file_type=text."
            )
        )
    return data


def _is_markdown_text(path: str) -> bool:
    """Tells whether a relative path names a Markdown file that is not hidden, a README or such."""
    stem, ending = posixpath.splitext(path.lower())
    if ending != ".md":
        return False
    return not is_stray(f"{stem}.txt") and not _NOTE.match(posixpath.basename(stem))


def _refuse_lone_indices(
    found: dict[str, int], data: Iterable[str], open_parts: dict[str, str]
) -> None:
    """Refuses an index of Megatron's whose tokens are missing."""
    paired = {index_path(path) for path in data if path.lower().endswith(".bin")} & found.keys()
    is_prepared = any(path.endswith(MANIFEST) for path in found)  # That has a check of its own.
    if not paired or is_prepared:
        return
    for path in sorted(found.keys() - paired):
        is_filled_index = path.endswith(".idx") and found[path] > EMPTY_INDEX_BYTES
        if is_filled_index and not is_stray(open_parts[path].removesuffix(".idx")):
            raise DataError(
                f"{path.removesuffix('.idx')}.bin is missing, but its .idx file is there. "
                "Copy it, or remove both."
            )


def to_leave_out(paths: list[str], format: str, spec: SourceSpec) -> dict[str, str]:
    """Finds the matched files that are not data or repeat it, each with the reason."""
    twice = []
    if spec.dataset_type != "hf":  # In the Hub's cache, files that are equal are links to one.
        twice = _second_links(paths)
    _warn_of(twice, "that a link leads to a second time", spec)

    foreign = [path for path in paths if format == "npy" and _is_not_tokens(path)]
    if len(foreign) == len(paths):
        raise ConfigError(
            f"{spec.key} has no file of token ids, only such as {paths[0]}. Check grain_file_type."
        )
    _warn_of(foreign, "that are not token ids", spec)

    named = {posixpath.basename(path) for path in (*spec.paths, *spec.hf_files)}
    caches = [path for path in shards.arrow_caches(paths) if posixpath.basename(path) not in named]
    _warn_of(caches, "that are caches of `datasets`", spec)

    reasons = dict.fromkeys(caches, "a cache")
    reasons |= dict.fromkeys(twice, "a second link")
    reasons |= dict.fromkeys(foreign, "not token ids")
    return reasons


def _second_links(paths: list[str]) -> list[str]:
    """Finds the paths that lead to the same file as another. A file's own path is never one."""
    real_folder = functools.cache(os.path.realpath)

    def real(path: str) -> str:
        if is_remote(path):
            return path
        if os.path.islink(path):
            return os.path.realpath(path)
        folder, name = os.path.split(path)
        return os.path.join(real_folder(folder), name)

    reals = {path: real(path) for path in paths}
    kept_paths = {path: path for path in paths if reals[path] == path}  # by real path
    for path in paths:
        kept_paths.setdefault(reals[path], path)
    return [path for path in paths if kept_paths[reals[path]] != path]


def _is_not_tokens(path: str) -> bool:
    """Tells whether a file's ending names some other kind of data."""
    ending = os.path.splitext(file_name(path))[1]
    return format_by_name(ending) not in ("npy", "mmap", None) or bool(UNREAD.match(ending))


def _warn_of(paths: list[str], reason: str, spec: SourceSpec) -> None:
    if paths:
        message = "%s: leaving out %d files %s, such as %s"
        log.warning(message, spec.key, len(paths), reason, redact(paths[0]))
