"""Works out all that decides the output of one source, before anything is written."""

import contextlib
import dataclasses
import hashlib
import os
import sys
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base import ConfigError, DataError, order, redact, suggest
from ..config import PackingSettings, load_object
from ..formats import (
    FORMATS,
    BadRecord,
    ReadOptions,
    RecordBatch,
    Scalars,
    stored_names,
)
from ..rows import RowFormat, RowRules
from ..sources import (
    MANIFEST_VERSION,
    Counts,
    Manifest,
    Source,
    first_records,
    options_of,
    steps_of,
    tokenizer_fingerprint,
)
from ..sources.prepared_keys import document_fields
from ..storage import Storage
from ..tasks import MarkedReplies, WholePairs
from ..windows import SourceFiles, WindowMaker
from ..workers import code_fingerprint, is_users_module
from .encoding import ChunkEncoder, EncodedChunk
from .parts import Part, PartSizes, cut_into_parts
from .reading import Chunk, read_part

USER_FILES = "user_files"
"""The manifest's key for the hashes of the files that the user's code has read, by path."""

_TASKS = ("pretrain", "sft", "dpo")
_MOST_NARROW_IDS = 1 << 16
_SAMPLED_RECORDS = 256
# Documents stay whole. Rows are made when the data is read.
_NO_ROWS = RowRules(RowFormat(1 << 40), PackingSettings("none", 0, False))


@dataclass(frozen=True)
class Preparation:
    """One source and its folder. It is pickled for whoever makes its parts."""

    folder: str
    parts: Sequence[Part]
    block_bytes: int
    encoder: ChunkEncoder
    manifest: Manifest

    @property
    def source(self) -> Source:
        return self.encoder.maker.source

    @property
    def storage(self) -> Storage:
        return self.encoder.maker.storage

    @property
    def max_bad_records(self) -> int:
        return self.source.settings.schedule.max_bad_records

    def with_user_files(self, hashes: Mapping[str, str]) -> "Preparation":
        """Notes these files in the manifest, if the source runs any of the user's code."""
        if not hashes or not _user_modules(self):
            return self
        return dataclasses.replace(self, manifest=self.manifest | {USER_FILES: dict(hashes)})

    def read(self, part: int) -> Generator[Chunk, None, None]:
        options = self.encoder.maker.files.options._replace(columns=self.encoder.wanted)
        return read_part(
            self.parts[part], SourceFiles(self.source.layout, options), self.block_bytes
        )


def plan_preparation(
    source: Source, storage: Storage, folder: str, seed: int, keep_columns: Sequence[str]
) -> Preparation:
    """Cuts a source into parts, and tries its first records. `seed` is for random transforms."""
    _refuse_what_would_be_lost(source)
    assert source.task is not None
    inputs = source.task.inputs
    names = _kept_names(source, keep_columns)
    options = options_of(source.spec, source.settings, storage)
    stored = [each for name in names for each in stored_names(name)]
    wanted = options.columns._replace(extra=tuple(dict.fromkeys([*options.columns.extra, *stored])))
    first_values = _first_values(source, options._replace(columns=wanted), names)
    kept_names = [name for name in names if name not in first_values.missing]

    # A chat keeps its mask even if prompts are learnt, since some replies may carry no loss.
    has_masks = inputs.settings.name == "sft"
    is_narrow = inputs.tokenizes and inputs.tokenizer.reference.size <= _MOST_NARROW_IDS
    dtype: np.dtype = np.dtype("<i4")
    if is_narrow and not has_masks:
        dtype = np.dtype("<u2")
    source = _with_marks(source)
    encoder = ChunkEncoder(
        maker=WindowMaker(source, source.layout, storage, _NO_ROWS),
        seed=seed,
        dtype=dtype,
        has_masks=has_masks,
        kept_kinds={name: _kind_of(first_values.columns[name]) for name in kept_names},
        wanted=wanted,
    )
    sizes = PartSizes()
    preparation = Preparation(
        folder=folder,
        parts=cut_into_parts(source.listing.files, sizes),
        block_bytes=sizes.block,
        encoder=encoder,
        manifest={},
    )
    return dataclasses.replace(preparation, manifest=_manifest(preparation, first_values.are_text))


