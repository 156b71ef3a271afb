"""Checks by their names that the files of a pattern hold a data set once, and all of it."""

import collections
import posixpath
import re
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from ..base import ConfigError, DataError, redact
from ..storage import without_compression

_SHARD = re.compile(
    r"(?P<start>.*\D|)(?P<number>\d+)-of-(?P<total>\d+)(?P<hash>-[0-9a-f]{16})?(?P<end>\D[^/]*|)"
)
_NEARLY_ALL = 0.9  # Fewer shards than this are taken for a sample that was chosen.
_ARROW_CACHE = re.compile(r"cache-(?P<fingerprint>[0-9a-f]{16})?.*\.arrow")
_ARROW_DATA = re.compile(r"(data-\d+-of-\d+|dataset)\.arrow")


class _ShardSet(NamedTuple):
    """The files `<start><number>-of-<total><end>`."""

    start: str
    total: str
    end: str  # It starts with -* where the Hub puts a hash in each name.

    def name(self, number: str) -> str:
        """Returns the path of one shard, or a pattern if the number is one."""
        return f"{self.start}{number}-of-{self.total}{self.end}"


def _shard_sets(paths: Iterable[str]) -> dict[_ShardSet, list[str]]:
    """Collects the numbers that each set has among these paths, as their names write them."""
    numbers = collections.defaultdict(list)
    for path in paths:
        if "-of-" not in path:  # This is far quicker than the pattern.
            continue
        shard = _SHARD.fullmatch(path)
        if shard is None:
            continue
        end = shard["end"]
        if shard["hash"]:
            end = f"-*{end}"
        numbers[_ShardSet(shard["start"], shard["total"], end)].append(shard["number"])
    return numbers


def refuse_copies(paths: Collection[str], key: str) -> None:
    """Refuses the files of one pattern if they look like two copies of the same records."""
    narrow = (
        f"Delete one, or narrow {key} to the other. "
        "If they hold different records, give a pattern for each."
    )
    first_sets: dict[tuple[str, str], _ShardSet] = {}
    for shards in _shard_sets(paths):
        first = first_sets.setdefault((shards.start, shards.end), shards)
        if int(first.total) != int(shards.total):
            both = f"{first.name('*')} and {shards.name('*')}"
            raise ConfigError(redact(f"{key} matches two sets of shards, {both}. {narrow}"))
    first_paths: dict[str, str] = {}
    for path in paths:
        first_path = first_paths.setdefault(without_compression(path), path)
        if first_path != path:
            raise ConfigError(
                redact(f"{key} matches both {first_path} and its copy {path}. {narrow}")
            )


def refuse_missing_shards(
    paths: Iterable[str], is_asked_for: Callable[[str], bool], key: str
) -> None:
    """Refuses a set that lacks a few shards, unless the source's patterns leave those out."""
    sets = _shard_sets(paths)
    in_all_folders: collections.Counter[str] = collections.Counter()
    for shards, numbers in sets.items():
        in_all_folders[posixpath.basename(shards.name("*"))] += len(numbers)

    for shards, numbers in sets.items():
        total = int(shards.total)
        is_nearly_whole = len(numbers) > 1 and _NEARLY_ALL * total - 1 <= len(numbers) < total
        is_spread_over_folders = in_all_folders[posixpath.basename(shards.name("*"))] == total
        if not is_nearly_whole or is_spread_over_folders:
            continue
        present = set(map(int, numbers))
        first = 1 if total in present else 0
        digits = min(map(len, numbers))
        absent = [number for number in range(first, first + total) if number not in present]
        names = [shards.name(f"{number:0{digits}}") for number in absent]
        missing = list(filter(is_asked_for, names))
        if missing:
            pattern = shards.name(_in_braces(sorted(present), digits))
            raise DataError(
                redact(
                    f"{missing[0]} is missing: {key} has only {len(numbers)} of its {total} "
                    f"shards. Copy it. To train without it, set {key} to {pattern}"
                )
            )


def _in_braces(numbers: list[int], digits: int) -> str:
    """Writes sorted numbers as a pattern.

    >>> _in_braces([0, 1, 2, 4], 2)
    '{{00..02},04}'
    """
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    parts = []
    for run in runs:
        first = f"{run[0]:0{digits}}"
        last = f"{run[-1]:0{digits}}"
        if first == last:
            parts.append(first)
        else:
            parts.append("{" + first + ".." + last + "}")
    if len(parts) == 1:
        return parts[0]
    return "{" + ",".join(parts) + "}"


def arrow_caches(paths: Iterable[str]) -> list[str]:
    """Finds the files in which `datasets` caches the results of `map` beside the data itself."""
    names_by_folder = collections.defaultdict(list)
    for path in paths:
        folder, name = posixpath.split(path)
        names_by_folder[folder].append(name)

    caches = []
    for folder, names in names_by_folder.items():
        matches = [match for match in map(_ARROW_CACHE.fullmatch, names) if match]
        if len(matches) == len(names):
            continue
        is_saved_to_disk = any(map(_ARROW_DATA.fullmatch, names))
        caches += [
            posixpath.join(folder, match[0])
            for match in matches
            if is_saved_to_disk or match["fingerprint"]
        ]
    return caches
