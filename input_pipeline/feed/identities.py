"""What a state records of each source, now and in format 1."""

from typing import NamedTuple

from input_pipeline import order
from input_pipeline.config.datasets import SourceSpec
from input_pipeline.config.idle_keys import TOKEN_FILE_KEYS
from input_pipeline.config.keys import Config
from input_pipeline.rows import format1
from input_pipeline.rows.recipe import Recipe, tokenizes
from input_pipeline.schedule.state import Identity
from input_pipeline.sources.formats import READERS
from input_pipeline.sources.listing import Listing


class Identities(NamedTuple):
    now: Identity
    format_1: Identity

    def updated(self, saved: Identity) -> Identity:
        """A saved identity, with the fingerprints that have only changed their method replaced."""
        if saved.tokenizer == self.format_1.tokenizer:
            saved = saved._replace(tokenizer=self.now.tokenizer)
        if saved.files == self.format_1.files and saved.reading.startswith("dataset"):
            saved = saved._replace(files=self.now.files)
        return saved


def identities_of(spec: SourceSpec, listing: Listing, recipe: Recipe) -> Identities:
    reading = f"{listing.format} {'text' if tokenizes(spec, listing) else 'ids'}"
    if not READERS[listing.format].ids_only:
        reading += f" from {','.join(spec.columns)}"
    elif listing.manifest is None:
        values, defaults = {key: getattr(recipe.config, key) for key in TOKEN_FILE_KEYS}, Config.model_fields
        reading += "".join(f" {key}={value}" for key, value in values.items() if value != defaults[key].default)

    def identity(listing: Listing, tokenizer: str) -> Identity:
        files, size = listing.files, sum(file.size for file in listing.files)
        fingerprint, weight = listing.fingerprint(), weight_text(spec)
        return Identity(fingerprint, listing.sample, len(files), size, reading, tokenizer, listing.revision, weight)

    now = identity(listing, recipe.fingerprint(spec, listing))
    if spec.dataset is not None:  # Its made-up path has the source's name, which may change.
        now = now._replace(files=order.fingerprint(now.bytes))
    return Identities(
        now, identity(listing.with_muted or listing, now.tokenizer and format1.tokenizer_fingerprint(recipe))
    )


def weight_text(spec: SourceSpec) -> str:
    return f"weight {spec.weight.text}" if spec.weight else f"{float(spec.repetitions or 0):g} repetitions"
