"""Chooses and makes each source's task."""

import threading
from collections.abc import Sequence

from ..base import ConfigError, order
from ..config import SourceSpec, TaskSettings
from ..formats import FORMATS
from ..rows import RowFormat, shared_format
from ..tasks import (
    DpoTask,
    LabelledIds,
    PreparedChats,
    PreparedPairs,
    PreparedTurns,
    PretrainTask,
    PromptTask,
    SftTask,
    Task,
    TaskInputs,
    WithExtraColumns,
    WithPreparedColumns,
)
from ..tokenizers import TokenizerLoader
from .listing import Listing
from .prepared import Manifest, has_columns
from .prepared_keys import check_prepared


def _unbound_task(
    settings: TaskSettings, source: SourceSpec, manifest: Manifest | None = None
) -> Task:
    """Returns a source's task, with all that wraps it. `settings` are those of that source."""
    task = source.preset.wrap_task(_innermost_task(settings, source, manifest))
    if settings.extra_columns and manifest and has_columns(manifest):
        return WithPreparedColumns(task, settings.extra_columns)
    if settings.extra_columns:
        return WithExtraColumns(task, settings.extra_columns)
    return task


def _innermost_task(settings: TaskSettings, source: SourceSpec, manifest: Manifest | None) -> Task:
    """Returns the task that reads a source's records. A user's own comes first."""
    if source.has_user_task:
        return source.task
    if settings.name == "dpo":
        return PreparedPairs() if manifest else DpoTask()
    if settings.name == "prompts":
        return PromptTask()
    if manifest and manifest.get("marks"):
        return PreparedTurns()
    if manifest and manifest.get("chats"):
        return PreparedChats()
    if settings.name == source.preset.task_name:
        return source.preset.make_task(source)
    if settings.name == "sft":
        return SftTask() if source.tokenize else LabelledIds()
    return PretrainTask()


def row_format_of(settings: TaskSettings, sources: Sequence[SourceSpec]) -> RowFormat:
    """Returns the format of the batches that the sources share, with the fields of them all."""
    formats = {}
    for source in sources:
        own = settings.of(source)
        formats[source.name] = _unbound_task(own, source).row_format(own)
    shared = shared_format(formats)
    shared.check_size()
    if settings.is_for_devices:
        _check_fits_devices(shared, settings)
    return shared


def _check_fits_devices(row_format: RowFormat, settings: TaskSettings) -> None:
    if settings.name == "dpo" and settings.extra_columns:
        raise ConfigError(
            "With use_dpo, only create_host_iterator gives extra_columns. Use it, or remove them."
        )
    if row_format.object_fields:
        raise ConfigError(
            f"The column {row_format.object_fields[0].name!r} holds something other than numbers, "
            "which no device can take. Use create_host_iterator, or remove it from extra_columns "
            "or the task's fields."
        )


class TaskFactory:
    """Makes the task of each source.

    Training and evaluation share one, so that they load the tokenizer once, at one revision.
    """

    def __init__(self, settings: TaskSettings, tokenizer: TokenizerLoader) -> None:
        self.tokenizer = tokenizer
        self.revision = ""  # of a tokenizer on the Hub, once the hosts have agreed on one
        self._settings = settings
        self._lock = threading.Lock()

    def pin(self, revision: str) -> None:
        """Makes later tasks use this revision of a tokenizer on the Hub. "" changes nothing."""
        if not revision:
            return
        self.revision = revision
        if revision != self.tokenizer.revision:
            storage = self.tokenizer.storage
            self.tokenizer = TokenizerLoader(self._settings.tokenizer, storage, revision)

    def make(self, source: SourceSpec, listing: Listing) -> Task:
        """Returns a task that is bound to the source, and has had its `setup`."""
        with self._lock:
            if listing.manifest:
                check_prepared(source, listing.manifest, self._settings.of(source), self.tokenizer)
            inputs = TaskInputs(
                spec=source,
                file_class=FORMATS[listing.format],
                settings=self._settings.of(source),
                tokenizer=self.tokenizer,
            )
            return _unbound_task(inputs.settings, source, listing.manifest).bound(inputs)


def tokenizer_fingerprint(task: Task) -> str:
    """Returns a fingerprint of a source's tokenizer and templates, or "" if it holds ids."""
    if not task.inputs.tokenizes:
        return ""
    tokenizer = task.inputs.tokenizer
    return order.fingerprint(
        tokenizer.files.fingerprint,
        tokenizer.reference.bos,
        tokenizer.reference.eos,
        *task.template_texts.values(),
    )
