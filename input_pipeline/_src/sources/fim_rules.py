"""Turns a source's `fim` into a rule for its rows, once the tokenizer is known."""

from ..base import ConfigError
from ..config import FimSettings
from ..rows import SEGMENTS, TOKENS, FillInTheMiddle, Markers, RowRules
from ..tasks import PretrainTask, Task
from ..tokenizers import RunTokenizer
from .listing import Listing

_SHORTEST_ROW = 16


def with_fim(
    rules: RowRules, fim: FimSettings, task: Task, listing: Listing, vocabulary_limit: int | None
) -> RowRules:
    """Adds fill-in-the-middle to the rules of the source that `task` is bound to."""
    _check_is_plain_text(fim, task, listing)
    if task.row_length < _SHORTEST_ROW:
        raise ConfigError(
            f"{fim.key} needs room for its markers. Set max_target_length to at least "
            f"{_SHORTEST_ROW}."
        )
    settings = task.inputs.settings
    tokenizer = RunTokenizer(task.inputs.tokenizer)
    opening = _added(tokenizer.bos_id, settings.add_bos)
    closing = _added(tokenizer.eos_id, settings.add_eos)
    markers = _markers_of(fim, tokenizer, vocabulary_limit)
    if len({*markers} - {*opening, *closing}) < len(markers):
        raise ConfigError(
            f"{fim.key}.tokens has the ids {list(markers)}. Give three that differ from each "
            "other, and from the BOS and the EOS."
        )
    if rules.packing.method == "concatenate":  # It would part a middle from its prefix.
        rules = rules._replace(packing=rules.packing._replace(method="whole"))
    return rules._replace(
        fim=FillInTheMiddle(
            tokenizer=task.inputs.tokenizer,
            markers=markers,
            rate=fim.rate,
            spm_rate=fim.spm_rate,
            opening=opening,
            closing=closing,
            row_length=task.row_length,
        )
    )


def _check_is_plain_text(fim: FimSettings, task: Task, listing: Listing) -> None:
    """Refuses a source whose documents are anything but the tokens of a text."""
    has_only_tokens = [field.name for field in task.rows.all_fields] == [TOKENS, SEGMENTS]
    if type(task) is not PretrainTask or not has_only_tokens:
        raise ConfigError(
            f"{fim.key} tokenizes plain text anew, so nothing else can follow its tokens. Remove "
            "it, or give the source `task: pretrain` in a run with no extra_columns and no other "
            "objective."
        )
    is_prepared_text = bool(listing.manifest and listing.manifest["tokenizer"])
    if not task.inputs.tokenizes and not is_prepared_text:
        raise ConfigError(
            f"{fim.key} cuts at characters, but {task.inputs.spec.key} holds ids. Give the text, "
            "or what `input-pipeline prepare` made of it."
        )
    if is_prepared_text and not task.inputs.settings.tokenizer.path:
        raise ConfigError(
            f"{fim.key} cuts at characters, so it needs the tokenizer that the data was prepared "
            "with. Set tokenizer_path."
        )


def _added(token: int | None, is_added: bool) -> tuple[int, ...]:
    if is_added and token is not None:
        return (token,)
    return ()


def _markers_of(fim: FimSettings, tokenizer: RunTokenizer, vocabulary_limit: int | None) -> Markers:
    ids = []
    for token in fim.tokens:
        if isinstance(token, int):
            ids.append(token)
            continue
        try:
            ids.append(tokenizer.id_of(token))
        except ConfigError as error:
            raise ConfigError(f"{fim.key}.tokens: {error} Or give an id.") from None
    if max(ids) >= (vocabulary_limit or tokenizer.vocab_size):
        raise ConfigError(
            f"{fim.key}.tokens has the id {max(ids)}, but the vocabulary has "
            f"{vocabulary_limit or tokenizer.vocab_size}. Change it, or set vocab_size to the "
            "size of the model's."
        )
    return Markers(*ids)
