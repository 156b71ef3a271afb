"""Works out what an epoch of prepared data gives, from the counts that `prepare` stored."""

from ..sources import Source
from ..sources.prepared_counts import Amount, Counts
from ..sources.prepared_keys import document_fields


def stored_counts(source: Source) -> Counts | None:
    """Returns the counts of a source that reads all of its prepared folders as they are."""
    manifest = source.listing.manifest
    if not manifest or "counts" not in manifest:
        return None
    if document_fields(source.spec).keys() - {"exclusions"}:  # Those leave every row in its place.
        return None
    counts = Counts.from_json(manifest["counts"])
    read_bytes = sum(file.size for file in source.listing.files if not file.left_out)
    if read_bytes != counts.bytes:  # Its pattern matches only some of the parts.
        return None
    return counts


def exact_amount(source: Source) -> Amount | None:
    """Returns the documents and tokens that reach the rows in an epoch, if the counts tell."""
    counts = stored_counts(source)
    manifest = source.listing.manifest
    if counts is None or manifest is None or manifest["pairs"]:  # A pair has three lengths.
        return None
    row_length = source.settings.task.row_length
    long = counts.longer_than(row_length)
    rule = source.long_records
    if rule == "split" or long == Amount(documents=0, tokens=0):
        return Amount(documents=counts.documents, tokens=counts.tokens)
    if long is None or manifest["chats"]:  # A chat that is cut may have nothing left to learn.
        return None
    if rule == "truncate":
        cut_tokens = long.tokens - long.documents * row_length
        return Amount(documents=counts.documents, tokens=counts.tokens - cut_tokens)
    if rule == "drop":
        return Amount(
            documents=counts.documents - long.documents, tokens=counts.tokens - long.tokens
        )
    return None


def has_a_row_each(source: Source) -> bool:
    """Whether the counts show that each document that reaches the rows has just one to itself."""
    counts = stored_counts(source)
    if counts is None or source.settings.packing.method != "none":
        return False
    return source.long_records != "split" or counts.longest <= source.settings.task.row_length
