"""The hooks of `c4_mlperf`."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence

from ...base import ConfigError
from ...config import (
    Config,
    DataSettings,
    IdleKeys,
    Keys,
    PackingSettings,
    SourceSpec,
    with_data,
)
from ...formats import Record
from ...rows import RowRules, TokenFileRules
from ...tasks import Task
from ...tokenizers import TokenizerLoader
from ...windows import WindowMaker
from ..fixed_rows import FixedRowsPreset
from .evaluation import evaluation_rows
from .tasks import MlperfDocuments, MlperfEvaluation

_NO_ID = -1


@dataclasses.dataclass(frozen=True)
class MlperfPreset(FixedRowsPreset):
    """Reads one column of a TFDS data set, joins its documents, and cuts them into rows."""

    task_name = "c4_mlperf"
    refused_keys = ("packing", "max_segments_per_seq", "train_exclude")
    evaluation_inherits = False  # The usual sets hold ids for training and text for evaluation.
    why_not_prepared = (
        "prepare stores documents, and not the rows of c4_mlperf. Set dataset_type=tfds."
    )

    use_stream_chunking: bool | None = None
    eos: int = _NO_ID  # `probe` finds these two.
    pad: int = _NO_ID

    @classmethod
    def is_chosen(cls, config: Config) -> bool:
        return config.dataset_type == cls.task_name

    @classmethod
    def check_keys(cls, config: Config, sources: Sequence[SourceSpec], train: bool) -> None:
        if train and cls.is_chosen(config) and len(config.train_data_columns) > 1:
            raise ConfigError(
                f"c4_mlperf reads one column, but train_data_columns={config.train_data_columns}. "
                "Name one."
            )

    @classmethod
    def idle_keys(cls, config: Config, sources: Sequence[SourceSpec]) -> Iterator[IdleKeys]:
        yield from super().idle_keys(config, sources)
        if config.use_stream_chunking and not cls.is_chosen(config):
            yield IdleKeys(["use_stream_chunking"], "dataset_type is not c4_mlperf")

    @classmethod
    def shown_to_maxtext(cls, keys: Keys) -> Keys:
        if keys.get("dataset_type") != cls.task_name:
            return {}
        return {"dataset_type": cls.task_name}  # Only then may attention ignore the segments.

    def name_source(self, config: Config, base: SourceSpec, train: bool) -> SourceSpec:
        if not config.dataset_path:
            raise ConfigError("dataset_type=c4_mlperf has no data. Set dataset_path.")
        key = "dataset_name" if train else "eval_dataset_name"
        preset = MlperfPreset(use_stream_chunking=config.use_stream_chunking)
        spec = base._replace(key=key, dataset_type="tfds", columns=base.columns[:1], preset=preset)
        return with_data(spec, getattr(config, key), config)

    def _is_one_stream(self, spec: SourceSpec) -> bool:
        """Tells whether the documents are one stream with an EOS after each, as stored ids are."""
        if self.use_stream_chunking is None:
            return not spec.tokenize
        return self.use_stream_chunking

    @property
    def needs_probe(self) -> bool:
        return True

    def probe(
        self,
        settings: DataSettings,
        tokenizer: TokenizerLoader,
        first_records: Callable[[], list[Record]],
    ) -> Keys:
        """Finds the tokenizer's EOS and padding, which every host compiles into its program."""
        reference = tokenizer.reference
        if reference.eos is None:
            raise ConfigError(
                f"dataset_type=c4_mlperf needs an EOS, and {tokenizer.files.path} has none. "
                "Set tokenizer_path."
            )
        if reference.pad is None:
            return {"eos": reference.eos}
        return {"eos": reference.eos, "pad": reference.pad}

    def adjust(
        self, settings: DataSettings, open_source: Callable[[], WindowMaker]
    ) -> DataSettings:
        """Drops training's last partial batch, and gives evaluation a source of finished rows."""
        if settings.is_training:
            return settings._replace(schedule=settings.schedule._replace(drop_remainder=True))
        [documents] = settings.sources
        is_one_stream = self._is_one_stream(documents)
        rows = documents._replace(
            dataset=functools.partial(evaluation_rows, settings, open_source, is_one_stream),
            preset=dataclasses.replace(self, use_stream_chunking=is_one_stream),
            # All of this has been applied in making the rows.
            paths=(),
            tokenize=False,
            transforms=(),
            filters=(),
            holdout=0,
            is_held_out=False,
        )
        return settings._replace(sources=[rows])

    def make_task(self, spec: SourceSpec) -> Task:
        has_finished_rows = spec.dataset is not None  # `adjust` gave evaluation such a source.
        task_class = MlperfEvaluation if has_finished_rows else MlperfDocuments
        return task_class(is_one_stream=self._is_one_stream(spec), eos=self.eos, pad=self.pad)

    def row_rules(self, usual: RowRules, settings: DataSettings, task: Task) -> RowRules:
        """Joins the documents into rows of one segment. One stream loses its last partial row."""
        if not task.rows.packs:  # The records of evaluation are rows already.
            return usual
        one_segment = TokenFileRules(
            has_documents=True,
            eod_id=_NO_ID,
            reset_attention=False,
            mask_eod=False,
            shortest_segment=0,
        )
        return RowRules(
            row_format=task.rows,
            packing=PackingSettings(method="concatenate", max_segments=0, mask_boundaries=False),
            token_file=one_segment,
            drops_rest=self._is_one_stream(task.inputs.spec),
        )

    def keys_fixed_at_resume(self, task: Task) -> Keys:
        return {"use_stream_chunking": self._is_one_stream(task.inputs.spec)}
