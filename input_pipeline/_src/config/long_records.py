"""What the keys say about records that are longer than a row."""

from ..base import ConfigError
from .keys import Config

USE_TRUNCATION = "use_truncation=true"
"""As `truncate`, except that stored ids which are concatenated stay whole, as in MaxText."""

NO_TRUNCATION = "use_truncation=false"
"""As `auto`, except that the documents of a user's task are split."""


def long_records_of(config: Config) -> str | None:
    """Returns the value of `long_records`, one of the two above, or None if neither key is set."""
    is_set = "long_records" in config.model_fields_set
    if is_set and config.use_truncation:  # Even `auto` contradicts that, once the user has set it.
        _refuse_contradiction(config)
    if config.long_records != "auto":
        _refuse_contradiction(config)
        return config.long_records
    if config.use_truncation is None:
        return "auto" if is_set else None
    return USE_TRUNCATION if config.use_truncation else NO_TRUNCATION


def _refuse_contradiction(config: Config) -> None:
    truncates = config.long_records == "truncate"
    if config.use_truncation is not None and config.use_truncation != truncates:
        raise ConfigError(
            f"use_truncation={str(config.use_truncation).lower()} contradicts "
            f"long_records={config.long_records}. Remove use_truncation."
        )
