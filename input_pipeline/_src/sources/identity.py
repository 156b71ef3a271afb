"""Works out what tells a source from any other, for its state."""

from typing import NamedTuple

from ..base import order
from ..config import Keys, TokenFileSettings
from ..tasks import Task
from .listing import Listing
from .task_factory import tokenizer_fingerprint

NOT_KNOWN = "?"  # in a state of an older format


class SourceIdentity(NamedTuple):
    """What tells one source from another. At a resume, only the last three may have changed."""

    files: str  # a fingerprint of their relative names and sizes
    sample: str  # a fingerprint of how some begin, or ""
    checksums: str  # a fingerprint of the store's checksums of them, or ""
    file_count: int
    bytes: int
    reading: Keys  # the format, the columns, and the other keys that say which records it has
    tokenizer: str  # a fingerprint of the tokenizer and the chat templates, or ""
    revision: str
    access: str  # how its files are entered: see access.py
    weight: str  # in words
    exact_share: str  # as `SourceSpec.exact_share`
    excluded: str = ""  # a fingerprint of its exclusions, "" if it has none, or `NOT_KNOWN`


def identity_of(
    task: Task, listing: Listing, token_files: TokenFileSettings, usual_task: str
) -> SourceIdentity:
    """Returns the identity of the source that `task` is bound to.

    `usual_task` is the name of the task that the config gives to a source with none of its own.
    """
    spec = task.inputs.spec
    identity = SourceIdentity(
        reading=_reading(task, listing, token_files, usual_task),
        tokenizer=tokenizer_fingerprint(task),
        revision=listing.revision,
        weight=spec.share_text,
        exact_share=spec.exact_share,
        **_fields_of_files(listing),
    )
    if spec.dataset is not None:
        # Its stand-in for a path has the source's name, which may change. Only its length counts.
        return identity._replace(files=order.fingerprint(identity.bytes))
    return identity


def with_files(identity: SourceIdentity, listing: Listing) -> SourceIdentity:
    """Returns the identity that the same source has with the files of `listing`."""
    return identity._replace(**_fields_of_files(listing))


def _fields_of_files(listing: Listing) -> Keys:
    return {
        "files": listing.fingerprint(),
        "sample": listing.sample,
        "checksums": listing.checksums(),
        "access": listing.access,
        "file_count": len(listing.files),
        "bytes": sum(file.size for file in listing.files),
    }


def _reading(task: Task, listing: Listing, token_files: TokenFileSettings, usual_task: str) -> Keys:
    """Returns the settings that say which records a source has.

    States hold these names and values, so none may be spelt anew. Most are left out where they have
    their default, so that a new one does not make every old state differ.
    """
    inputs = task.inputs
    spec = inputs.spec
    reading: Keys = {"format": listing.format, "tokenize": inputs.tokenizes}
    if listing.is_token_file:
        reading |= token_files.changed()
    if not inputs.file_class.ids_only:
        reading["columns"] = ",".join(spec.columns)
    if spec.slice:
        start, stop = spec.slice
        reading["slice"] = f"{float(start):g}:{float(stop):g}"
    if spec.holdout:
        reading["holdout"] = f"{spec.holdout:g}"
    if spec.fim:
        reading["fim"] = spec.fim.text
    if spec.is_held_out:
        reading["is_held_out"] = True
    if inputs.settings.name != usual_task:
        reading["task"] = inputs.settings.name
    return reading | spec.preset.keys_fixed_at_resume(task)
