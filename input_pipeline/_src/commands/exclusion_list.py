"""Writes the matches of `find` as a list for `train_exclude`."""

import json
import os
from collections.abc import Sequence

from ..base import ConfigError, redact, write_atomically
from ..config import Exclusion
from ..replay import Match
from ..storage import find_files
from ..stream import ListedSources
from . import terminal


def refuse_list_in_use(data: ListedSources, path: str) -> None:
    """Refuses to replace a list that the run excludes by. Its replays need it as it is."""
    for exclusion in _exclusions_of(data):
        files = find_files(data.storage, exclusion.path)
        if os.path.realpath(path) in map(os.path.realpath, files):
            raise ConfigError(
                f"{path} is the list of {exclusion.key}, and its documents would come back if it "
                "were replaced. Give --write-exclusions another file."
            )


def write_exclusions(matches: Sequence[Match], column: str, path: str) -> None:
    """Writes each match's value of a column on a line."""
    lines = dict.fromkeys(_line_of(match, column) for match in matches)
    try:
        with write_atomically(path) as file:
            file.write("".join(f"{line}\n" for line in lines).encode())
    except OSError as error:
        raise ConfigError(f"--write-exclusions cannot write {path}: {error.strerror}.") from None


def advice_on_list(data: ListedSources, column: str, path: str) -> str:
    """Says how to make a run leave out the documents of a new list."""
    exclusions = _exclusions_of(data)
    if not exclusions:
        key = f"train_exclude={{column: {column}, values: {path}}}"
        return f"To leave them out, resume with '{key}'"
    old = exclusions[0]
    return (
        f"The config already excludes the values of {old.column!r} in {redact(old.path)}. To leave "
        f"out those and these, resume with a new file that has the lines of that one and of {path}."
    )


def _exclusions_of(data: ListedSources) -> list[Exclusion]:
    return list(dict.fromkeys(each for source in data.sources for each in source.spec.exclusions))


def _line_of(match: Match, column: str) -> str:
    value = terminal.plain(match.columns[column])
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value == "":
        raise ConfigError(
            f"{match.origin.path}, {match.origin.record}, has no string or number in the "
            f"column {column!r}, so a list could not exclude it. Name another column."
        )
    is_plain = not isinstance(value, str) or (value.isprintable() and value[0] not in "'\"")
    if is_plain:
        return str(value)
    return json.dumps(value)
