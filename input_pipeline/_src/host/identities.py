"""What a state records of each source, now and in format 1."""

from typing import NamedTuple

from ..base import order
from ..config import TokenFileSettings
from ..formats import Listing
from ..schedule import SourceIdentity
from ..tasks import Task, format_1_fingerprint, tokenizer_fingerprint


class Identities(NamedTuple):
    now: SourceIdentity
    format_1: SourceIdentity

    def updated(self, saved: SourceIdentity) -> SourceIdentity:
        """A saved identity, with the fingerprints that have only changed their method replaced."""
        if saved.tokenizer == self.format_1.tokenizer:
            saved = saved._replace(tokenizer=self.now.tokenizer)
        if saved.files == self.format_1.files and saved.reading.startswith("dataset"):
            saved = saved._replace(files=self.now.files)
        return saved


def identities_of(task: Task, listing: Listing, token_files: TokenFileSettings) -> Identities:
    spec, reading = task.inputs.source, f"{listing.format} {'text' if task.inputs.tokenizes else 'ids'}"
    if not task.inputs.format.ids_only:
        reading += f" from {','.join(spec.columns)}"
    elif listing.is_token_file:
        reading += "".join(f" {key}={value}" for key, value in token_files.changed().items())

    def identity(listing: Listing, tokenizer: str) -> SourceIdentity:
        files, count, size = listing.fingerprint(), len(listing.files), sum(file.size for file in listing.files)
        return SourceIdentity(files, listing.sample, count, size, reading, tokenizer, listing.revision, spec.share_text)

    now = identity(listing, tokenizer_fingerprint(task))
    if spec.dataset is not None:  # Its made-up path has the source's name, which may change.
        now = now._replace(files=order.fingerprint(now.bytes))
    return Identities(now, identity(listing.with_muted or listing, format_1_fingerprint(task)))
