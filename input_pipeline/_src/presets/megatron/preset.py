"""The hooks of Megatron's order, and the task that turns its samples into rows."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from ...base import ConfigError
from ...config import Config, DataSettings, IdleKeys, Keys, Shuffling, SourceSpec, parse_slice
from ...formats import FileInfo, ReadOptions, Record
from ...rows import Array, Documents, Field, RowRules, TokenFileRules
from ...sources import Listing, end_of_document, shortest_segment
from ...tasks import Task
from ...tasks.task import Values
from ...tokenizers import TokenizerLoader
from ...windows import WindowMaker
from ..fixed_rows import RECORD_KEYS, FixedRowsPreset, StoredRowsTask
from .keys import OrderPlan, plan_of
from .samples import list_samples

_LAST_TARGET = "last_target"
_NO_PLAN = OrderPlan(
    parts=(), seed=0, split=(), is_training=True, blend_folder="", steps=0, epochs=1
)


@dataclasses.dataclass(frozen=True)
class MegatronPreset(FixedRowsPreset):
    """Gives the core one file whose records are the samples in their order, to read unshuffled."""

    task_name = "mmap_npy"
    describes_own_files = True
    refused_keys = (*RECORD_KEYS, "new_files", "holdout", "data_shuffle", "max_segments_per_seq")

    plan: OrderPlan = _NO_PLAN  # `name_source` fills it in.
    unlearnt_input: int | None = None  # with eod_mask_loss, the id after which nothing is learnt

    @classmethod
    def is_chosen(cls, config: Config) -> bool:
        return config.dataset_type == "grain" and config.grain_file_type == cls.task_name

    @classmethod
    def check_keys(cls, config: Config, sources: Sequence[SourceSpec], train: bool) -> None:
        if config.mmap_npy_split and not cls.is_chosen(config):
            raise ConfigError(
                "mmap_npy_split holds data out only with grain_file_type=mmap_npy, so all of it "
                "would train. Set holdout in its place."
            )

    @classmethod
    def idle_keys(cls, config: Config, sources: Sequence[SourceSpec]) -> Iterator[IdleKeys]:
        yield from super().idle_keys(config, sources)
        plans = [source.preset.plan for source in sources if isinstance(source.preset, cls)]
        if not plans:
            yield IdleKeys(["mmap_npy_split", "blend_index_dir"], "grain_file_type is not mmap_npy")
            return
        if all(len(plan.parts) == 1 for plan in plans):
            yield IdleKeys(["blend_index_dir"], "there is only one source")
        if config.steps > 0:
            yield IdleKeys(["num_epoch"], "Megatron's order is made for `steps`")
        yield IdleKeys(["enable_data_shuffling"], "Megatron's order is always shuffled")
        yield IdleKeys(["packing"], "Megatron's samples are always whole rows")

    def name_source(self, config: Config, base: SourceSpec, train: bool) -> SourceSpec:
        """Returns a source with no paths, whose preset has the plan of its order."""
        preset = MegatronPreset(
            plan=plan_of(config, base.key, train),
            unlearnt_input=config.mmap_eod_id if config.eod_mask_loss else None,
        )
        if parse_slice(base.split, base.key).shares:
            raise ConfigError(
                f"The slice {base.split!r} would change Megatron's order. Use mmap_npy_split."
            )
        return base._replace(tokenize=False, preset=preset)

    def shuffling(self, config: Config, train: bool) -> Shuffling:
        return Shuffling(is_enabled=False, seed=0)

    def adjust(
        self, settings: DataSettings, open_source: Callable[[], WindowMaker]
    ) -> DataSettings:
        """Works out the rows that the order is made for. It has all the epochs in one pass."""
        batching = settings.schedule.batching
        plan = self.plan._replace(rows=self.plan.steps * batching.per_step * batching.rows)
        settings = settings.with_preset(dataclasses.replace(self, plan=plan))
        return settings._replace(schedule=settings.schedule._replace(passes=1))

    def shared(self) -> Keys:
        return {"the steps that Megatron's order is made for": self.plan.steps}

    @property
    def needs_probe(self) -> bool:
        return self.unlearnt_input is not None

    def probe(
        self,
        settings: DataSettings,
        tokenizer: TokenizerLoader,
        first_records: Callable[[], list[Record]],
    ) -> Keys:
        """Finds the id that ends a document, which every host compiles into its program."""
        return {"unlearnt_input": end_of_document(settings, tokenizer)}

    def paths_of(self, spec: SourceSpec) -> Sequence[str]:
        return [prefix for part in self.plan.parts for prefix in part.prefixes]

    def list_files(self, spec: SourceSpec, options: ReadOptions, revision: str) -> Listing:
        return list_samples(self.plan, spec.key, options, revision)

    def files_to_compare(self, listing: Listing) -> Sequence[FileInfo]:
        if self.plan.split:  # It gives training and evaluation different documents.
            return []
        read_parts = [part for part in self.plan.parts if part.weight]
        return [FileInfo(prefix, size=0) for part in read_parts for prefix in part.prefixes]

    def make_task(self, spec: SourceSpec) -> Task:
        return MegatronSamples(self.unlearnt_input)

    def row_rules(self, usual: RowRules, settings: DataSettings, task: Task) -> RowRules:
        """Takes each record for a row, whose segments end at the id that ends a document."""
        marks = TokenFileRules(
            has_documents=False,
            eod_id=end_of_document(settings, task.inputs.tokenizer),
            reset_attention=settings.token_files.reset_attention_mask,
            mask_eod=False,  # `MegatronSamples` does that.
            shortest_segment=shortest_segment(settings, task.rows.length),
        )
        return usual._replace(packing=settings.packing, token_file=marks)

    def keys_fixed_at_resume(self, task: Task) -> Keys:
        return {
            "data_shuffle_seed": self.plan.seed,
            "mmap_npy_split": list(self.plan.split),
            "weights": [part.weight for part in self.plan.parts],
            "blend_index_dir": bool(self.plan.blend_folder),
            # A record is a row, so another length would make other records.
            "max_target_length": task.row_length,
        }


class MegatronSamples(StoredRowsTask):
    """Makes a row of each sample, which has one token more, so that the last target is real."""

    fields = (Field(_LAST_TARGET, per="row"),)

    def __init__(self, unlearnt_input: int | None) -> None:
        self._unlearnt_input = unlearnt_input

    def encode(self, values: Values) -> Documents:
        samples = self._as_rows(values, self.row_length + 1)
        return self._as_documents(samples, samples[:, -1])

    def columns(self, batch: dict[str, Array]) -> dict[str, Array]:
        """Shifts the targets over the whole row, across the ends of its documents."""
        inputs = batch["inputs"]
        xp = inputs.__array_namespace__()
        is_learnt = batch["inputs_segmentation"] > 0
        if self._unlearnt_input is not None:
            is_learnt &= inputs != self._unlearnt_input
        last_targets = batch.pop(_LAST_TARGET)[:, None]
        targets = xp.concat([inputs[:, 1:], last_targets], axis=1)
        return batch | {"targets": targets, "targets_segmentation": is_learnt.astype(xp.int32)}
