"""Works out what tells a source from any other, for its state."""

from typing import NamedTuple

from ..base import order
from ..config import MLPERF, Keys, TokenFileSettings
from ..tasks import Task
from .listing import Listing
from .task_factory import tokenizer_fingerprint


class SourceIdentity(NamedTuple):
    """What tells one source from another, and must be the same at a resume. Only `weight` may change."""

    files: str  # a fingerprint of their relative names and sizes
    sample: str  # a fingerprint of how some begin, or ""
    checksums: str  # a fingerprint of the store's checksums of them, or ""
    file_count: int
    bytes: int
    reading: Keys  # the format, the columns, and the other keys that say which records it has
    tokenizer: str  # a fingerprint of the tokenizer and the chat templates, or ""
    revision: str
    weight: str


def identity_of(
    task: Task, listing: Listing, token_files: TokenFileSettings, usual_task: str
) -> SourceIdentity:
    """`usual_task` is the name of the task that the config gives to a source with none of its own."""
    identity = SourceIdentity(
        reading=_reading(task, listing, token_files, usual_task),
        tokenizer=tokenizer_fingerprint(task),
        revision=listing.revision,
        weight=task.inputs.spec.share_text,
        **_of_files(listing),
    )
    if (
        task.inputs.spec.dataset is not None
    ):  # Its placeholder path has the source's name, so only its length counts.
        return identity._replace(files=order.fingerprint(identity.bytes))
    return identity


def with_files(identity: SourceIdentity, listing: Listing) -> SourceIdentity:
    return identity._replace(**_of_files(listing))


def _of_files(listing: Listing) -> Keys:
    return {
        "files": listing.fingerprint(),
        "sample": listing.sample,
        "checksums": listing.checksums(),
        "file_count": len(listing.files),
        "bytes": sum(file.size for file in listing.files),
    }


def _reading(task: Task, listing: Listing, token_files: TokenFileSettings, usual_task: str) -> Keys:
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
    if spec.is_held_out:
        reading["is_held_out"] = True
    if inputs.settings.name != usual_task:
        reading["task"] = inputs.settings.name
    if spec.megatron:
        reading["data_shuffle_seed"] = spec.megatron.seed
        reading["mmap_npy_split"] = list(spec.megatron.split)
        reading["weights"] = [part.weight for part in spec.megatron.parts]
        reading["blend_index_dir"] = bool(spec.megatron.blend_folder)
    if (
        spec.megatron or spec.olmo
    ):  # Their records are rows, so a new length would make other records.
        reading["max_target_length"] = task.row_length
    if inputs.settings.name == MLPERF:
        reading["use_stream_chunking"] = spec.is_one_stream
    return reading
