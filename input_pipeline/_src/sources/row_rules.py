"""Works out the rules by which a source's documents become rows."""

from ..base import ConfigError
from ..config import NO_TRUNCATION, USE_TRUNCATION, DataSettings, SourceSpec
from ..formats import FORMATS
from ..rows import RowRules, TokenFileRules
from ..tasks import Task
from ..tokenizers import TokenizerLoader
from .fim_rules import with_fim
from .listing import Listing


def row_rules(
    settings: DataSettings, task: Task, listing: Listing, record_length: int, long_records: str
) -> RowRules:
    """Returns the rules for the source that `task` is bound to.

    `record_length` is the length of the records that a flat array of ids is cut into.
    `long_records` is the rule that `choose_rule` gave.
    """
    rules = RowRules(row_format=task.rows, packing=settings.packing, long_records=long_records)
    spec = task.inputs.spec
    if not task.rows.packs:  # Those of other sources in the batch may.
        rules = rules._replace(packing=rules.packing._replace(method="none"))
    if listing.is_flat and spec.lengths.keys:
        raise ConfigError(
            f"{spec.lengths.keys[0]} needs documents, but {spec.key} is a token file that has "
            "none. Remove it."
        )
    if spec.fim:
        rules = with_fim(rules, spec.fim, task, listing, settings.vocabulary_limit)
    if listing.is_token_file:
        eod_id = end_of_document(settings, task.inputs.tokenizer)
        if settings.packing.method == "none":
            rules = _for_unpacked_token_file(rules, settings, eod_id)
        else:
            rules = _for_packed_token_file(rules, settings, eod_id, listing, record_length)
    return spec.preset.row_rules(rules, settings, task)


def _for_unpacked_token_file(rules: RowRules, settings: DataSettings, eod_id: int) -> RowRules:
    """Leaves each document a row of its own, in which only `eod_mask_loss` has anything to mark."""
    if not settings.token_files.eod_mask_loss:
        return rules
    marks = TokenFileRules(
        has_documents=True, eod_id=eod_id, reset_attention=False, mask_eod=True, shortest_segment=0
    )
    return rules._replace(token_file=marks)


def _for_packed_token_file(
    rules: RowRules, settings: DataSettings, eod_id: int, listing: Listing, record_length: int
) -> RowRules:
    """Cuts rows from the file's run of ids, with segments that end at `eod_id`."""
    marks = TokenFileRules(
        has_documents=True,
        eod_id=eod_id,
        reset_attention=settings.token_files.reset_attention_mask,
        mask_eod=settings.token_files.eod_mask_loss,
        shortest_segment=shortest_segment(settings, rules.row_format.length),
    )
    if listing.is_flat:  # Its records are rows already.
        marks = marks._replace(has_documents=False, record_length=record_length)
        return rules._replace(packing=rules.packing._replace(method="none"), token_file=marks)
    return rules._replace(packing=rules.packing._replace(method="concatenate"), token_file=marks)


def shortest_segment(settings: DataSettings, row_length: int) -> int:
    """Returns the shortest segment that `packing_max_segments_per_sample` allows in a row."""
    most_segments = settings.token_files.packing_max_segments_per_sample
    if most_segments <= 0:
        return 0
    return row_length // most_segments


def end_of_document(settings: DataSettings, tokenizer: TokenizerLoader) -> int:
    """Returns the id that ends a document in a token file: `mmap_eod_id`, or else the EOS."""
    if settings.knows_eod_id or not settings.task.tokenizer.path:
        return settings.token_files.mmap_eod_id
    eos = tokenizer.reference.eos
    if eos is None:
        raise ConfigError(
            f"The tokenizer {tokenizer.files.path} has no EOS, so the ends of the documents in the "
            "token files are unknown. Set mmap_eod_id."
        )
    return eos


def choose_rule(
    said: str | None, spec: SourceSpec, listing: Listing, settings: DataSettings
) -> str:
    """Returns what a source does with a record that is longer than a row.

    That is `split`, `truncate`, `whole_turns`, `drop` or `error`. `said` is what the keys say, as
    in `SourceSpec.long_records`.
    """
    if spec.preset.has_own_rows or listing.is_flat:
        return "split"  # The rows are cut from one long run of tokens.
    task = settings.task.of(spec).name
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
    if said == "split" and task == "prompts":
        raise ConfigError(
            "long_records=split cannot split a prompt. Set it to drop, truncate or error."
        )
    return said


def _concatenates_stored_ids(spec: SourceSpec, listing: Listing, settings: DataSettings) -> bool:
    if listing.is_token_file:
        return settings.packing.method != "none"
    holds_ids = not spec.tokenize or FORMATS[listing.format].ids_only
    return holds_ids and listing.manifest is None and settings.packing.method == "concatenate"
