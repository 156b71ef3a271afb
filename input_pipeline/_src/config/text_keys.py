"""Says where a config holds text, so that a folder `no` or a version `1.10` stays as written.

A place is the keys that lead to a value, such as `("mixture", "web", "hf_name")`. The items of a
list have the place of the list.
"""

from .keys import FILE_KEYS, Config

Place = tuple[str, ...]

MIXTURES = ("mixture", "eval_sets")
FREE_TEXT_KEYS = ("chat_template",)
"""The keys whose text is taken just as it is, with no `${...}` in it replaced."""

_NAMES = (
    "train_data_columns",
    "eval_data_columns",
    "train_image_column",
    "eval_image_column",
    "extra_columns",
)
_STRINGS = [key for key, field in Config.model_fields.items() if field.annotation is str]
_TEXT_KEYS = {*_STRINGS, *_NAMES, *FILE_KEYS, "chat_ignore", "hf_access_token", "base_config"}
_SOURCE_TEXT_KEYS = (
    "path",
    "mixture",
    "columns",
    "split",
    "hf_name",
    "hf_data_dir",
    "delimiter",
    "field",
)
_SOURCE_KEYS_WITH_NULL = ("filters", "exclude", "task", "fim", "min_tokens", "max_tokens")


def is_text(place: Place) -> bool:
    """Tells whether a word at this place is text, whatever else YAML could take it for."""
    in_source = _within_source(place)
    if in_source is None:
        if len(place) == 1:
            return place[0] in _TEXT_KEYS
        return len(place) == 2 and place[0] == "train_exclude"
    if not in_source:  # The source is a bare path.
        return True
    if len(in_source) == 1:
        return in_source[0] in _SOURCE_TEXT_KEYS
    return len(in_source) == 2 and in_source[0] == "exclude"


def has_names_as_keys(place: Place) -> bool:
    """Tells whether the keys of a mapping at this place are the names of sources or columns."""
    is_mixture = len(place) == 1 and place[0] in MIXTURES
    return is_mixture or _within_source(place) == ("mixture",) or place == ("extra_columns",)


def none_means_null(place: Place) -> bool:
    """Tells whether the word none unsets a key, as in MaxText. Within our values it is a word."""
    if len(place) == 1 or place[0] == "dpo" or place[0] not in Config.model_fields:
        return True
    in_source = _within_source(place)
    if in_source is None:
        return False
    is_whole_source = not in_source
    return is_whole_source or (len(in_source) == 1 and in_source[0] in _SOURCE_KEYS_WITH_NULL)


def _within_source(place: Place) -> Place | None:
    """Returns the keys that follow the name of a source, or None if the place is in no source.

    >>> _within_source(("mixture", "web", "mixture", "news", "hf_name"))
    ('hf_name',)
    """
    if len(place) < 2 or place[0] not in MIXTURES:
        return None
    rest = place[2:]
    while len(rest) >= 2 and rest[0] == "mixture":
        rest = rest[2:]
    return rest
