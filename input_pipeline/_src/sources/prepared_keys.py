"""Refuses keys that do not fit the prepared data which a source names."""

from ..base import ConfigError
from ..config import SourceSpec, TaskSettings
from ..formats import stored_names
from ..tokenizers import TokenizerLoader
from .prepared import PREPARED_CONFIG, Manifest, has_columns

# The fields of a source that name its data, or say how much of it is read and in what order. Any
# other, even one that is added later, counts as one that changes its documents.
_NEUTRAL_FIELDS = {
    *("paths", "dataset", "format", "hf_name", "hf_data_dir", "hf_files", "filters_key"),
    *("weight", "repetitions", "source_seed", "data_shuffle", "task", "long_records", "preset"),
}


def document_fields(spec: SourceSpec) -> dict[str, object]:
    """Returns the fields that are set, and that choose or change the source's documents."""
    return {
        name: getattr(spec, name)
        for name, default in SourceSpec._field_defaults.items()
        if name not in _NEUTRAL_FIELDS and getattr(spec, name) != default
    }


def steps_of(spec: SourceSpec) -> list[str]:
    """Names what a source does to its records that must not be done twice."""
    steps = [f"the transform {type(each).__qualname__}" for each in spec.transforms]
    if spec.slice:
        start, stop = spec.slice
        steps.append(f"the slice [{float(100 * start):g}%:{float(100 * stop):g}%]")
    if spec.holdout:
        steps.append("a holdout")
    return steps


def check_prepared(
    spec: SourceSpec, manifest: Manifest, settings: TaskSettings, tokenizer: TokenizerLoader
) -> None:
    """Raises unless the source can be read as its keys say. `settings` are those of the source."""
    _check_pairs(spec, manifest, settings)
    if manifest["tokenizer"]:
        _check_tokenizer(spec, manifest, settings, tokenizer)
    if has_columns(manifest):
        _refuse_second_time(spec, manifest)
        _check_columns(spec, manifest, settings)


def _check_pairs(spec: SourceSpec, manifest: Manifest, settings: TaskSettings) -> None:
    if manifest.get("pairs") and settings.name != "dpo":
        raise ConfigError(f"{spec.key} holds prepared pairs. Set use_dpo=true.")
    if settings.name == "dpo" and not manifest.get("pairs"):
        raise ConfigError(f"{spec.key} holds no pairs. Prepare it with use_dpo=true.")


def _check_tokenizer(
    spec: SourceSpec, manifest: Manifest, settings: TaskSettings, tokenizer: TokenizerLoader
) -> None:
    """Refuses data that this run would have tokenized in another way."""
    if settings.tokenizer.path and manifest["tokenizer"] != tokenizer.files.fingerprint:
        raise ConfigError(
            f"{spec.key} was prepared with the tokenizer {manifest.get('tokenizer_name')!r}, "
            f"but tokenizer_path={tokenizer.files.path!r} is another. "
            "Prepare it again, or use that tokenizer."
        )
    if manifest.get("chats"):  # Their special tokens come from the template.
        return
    for key in ("add_bos", "add_eos"):
        used = manifest.get(key)
        if used != getattr(settings, key):
            raise ConfigError(
                f"{spec.key} was prepared with {key}={used}. Set that, or prepare again."
            )


def _refuse_second_time(spec: SourceSpec, manifest: Manifest) -> None:
    for step in steps_of(spec):
        if step in manifest["applied"]:
            raise ConfigError(
                f"{spec.key} was prepared with {step}, which this config would apply a second "
                f"time. Remove it, or train with the {PREPARED_CONFIG} that `prepare` wrote."
            )


def _check_columns(spec: SourceSpec, manifest: Manifest, settings: TaskSettings) -> None:
    keys = {each.column: spec.filters_key for group in spec.filters for each in group}
    keys |= {exclusion.column: exclusion.key for exclusion in spec.exclusions}
    for column, key in keys.items():
        if not any(name in manifest["columns"] for name in stored_names(column)):
            raise ConfigError(
                f"{key} needs the column {column!r}, but {spec.key} was prepared without it. "
                f"Prepare it again with --keep-columns {column}."
            )
    for column in settings.extra_columns:
        if column not in manifest["extra_columns"] and column not in manifest["columns"]:
            raise ConfigError(
                f"extra_columns has {column!r}, but {spec.key} was prepared without it. "
                "Prepare it again with that key."
            )