def refuse_unknown_columns(preparations: Sequence[Preparation], names: Sequence[str]) -> None:
    """Refuses a column of --keep-columns that no source has. Some of a mixture may lack it."""
    for name in names:
        if any(name in each.encoder.kept_kinds for each in preparations):
            continue
        first = preparations[0]
        options = first.encoder.maker.files.options
        batch = _first_readable_records(first.source, options)
        file_class = FORMATS[first.source.listing.format]
        rows = file_class.decode(batch, options.columns._replace(names=None))
        known = {str(each) for row in rows if isinstance(row, Mapping) for each in row}
        advice = suggest(name, known) or (
            " Check its name. If only later records have it, give the first a null for it."
        )
        raise ConfigError(
            f"--keep-columns has {name!r}, but no source has that column in its first records."
            f"{advice}"
        )


def refuse_bad_records(counts: Counts, limit: int, blames_the_keys: bool = False) -> None:
    """Raises if more records are bad than `max_bad_records` allows."""
    if counts.bad <= limit:
        return
    if blames_the_keys:
        raise ConfigError(counts.problems[0])
    so_far = ""
    if counts.bad > 1:
        so_far = f" {counts.bad:,} bad records are known so far."
    raise DataError(
        f"{counts.problems[0]}{so_far} Mend the data, or raise max_bad_records from {limit}."
    )


def _refuse_what_would_be_lost(source: Source) -> None:
    spec = source.spec
    assert source.task is not None
    if spec.has_user_task:
        raise ConfigError(
            f"prepare would fix one draw of the task of {spec.name!r}, and lose its fields."
        )
    settings = source.task.inputs.settings
    if settings.name not in _TASKS:
        raise ConfigError(
            f"prepare stores text, chats and pairs, but {spec.name!r} has the task "
            f"{settings.name}. Train on its records as they are."
        )
    for name, dtype in settings.extra_columns.items():
        if settings.name == "dpo" or dtype not in ("int32", "float32"):
            raise ConfigError(
                "prepare stores extra_columns as numbers for the tokens of a text or a chat, "
                f"which {name!r} is not. Remove it, or train on the records as they are."
            )
    if source.task.inputs.file_class.ids_only:
        raise ConfigError(f"{spec.key} names token files, which need no preparing. Train on them.")


def _kept_names(source: Source, keep_columns: Sequence[str]) -> list[str]:
    filtered = [condition.column for group in source.spec.filters for condition in group]
    excluded = [exclusion.column for exclusion in source.spec.exclusions]
    return sorted({*filtered, *excluded, *keep_columns})


def _first_values(source: Source, options: ReadOptions, names: Sequence[str]) -> Scalars:
    """Takes the columns to keep from the source's first records."""
    if not names:
        return Scalars.of_rows([], names)
    batch = _first_readable_records(source, options)
    if not len(batch):
        return Scalars.of_rows([], names)
    file_class = FORMATS[source.listing.format]
    return file_class.scalars(batch, dict.fromkeys(names, str), options.columns)


def _first_readable_records(source: Source, options: ReadOptions) -> RecordBatch:
    batch = first_records(source.listing, options)
    if not batch.stored:
        return batch
    return batch.take(np.flatnonzero([type(item) is not BadRecord for item in batch.stored]))


def _kind_of(values: Any) -> type:
    """Returns the type that a format should try first for a column that begins so."""
    import pyarrow as pa

    if isinstance(values, list):
        return str
    if pa.types.is_integer(values.type):
        return int
    if pa.types.is_floating(values.type):
        return float
    if pa.types.is_boolean(values.type):
        return bool
    return str


def _with_marks(source: Source) -> Source:
    """Gives pairs and chats a task that keeps what a later run needs to fit them to its rows."""
    assert source.task is not None
    inputs = source.task.inputs
    if inputs.settings.name == "dpo":
        return dataclasses.replace(source, task=WholePairs().bound(inputs))
    if inputs.settings.name == "sft" and inputs.tokenizes and source.long_records == "whole_turns":
        return dataclasses.replace(source, task=MarkedReplies(source.task.prototype).bound(inputs))
    return source


