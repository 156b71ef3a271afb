"""Puts a prompt together from the columns that hold its parts, whether or not they are named."""

import math
import numbers
from collections.abc import Sequence

from ...base import Json
from ...formats import Record
from ...rows import MismatchError
from ..columns import as_text, column_of
from ..inputs import TaskInputs
from .columns import INPUTS, INSTRUCTION
from .messages import is_blank, texts_in

# The name in `chat_ignore` for a column that may belong to a prompt.
OTHER_COLUMNS = "other_columns"


def with_numbers_as_text(record: Record, columns: Sequence[str]) -> Record:
    """Spells out the numbers in these columns, such as the answer 42."""
    texts = {name: str(record[name]) for name in columns if _is_number(record.get(name))}
    if not texts:
        return record
    return {**record, **texts}


def with_whole_prompt(
    record: Record, prompt: str, named_inputs: Sequence[str], inputs: TaskInputs
) -> Record:
    """Appends a record's inputs to the text in its column `prompt`, each after a blank line.

    An `input` or a `context` that the config does not name is known to go with an `instruction`.
    Beside any other prompt it may or may not be meant, and so is refused.
    """
    spec = inputs.spec
    if inputs.file_class.adds_nulls:
        # A line of JSON may leave an input out. A table that lacks it has it under another name.
        for name in named_inputs:
            if name not in record:
                column_of(record, name, spec)
    candidates = [name for name in INPUTS if name != prompt]
    if prompt in INPUTS:
        candidates.append(INSTRUCTION)
    held = [name for name in candidates if not is_blank(record.get(name))]
    if not held:
        return record

    record = with_numbers_as_text(record, held)
    own = column_of(record, prompt, spec)
    parts = [prompt]
    for name in held:
        if name in named_inputs:
            parts.append(name)
        elif name in spec.columns:
            continue  # It is a reply.
        elif prompt == INSTRUCTION and _is_text(own) and _is_text(record[name]):
            parts.append(name)
        elif not is_quoted(record[name], own):
            refuse_unless_ignored(name, inputs)
    if len(parts) == 1:
        return record
    return {**record, prompt: "\n\n".join(as_text(record[name], name, spec) for name in parts)}


def is_quoted(part: Json, whole: Json) -> bool:
    """Whether every text in `part` stands in some text of `whole`, so that none of it is lost."""
    texts = texts_in(whole)
    return all(any(wanted.strip() in text for text in texts) for wanted in texts_in(part))


def refuse_unless_ignored(column: str, inputs: TaskInputs) -> None:
    """Refuses a record with a column that may belong to its prompt, but is not in it."""
    ignored = inputs.settings.template.ignored
    if OTHER_COLUMNS not in ignored:
        raise MismatchError(
            f"has a column {column!r} that its prompt does not hold. If it belongs there, name it "
            f"in {inputs.spec.columns_key}. To train without it, set "
            f"chat_ignore=[{', '.join([*ignored, OTHER_COLUMNS])}]"
        )


def _is_text(value: Json) -> bool:
    return isinstance(value, str | bytes)


def _is_number(value: Json) -> bool:
    if value is None or isinstance(value, str):  # These are the usual cases, and quick to tell.
        return False
    if isinstance(value, float) and math.isnan(value):  # pandas writes it for a missing value.
        return False
    return isinstance(value, numbers.Number)
