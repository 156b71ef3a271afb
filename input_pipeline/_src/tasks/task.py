"""What a task must offer. `Task` is public, and docs/tasks.md is its guide."""

import abc
import copy
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from ..base import ConfigError, PipelineError, describe
from ..config import TaskSettings
from ..formats import Column, Record, RecordBatch, TypedColumn
from ..rows import Array, CausalRows, Documents, Field, RowFormat, documents_of
from .chat.tokenizer import ChatTokenizer
from .images import StoredImage, images_of
from .inputs import TaskInputs, Values


class Task(abc.ABC):
    """Turns the records of a source into documents.

    A subclass must write `read`, and all else is optional. Each reader and worker has a copy of
    the task, which several threads may use at once.

    Example:
        class Reversed(ip.Task):
            def read(self, record, rng):
                return {"tokens": self.tokenizer.encode(record["text"][::-1])}
    """

    fields: Sequence[Field] = ()
    """The columns that it adds to the batch, or puts in the place of the usual ones."""
    packs: bool = True
    """Whether its documents may share a row. With a field for the row, they never do."""
    is_random: bool = True
    """Whether `read` needs its generator."""

    def setup(self) -> None:  # noqa: B027
        """Runs once on each copy, before any record.

        It may use `tokenizer`, `row_length` and `data_columns`.
        """

    @abc.abstractmethod
    def read(self, record: Record, rng: Any) -> Any:
        """Returns a document, a list of documents, or None to leave the record out.

        A document is a mapping with `tokens`, perhaps `learnt`, and the task's fields.

        Args:
            record: the record's columns by name.
            rng: a NumPy generator that depends only on the seed, the epoch and the record.

        Raises:
            DataError: if the record is bad.
        """

    def encode(self, values: Values) -> Sequence[Any] | Documents:
        """Turns what `read` gave for many records into documents, for work that is quicker in bulk.

        With this method, `read` may give anything. It returns a document, or a list of them, for
        each value.
        """
        return values

    def load(self, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        """Makes the arrays of a row's late fields from what its document has under their names."""
        raise ConfigError(
            f"The task {type(self).__name__} has a late field, but no method `load`. Write one."
        )

    def columns(self, batch: dict[str, Array]) -> dict[str, Array]:
        """Changes the finished batch, on the devices.

        JAX traces it on some of the rows, on a copy of the task that has had no `setup`.
        """
        return batch

    @property
    def tokenizer(self) -> ChatTokenizer:
        """The run's tokenizer."""
        if not self.inputs.tokenizes:
            raise ConfigError(
                f"{type(self).__name__} uses the tokenizer. "
                f"Set {self.inputs.spec.tokenize_key}=true."
            )
        return ChatTokenizer(self.inputs.tokenizer, self.inputs.settings.template)

    @property
    def row_length(self) -> int:
        """The value of `max_target_length`."""
        return self.inputs.settings.row_length

    @property
    def data_columns(self) -> tuple[str, ...]:
        """The columns that the config names for this source."""
        return self.inputs.spec.columns

    @staticmethod
    def images(value: Any) -> list[StoredImage]:
        """Lists the images in a column's value, still encoded.

        One that cannot be decoded makes the record bad.
        """
        return images_of(value)

    # The rest is private: how the pipeline drives a task, and short cuts for speed.

    # `bound` sets these three.
    inputs: TaskInputs
    rows: RowFormat
    prototype: "Task"  # the task as it was given, of which this one is a copy

    reads_token_files = False  # whether bare ids are enough for it
    holds_the_gil = True  # whether most of its work is in Python, so that threads cannot share it
    # The chat templates that shape its tokens, by name. A state checks them.
    template_texts: Mapping[str, str] = {"default": ""}

    def row_format(self, settings: TaskSettings) -> RowFormat:
        """Describes its rows. Every host calls this, even one that has no tokenizer."""
        if not all(isinstance(field, Field) for field in self.fields):
            raise ConfigError(
                f"`fields` of the task {type(self).__name__} must be a list of ip.Field."
            )
        fields = [field.checked(type(self).__name__) for field in self.fields]
        finish = None
        if type(self).columns is not Task.columns:
            finish = self.columns
        return CausalRows(settings.row_length, *fields, packs=self.packs, finish=finish)

    def bound(self, inputs: TaskInputs) -> Self:
        """Makes a copy of the task for one source, and runs its `setup`."""
        if inputs.file_class.ids_only:
            _check_token_file(self, inputs)
        task = copy.copy(self)
        reserved = {"inputs": inputs, "prototype": self, "rows": self.row_format(inputs.settings)}
        vars(task).update(reserved)
        try:
            task.setup()
        except PipelineError:
            raise
        except Exception as error:
            raise ConfigError(
                f"`setup` of the task {type(self).__name__} raised {describe(error)}."
            ) from error
        for name, value in reserved.items():
            if name in vars(self) or getattr(task, name) is not value:
                raise ConfigError(
                    f"The task {type(self).__name__} sets self.{name}, which the pipeline uses. "
                    "Rename it."
                )
        return task

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickles a bound task as its prototype and inputs, so that a worker binds its own.

        The user's schedule and data set stay behind, since a worker has no use for them.
        """
        if "prototype" not in vars(self):
            return super().__reduce_ex__(protocol)
        spec = self.inputs.spec._replace(weight=None, dataset=None)
        return Task.bound, (self.prototype, self.inputs._replace(spec=spec))

    def read_all(self, batch: RecordBatch) -> Column | TypedColumn | None:
        """Gives what `read` would for every record, or None if any needs a closer look."""
        return None

    def documents(self, values: Values, kept_tokens: int | None = None) -> Documents:
        """Encodes values into documents.

        If only `kept_tokens` of each document will be used, it may leave out the later ones.
        """
        encoded = self.encode(values)
        if isinstance(encoded, Documents):
            return encoded
        name = self.inputs.settings.name
        groups = [_as_list(each) for each in encoded]
        if len(groups) != len(values):
            raise ConfigError(
                f"`encode` of the task {name} must give one document, or one list of them, for "
                "each value."
            )
        documents = documents_of([each for group in groups for each in group], self.rows, name)
        owners = np.arange(len(groups)).repeat([len(group) for group in groups])
        return documents._replace(owners=owners)


class WrappingTask(Task):
    """Adds its fields to the documents of another task.

    It reads record by record. To take whole columns or token files, a subclass must also pass on
    the inner task's `read_all` and `reads_token_files`.
    """

    def __init__(self, inner: Task) -> None:
        self.inner = inner
        self.packs = inner.packs
        self.holds_the_gil = inner.holds_the_gil

    def setup(self) -> None:
        self.inner = self.inner.bound(self.inputs)
        self.template_texts = self.inner.template_texts

    def load(self, stored: Mapping[str, Any]) -> Mapping[str, Any]:
        return self.inner.load(stored)

    def row_format(self, settings: TaskSettings) -> RowFormat:
        inner = self.inner.row_format(settings)
        own = super().row_format(settings)
        if not isinstance(inner, CausalRows):
            raise ConfigError(
                f"{type(self).__name__} changes documents, so it cannot go with the task "
                f"{settings.name}. Turn one of them off."
            )
        assert isinstance(own, CausalRows)
        return inner.extended(own)


def generator_of(seed: int) -> np.random.Generator:
    """Makes the generator that `Task.read` gets for a record with this seed."""
    return np.random.Generator(np.random.Philox(key=seed))


def _check_token_file(task: Task, inputs: TaskInputs) -> None:
    """Refuses a file of bare ids if the task, a filter or an exclusion needs columns."""
    spec = inputs.spec
    if not task.reads_token_files:
        raise ConfigError(
            f"{spec.key} is a token file, which the task {inputs.settings.name} cannot use. "
            "Give the records."
        )
    has_columns = inputs.file_class.has_schema  # Prepared data keeps some beside its tokens.
    if (spec.filters or spec.exclusions) and not has_columns:
        key = spec.exclusions[0].key if spec.exclusions else spec.filters_key
        raise ConfigError(
            f"{key} needs columns, but {spec.key} is a token file. Give it to other sources."
        )


def _as_list(documents: Any) -> Sequence[Any]:
    if isinstance(documents, list | tuple):
        return documents
    return [documents]