def _manifest(preparation: Preparation, columns_are_text: bool) -> Manifest:
    encoder = preparation.encoder
    task = encoder.maker.task
    settings = task.inputs.settings
    manifest: Manifest = {
        "version": MANIFEST_VERSION,
        "parts": len(preparation.parts),
        "source": _fingerprint(preparation),
        "sample": _digest(_sample(preparation)),
        "tokenizer": "",
        "tokenizer_name": "",
        "add_bos": settings.add_bos,
        "add_eos": settings.add_eos,
        "chats": "",
        "pairs": isinstance(task, WholePairs),
        "marks": isinstance(task, WholePairs | MarkedReplies),
        "columns": list(encoder.kept_kinds),
        "columns_are_text": columns_are_text,
        "extra_columns": list(settings.extra_columns),
        "applied": steps_of(preparation.source.spec),
    }
    if task.inputs.tokenizes:
        files = task.inputs.tokenizer.files
        manifest["tokenizer"] = files.fingerprint
        manifest["tokenizer_name"] = os.path.basename(redact(files.path).rstrip("/"))
    if encoder.has_masks:
        manifest["chats"] = tokenizer_fingerprint(task) or "ids"
    return manifest


def _fingerprint(preparation: Preparation) -> str:
    """Hashes the files, and the keys that decide which documents are in which part."""
    source = preparation.source
    maker = preparation.encoder.maker
    settings = maker.task.inputs.settings
    listing = source.listing
    fields = document_fields(source.spec)
    fields.pop("transforms", None)  # Their code is hashed below.
    fields.pop("exclusions", None)  # Their values count, and not where their files lie.
    parts: list[object] = [
        listing.fingerprint(),
        listing.checksums() or listing.probe(preparation.storage),
        source.identity.reading,
        source.identity.tokenizer,
        repr(fields),
        [exclusion.column for exclusion in source.spec.exclusions],
        [hashlib.sha256(values.hashes.data).hexdigest() for values in source.excluded],
        dict(settings.extra_columns),
        preparation.parts,
    ]
    if settings.name != "pretrain":
        template = settings.template
        parts += [template.completion_only, template.arguments, template.ignored]
        parts += [settings.formatter_path, dict(settings.formatter_arguments)]
    modules = _user_modules(preparation)
    if modules:
        parts.append(code_fingerprint(modules))
    if maker.encoder.is_random:
        parts.append(preparation.encoder.seed)
    return order.fingerprint(*parts)


def _user_modules(preparation: Preparation) -> list[str]:
    """Names the modules of the source's transforms and of its formatter."""
    spec = preparation.source.spec
    settings = preparation.encoder.maker.task.inputs.settings
    modules = [type(transform).__module__ for transform in spec.transforms]
    names = list(spec.transform_names)
    if settings.formatter_path and settings.name != "pretrain":
        modules.append(load_object(settings.formatter_path, "formatting_func_path").__module__)
        names.append(settings.formatter_path)
    # The module that makes an instance may not be the one that has its class.
    return modules + [each for each in map(_module_in, names) if is_users_module(each)]


def _module_in(dotted_name: str) -> str:
    """Returns the longest start of a name that is an imported module."""
    name = dotted_name.partition(":")[0]
    while name and name not in sys.modules:
        name = name.rpartition(".")[0]
    return name


def _sample(preparation: Preparation) -> EncodedChunk | None:
    """Encodes the first records. That shows if a transform's own data has changed."""
    with contextlib.closing(preparation.read(0)) as chunks:
        chunk = next(chunks, None)
    if chunk is None:
        return None
    count = min(len(chunk.records), _SAMPLED_RECORDS)
    first = chunk._replace(records=chunk.records.take(np.arange(count)))
    sample = preparation.encoder.encode(first)
    refuse_bad_records(sample.counts, preparation.max_bad_records, sample.blames_the_keys)
    return sample


def _digest(sample: EncodedChunk | None) -> str:
    if sample is None:
        return ""
    return hashlib.sha256(sample.tokens + sample.lengths).hexdigest()[:16]
