"""Joins the row formats of several sources into the one of the batch that they share."""

from collections.abc import Mapping

from ..base import ConfigError
from ..config import BATCH_COLUMNS
from .fields import Field, RowFormat


def shared_format(formats: Mapping[str, RowFormat]) -> RowFormat:
    """Returns a format with every source's fields. `formats` go by the sources' names.

    A row has padding in the fields that its source lacks.
    """
    first_name, first = next(iter(formats.items()))
    owners: dict[str, str] = {}  # the first source that has each field
    fields: dict[str, Field] = {}
    for name, row_format in formats.items():
        _check_same_kind(first_name, first, name, row_format)
        for field in row_format.all_fields:
            owner = owners.setdefault(field.name, name)
            if not _are_alike(fields.setdefault(field.name, field), field):
                raise ConfigError(
                    f"The sources {owner!r} and {name!r} both have a field {field.name!r}, but "
                    "with another shape, dtype, padding or `per`. Make them alike, or rename one."
                )
    for name, row_format in formats.items():
        own = {field.name for field in row_format.all_fields}
        for column in BATCH_COLUMNS:
            if column in fields and column not in own:
                raise ConfigError(
                    f"The task of the source {owners[column]!r} replaces the column {column!r}, so "
                    f"the rows of {name!r} would have only padding there. Give both that field."
                )
    shared = first.with_fields([fields[name] for name in fields if owners[name] != first_name])
    shared.packs = any(row_format.packs for row_format in formats.values())
    return shared


def _are_alike(one: Field, other: Field) -> bool:
    """Compares two fields, whose padding may be NaN."""
    are_both_nan = one.padding != one.padding and other.padding != other.padding
    if are_both_nan:
        return one._replace(padding=0) == other._replace(padding=0)
    return one == other


def _check_same_kind(name: str, row_format: RowFormat, other_name: str, other: RowFormat) -> None:
    """Refuses two formats whose rows become columns in different ways."""
    problem = f"The tasks of the sources {name!r} and {other_name!r} make different columns"
    if type(row_format) is not type(other):
        raise ConfigError(
            f"{problem}: prompts, pairs and documents cannot share a batch. Give each kind an "
            "iterator of its own."
        )
    if _functions_of(row_format) != _functions_of(other):
        raise ConfigError(
            f"{problem}, since the method `columns` of one would change the rows of the other too. "
            "Give both tasks the same one."
        )


def _functions_of(row_format: RowFormat) -> list[object]:
    """Lists the tasks' methods `columns`. Those of two instances of one class count as the same."""
    return [getattr(method, "__func__", method) for method in row_format.finishes]
