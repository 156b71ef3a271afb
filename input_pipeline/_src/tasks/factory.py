"""The table of tasks, and what makes each source's task."""

import threading
from collections.abc import Sequence

from ..base import ConfigError, order
from ..config import SourceSpec, TaskSettings
from ..formats import FORMATS, Listing, Manifest
from ..storage import Storage
from ..tokenizers import TokenizerLoader
from .dpo import DpoTask
from .pretrain import PretrainTask
from .sft import SftTask
from .task import RowFormat, Task, TaskInputs

TASKS: dict[str, type[Task]] = {"pretrain": PretrainTask, "sft": SftTask, "dpo": DpoTask}


def _kind(settings: TaskSettings, source: SourceSpec) -> type[Task]:
    return source.task if isinstance(source.task, type) else TASKS[source.task or settings.name]


def row_format_of(settings: TaskSettings, sources: Sequence[SourceSpec]) -> RowFormat:
    """The one that all these sources have, since they share batches."""
    first, *others = (_kind(settings, source).row_format(settings.of(source)) for source in sources)
    for source, other in zip(sources[1:], others, strict=True):
        if (type(other), other.fields) != (type(first), first.fields):
            raise ConfigError(
                f"The tasks of the sources {sources[0].name!r} and {source.name!r} make different columns, so they "
                "cannot share a run. Give them tasks with the same fields."
            )
    return first


class TaskFactory:
    """Training and evaluation share one, so that they use one revision of the tokenizer and load it once."""

    def __init__(self, settings: TaskSettings, sources: Sequence[SourceSpec], storage: Storage) -> None:
        self._settings, self._lock = settings, threading.Lock()
        self.tokenizer, self.row_format = TokenizerLoader(settings.tokenizer, storage), row_format_of(settings, sources)
        self.revision = ""  # of a tokenizer on the Hub, once the hosts have agreed on one

    def pin(self, revision: str) -> None:
        """Later tasks use this revision of a tokenizer on the Hub."""
        self.revision = revision or self.revision
        if revision not in ("", self.tokenizer.revision):
            self.tokenizer = TokenizerLoader(self._settings.tokenizer, self.tokenizer.storage, revision)

    def make(self, source: SourceSpec, listing: Listing) -> Task:
        with self._lock:
            if listing.manifest and listing.manifest["tokenizer"]:
                self._check_prepared(source, listing.manifest)
            inputs = TaskInputs(source, FORMATS[listing.format], self._settings.of(source), self.tokenizer)
            return _kind(self._settings, source)(inputs)

    def _check_prepared(self, source: SourceSpec, manifest: Manifest) -> None:
        if self._settings.tokenizer.path and manifest["tokenizer"] != self.tokenizer.files.fingerprint:
            raise ConfigError(
                f"{source.key} was prepared with the tokenizer {manifest.get('tokenizer_name')!r}, but "
                f"tokenizer_path={self.tokenizer.files.path!r} is another. Prepare it again, or use that tokenizer."
            )
        for key in ("add_bos", "add_eos"):
            if (used := manifest.get(key)) != getattr(self._settings, key):
                raise ConfigError(f"{source.key} was prepared with {key}={used}. Set that, or prepare again.")


def tokenizer_fingerprint(task: Task) -> str:
    """Of the tokenizer and the templates that a source goes through, or "" if it holds ids."""
    if not task.inputs.tokenizes:
        return ""
    files, reference = task.inputs.tokenizer.files, task.inputs.tokenizer.reference
    return order.fingerprint(files.fingerprint, reference.bos, reference.eos, *task.template_texts.values())
