"""Chooses and makes each source's task."""

import threading
from collections.abc import Sequence

from ..base import ConfigError, order
from ..config import MEGATRON, MLPERF, OLMO, SourceSpec, TaskSettings
from ..formats import FORMATS
from ..rows import RowFormat
from ..tasks import (
    BlockDiffusion,
    Distillation,
    DpoTask,
    LabelledIds,
    MaxTextVision,
    MegatronSamples,
    MlperfDocuments,
    MlperfEvaluation,
    OlmoRows,
    PreparedChats,
    PretrainTask,
    SftTask,
    Task,
    TaskInputs,
    WithExtraColumns,
)
from ..tokenizers import TokenizerLoader
from .listing import Listing
from .prepared import Manifest


def _prototype(
    settings: TaskSettings, source: SourceSpec, manifest: Manifest | None = None
) -> Task:
    """`settings` are those of the source."""
    task: Task
    if source.has_user_task:
        task = source.task
    elif manifest and manifest.get("chats") and settings.name != "dpo":
        task = PreparedChats()
    elif settings.name == MEGATRON:
        task = MegatronSamples(settings.unlearnt_input)
    elif settings.name == OLMO:
        task = OlmoRows()
    elif settings.name == MLPERF:
        task = (MlperfDocuments if source.dataset is None else MlperfEvaluation)(
            source.is_one_stream, *settings.eos_and_pad
        )
    elif settings.name == "vision":
        task = MaxTextVision(settings.vision)
    elif settings.name == "distillation":
        task = Distillation(*settings.teacher or ())
    elif settings.name == "sft":
        task = SftTask() if source.tokenize else LabelledIds()
    else:
        task = DpoTask() if settings.name == "dpo" else PretrainTask()
    if settings.diffusion:
        task = BlockDiffusion(task, settings.diffusion)
    return WithExtraColumns(task, settings.extra_columns) if settings.extra_columns else task


def row_format_of(settings: TaskSettings, sources: Sequence[SourceSpec]) -> RowFormat:
    """The one that all these sources have, since they share batches."""

    def outline(rows: RowFormat) -> object:
        return (
            type(rows),
            rows.fields,
            rows.packs,
            [each.__func__ for each in getattr(rows, "finishes", ())],
        )

    first, *others = (
        _prototype(own := settings.of(source), source).row_format(own) for source in sources
    )
    for source, other in zip(sources[1:], others, strict=True):
        if outline(other) != outline(first):
            raise ConfigError(
                f"The tasks of the sources {sources[0].name!r} and {source.name!r} make different columns, so they "
                "cannot share a run. Give them tasks with the same fields."
            )
    first.check_size()
    return first


class TaskFactory:
    """Training and evaluation share one, so that they use one revision of the tokenizer and load it once."""

    def __init__(self, settings: TaskSettings, tokenizer: TokenizerLoader) -> None:
        self._settings, self.tokenizer, self._lock = settings, tokenizer, threading.Lock()
        self.revision = ""  # of a tokenizer on the Hub, once the hosts have agreed on one

    def pin(self, revision: str) -> None:
        """Later tasks use this revision of a tokenizer on the Hub."""
        self.revision = revision or self.revision
        if revision not in ("", self.tokenizer.revision):
            self.tokenizer = TokenizerLoader(
                self._settings.tokenizer, self.tokenizer.storage, revision
            )

    def make(self, source: SourceSpec, listing: Listing) -> Task:
        with self._lock:
            if listing.manifest and listing.manifest["tokenizer"]:
                self._check_prepared(source, listing.manifest)
            inputs = TaskInputs(
                source, FORMATS[listing.format], self._settings.of(source), self.tokenizer
            )
            return _prototype(inputs.settings, source, listing.manifest).bound(inputs)

    def _check_prepared(self, source: SourceSpec, manifest: Manifest) -> None:
        if (
            self._settings.tokenizer.path
            and manifest["tokenizer"] != self.tokenizer.files.fingerprint
        ):
            raise ConfigError(
                f"{source.key} was prepared with the tokenizer {manifest.get('tokenizer_name')!r}, but "
                f"tokenizer_path={self.tokenizer.files.path!r} is another. Prepare it again, or use that tokenizer."
            )
        for key in () if manifest.get("chats") else ("add_bos", "add_eos"):
            if (used := manifest.get(key)) != getattr(self._settings, key):
                raise ConfigError(
                    f"{source.key} was prepared with {key}={used}. Set that, or prepare again."
                )


def tokenizer_fingerprint(task: Task) -> str:
    """Of the tokenizer and the templates that a source goes through, or "" if it holds ids."""
    if not task.inputs.tokenizes:
        return ""
    files, reference = task.inputs.tokenizer.files, task.inputs.tokenizer.reference
    return order.fingerprint(
        files.fingerprint, reference.bos, reference.eos, *task.template_texts.values()
    )
