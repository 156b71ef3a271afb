"""Works out the rules by which a source's documents become rows."""

from ..base import ConfigError
from ..config import (
    MEGATRON,
    MLPERF,
    NO_TRUNCATION,
    OLMO,
    USE_TRUNCATION,
    DataSettings,
    PackingSettings,
    SourceSpec,
)
from ..formats import FORMATS
from ..rows import RowRules, TokenFileRules
from ..tasks import Task
from ..tokenizers import TokenizerLoader
from .listing import Listing


def row_rules(
    settings: DataSettings, task: Task, listing: Listing, record_length: int, long_records: str
) -> RowRules:
    row_format, chosen, keys = task.rows, settings.packing, settings.token_files
    if listing.is_token_file:
        keys = keys._replace(mmap_eod_id=end_of_document(settings, task.inputs.tokenizer))
    token_file, flat, name = None, listing.format == "npy", task.inputs.settings.name
    shortest = (
        row_format.length // divisor if (divisor := keys.packing_max_segments_per_sample) > 0 else 0
    )
    if name == MLPERF and row_format.packs:
        joined, one_segment = (
            PackingSettings("concatenate", 0, False),
            TokenFileRules(True, -1, False, False, 0),
        )
        return RowRules(row_format, joined, one_segment, task.inputs.spec.is_one_stream)
    if name == OLMO:
        return RowRules(row_format, chosen)
    if name == MEGATRON:
        token_file = TokenFileRules(
            False, keys.mmap_eod_id, keys.reset_attention_mask, False, shortest
        )
    elif listing.is_token_file and chosen.method != "none":
        chosen = chosen._replace(method="none" if flat else "concatenate")
        token_file = TokenFileRules(
            not flat, keys.mmap_eod_id, keys.reset_attention_mask, keys.eod_mask_loss, shortest
        )
        token_file = token_file._replace(record_length=record_length * flat)
    elif listing.is_token_file and keys.eod_mask_loss:
        token_file = TokenFileRules(True, keys.mmap_eod_id, False, True, 0)
    return RowRules(row_format, chosen, token_file, long_records=long_records)


def end_of_document(settings: DataSettings, tokenizer: TokenizerLoader) -> int:
    """The id that ends a document in a token file: `mmap_eod_id`, or else the tokenizer's EOS."""
    if settings.knows_eod_id or not settings.task.tokenizer.path:
        return settings.token_files.mmap_eod_id
    eos = tokenizer.reference.eos
    if eos is None:
        raise ConfigError(
            f"The tokenizer {tokenizer.files.path} has no EOS, so the ends of the documents in the token "
            "files are unknown. Set mmap_eod_id."
        )
    return eos


def choose_rule(
    said: str | None, spec: SourceSpec, listing: Listing, settings: DataSettings
) -> str:
    """Returns `split`, `truncate`, `whole_turns`, `drop` or `error` for one source.

    `said` is what the keys say, as in `SourceSpec.long_records`.
    """
    task = settings.task.of(spec).name
    if task in (MEGATRON, OLMO, MLPERF) or listing.format == "npy":
        return "split"  # Their rows are cut from one long run of tokens.
    has_chats = listing.manifest is not None and bool(listing.manifest.get("chats"))
    is_text = task == "pretrain" and not has_chats
    if said == USE_TRUNCATION:
        return "split" if _concatenates_stored_ids(spec, listing, settings) else "truncate"
    if said == NO_TRUNCATION and spec.has_user_task:
        return "split"
    if said is None or said in ("auto", NO_TRUNCATION):
        return "split" if is_text else "error"
    if said == "whole_turns" and is_text:
        return "split"
    if said == "split" and task == "dpo":
        raise ConfigError(
            "long_records=split cannot split a pair. Set it to truncate, drop or error."
        )
    return said


def _concatenates_stored_ids(spec: SourceSpec, listing: Listing, settings: DataSettings) -> bool:
    if listing.is_token_file:
        return settings.packing.method != "none"
    holds_ids = not spec.tokenize or FORMATS[listing.format].ids_only
    return holds_ids and listing.manifest is None and settings.packing.method == "concatenate"
