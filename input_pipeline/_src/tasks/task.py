"""What a task must offer. `Task` is public, and docs/tasks.md is its guide."""

import abc
import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ..base import ConfigError, PipelineError, describe
from ..config import SourceSpec, TaskSettings
from ..formats import Column, DataFile, Record, RecordBatch
from ..rows import Array, CausalRows, Documents, Field, RowFormat, documents_of
from ..tokenizers import RunTokenizer, TokenizerLoader
from .images import StoredImage, images_of

Values = Any
"""What a task took from each record: a list of values of its own choice, or a `Ragged` of ids."""


class TaskInputs(NamedTuple):
    spec: SourceSpec
    file_class: type[DataFile]
    settings: TaskSettings
    tokenizer: TokenizerLoader

    @property
    def tokenizes(self) -> bool:
        return self.spec.tokenize and not self.file_class.ids_only


class Task(abc.ABC):
    """Turns the records of a source into documents. Each reader and worker has a copy, which several threads use."""

    fields: Sequence[Field] = ()
    """The columns that it adds to the batch, or puts in the place of the usual ones."""
    packs: bool = True
    """Whether its documents may share a row. With a field for the row, they never do."""
    is_random: bool = True
    """Whether `read` needs its generator."""

    def setup(self) -> None:  # noqa: B027
        """Runs once on each copy, before any record. It may use `tokenizer`, `row_length` and `data_columns`."""

    @abc.abstractmethod
    def read(self, record: Record, rng: Any) -> Any:
        """Returns a document, a list of documents, or None to leave the record out.

        It raises `DataError` for a bad record.
        A document is a mapping with `tokens`, perhaps `learnt`, and the task's fields. `rng` is a NumPy generator that
        depends only on the seed, the epoch and the record.
        """

    def encode(self, values: Values) -> Sequence[Any] | Documents:
        """For work that is quicker in bulk: `read` may give anything, which this turns into documents.

        It returns a document, or a list of them, for each value.
        """
        return values

    def load(self, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        """The arrays of one row's late fields, from what its document holds under their names."""
        raise ConfigError(
            f"The task {type(self).__name__} has a late field, but no method `load`. Write one."
        )

    def columns(self, batch: dict[str, Array]) -> dict[str, Array]:
        """The last word on the batch. JAX traces it on some of the rows, on a copy that has had no `setup`."""
        return batch

    @property
    def tokenizer(self) -> RunTokenizer:
        if not self.inputs.tokenizes:
            raise ConfigError(
                f"{type(self).__name__} uses the tokenizer. Set {self.inputs.spec.tokenize_key}=true."
            )
        return RunTokenizer(self.inputs.tokenizer)

    @property
    def row_length(self) -> int:
        return self.inputs.settings.row_length

    @property
    def data_columns(self) -> tuple[str, ...]:
        return self.inputs.spec.columns

    @staticmethod
    def images(value: Any) -> list[StoredImage]:
        """The images in a column's value, still encoded. One that cannot be decoded makes the record bad."""
        return images_of(value)

    # The rest is private: how the pipeline drives a task, and short cuts for speed.

    inputs: TaskInputs  # These three exist once it is bound.
    rows: RowFormat
    prototype: "Task"
    reads_token_files = False  # whether bare ids are enough for it
    holds_the_gil = True  # whether most of its work is in Python, so that threads cannot share it
    runs_in_workers = True
    template_texts: Mapping[str, str] = {
        "default": ""
    }  # the texts that shape its tokens, which a state must check

    def row_format(self, settings: TaskSettings) -> RowFormat:
        """Every host calls this, also one that reads nothing and has no tokenizer."""
        if not all(isinstance(field, Field) for field in self.fields):
            raise ConfigError(
                f"`fields` of the task {type(self).__name__} must be a list of ip.Field."
            )
        fields = [field.checked(type(self).__name__) for field in self.fields]
        finish = None if type(self).columns is Task.columns else self.columns
        return CausalRows(settings.row_length, *fields, packs=self.packs, finish=finish)

    def bound(self, inputs: TaskInputs) -> Self:
        """A copy for one source."""
        if inputs.file_class.ids_only and not self.reads_token_files:
            problem = f"{inputs.spec.key} is a token file, which the task {inputs.settings.name} cannot use."
            raise ConfigError(f"{problem} Give the records.")
        if inputs.file_class.ids_only and (inputs.spec.filters or inputs.spec.exclusions):
            key = (
                inputs.spec.exclusions[0].key if inputs.spec.exclusions else inputs.spec.filters_key
            )
            raise ConfigError(
                f"{key} needs columns, but {inputs.spec.key} is a token file. Give it to other sources."
            )
        task = copy.copy(self)
        private = {"inputs": inputs, "prototype": self, "rows": self.row_format(inputs.settings)}
        vars(task).update(private)
        try:
            task.setup()
        except PipelineError:
            raise
        except Exception as error:
            raise ConfigError(
                f"`setup` of the task {type(self).__name__} raised {describe(error)}."
            ) from error
        for name in (
            name
            for name in private
            if name in vars(self) or getattr(task, name) is not private[name]
        ):
            raise ConfigError(
                f"The task {type(self).__name__} sets self.{name}, which the pipeline uses. Rename it."
            )
        return task

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A worker binds its own to the same inputs, less the user's objects that it has no use for."""
        if "prototype" not in vars(self):
            return super().__reduce_ex__(protocol)
        spec = self.inputs.spec._replace(weight=None, dataset=None)
        return Task.bound, (self.prototype, self.inputs._replace(spec=spec))

    def read_all(self, batch: RecordBatch) -> Column | None:
        """What `read` would give for every record. None if any needs a closer look."""
        return None

    def documents(self, values: Values, kept_tokens: int | None = None) -> Documents:
        """If only so many tokens of each are kept, it may leave out later ones."""
        encoded = self.encode(values)
        if isinstance(encoded, Documents):
            return encoded
        name = self.inputs.settings.name
        groups: list[Sequence[Any]] = [
            each if isinstance(each, list | tuple) else [each] for each in encoded
        ]
        if len(groups) != len(values):
            raise ConfigError(
                f"`encode` of the task {name} must give one document, or one list of them, for each value."
            )
        documents = documents_of([each for group in groups for each in group], self.rows, name)
        owners = np.arange(len(groups)).repeat([len(group) for group in groups])
        return documents._replace(owners=owners)


class WrappingTask(Task):
    """Adds its fields to the documents of another task."""

    def __init__(self, inner: Task) -> None:
        self.inner, self.packs = inner, inner.packs
        self.holds_the_gil, self.runs_in_workers = inner.holds_the_gil, inner.runs_in_workers

    def setup(self) -> None:
        self.inner = self.inner.bound(self.inputs)
        self.template_texts = self.inner.template_texts

    def load(self, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.inner.load(stored)

    def row_format(self, settings: TaskSettings) -> RowFormat:
        inner, own = self.inner.row_format(settings), super().row_format(settings)
        assert isinstance(inner, CausalRows) and isinstance(own, CausalRows)
        return inner.extended(own)


def generator_of(seed: int) -> np.random.Generator:
    return np.random.Generator(np.random.Philox(key=seed))
