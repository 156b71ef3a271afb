"""The few typed values that each stage needs. resolving.py makes them from a config."""

import json
from collections.abc import Sequence
from typing import Literal, NamedTuple

from pydantic import SecretStr

from .batch_sizes import Batching
from .keys import Config, Keys
from .preset import Preset
from .source_spec import SourceSpec
from .task_settings import TaskSettings

Shuffle = Literal["block", "global"] | None
Packing = Literal["whole", "concatenate", "none"]


class StorageSettings(NamedTuple):
    """What every request to a store needs."""

    stall_timeout_s: float
    hf_token: SecretStr
    scratch_dir: str = ""  # for unpacked copies; "" is the system's temporary folder
    limits_unpacking: bool = True  # whether a source is refused if unpacking it would take long


class ReaderSettings(NamedTuple):
    """What a reader may use. These never change a batch."""

    processes: int | None  # None: as many as turn out to help
    memory_bytes: int | None


class PackingSettings(NamedTuple):
    """How documents share a row."""

    method: Packing
    max_segments: int  # 0 or less: no limit
    mask_boundaries: bool


class TokenFileSettings(NamedTuple):
    """The keys that only files of bare ids read. A state records them by these names."""

    mmap_eod_id: int
    reset_attention_mask: bool
    eod_mask_loss: bool
    mmap_split_sentences: bool
    packing_max_segments_per_sample: int
    token_dtype: str

    def changed(self) -> dict[str, object]:
        """Returns the keys that differ from their defaults."""
        return {
            key: value
            for key, value in self._asdict().items()
            if value != Config.model_fields[key].default
        }


DOCUMENT_MARK_KEYS = tuple(key for key in TokenFileSettings._fields if key != "token_dtype")
"""The keys that say where the documents of a token file end, and what follows from that."""


# A state leaves out a key that has its value here, so these values must never change.
_USUAL_SCHEDULE_KEYS: Keys = {
    "unit": "rows",
    "criterion": "first_dataset_exhausted",
    "max_bad_records": 0,
    "pad_after_end": False,
    "passes": 1,
    "stop_first": False,
    "drop_remainder": False,
    "skip_steps": [],
}


class ScheduleSettings(NamedTuple):
    """What decides which row goes where, and when the data ends."""

    batching: Batching
    seed: int | None = 0  # None: unshuffled
    unit: str = "rows"  # what weights count
    criterion: str = "first_dataset_exhausted"
    max_bad_records: int = 0
    pad_after_end: bool = False
    max_steps: int = 0  # 0: no limit
    passes: int = 1
    stop_first: bool = False
    drop_remainder: bool = False
    skip_steps: Sequence[tuple[int, int]] = ()

    def saved_keys(self) -> str:
        """Returns as JSON those that may change at a resume, so that a replay can have them."""
        keys = self._replace(skip_steps=list(self.skip_steps))._asdict()
        unusual = {
            name: keys[name] for name, usual in _USUAL_SCHEDULE_KEYS.items() if keys[name] != usual
        }
        return json.dumps(unusual, separators=(",", ":"))

    def with_saved_keys(self, saved: str) -> "ScheduleSettings":
        """Returns these settings with the keys that `saved_keys` gave."""
        return self._replace(**_USUAL_SCHEDULE_KEYS | json.loads(saved))


class DataSettings(NamedTuple):
    """All that one iterator needs, for training or for evaluation."""

    is_training: bool
    sources: list[SourceSpec]
    storage: StorageSettings
    reader: ReaderSettings
    task: TaskSettings
    packing: PackingSettings
    token_files: TokenFileSettings
    schedule: ScheduleSettings
    shuffle: Shuffle
    seed: int
    new_files: str
    vocabulary_limit: int | None  # above every id; None if vocab_size is not set
    knows_eod_id: bool  # whether mmap_eod_id is set
    allows_eval_overlap: bool
    token_file_unit: str  # what weights count if every source turns out to be a token file
    exchange: str  # how rows reach their devices
    fixed_keys: Keys  # those that may not change at a resume

    @property
    def preset(self) -> Preset:
        """The preset, which all the sources have in common."""
        return self.sources[0].preset

    def with_preset(self, preset: Preset) -> "DataSettings":
        """Returns these settings with another instance of the preset."""
        return self._replace(sources=[source._replace(preset=preset) for source in self.sources])

    def shared(self) -> Keys:
        """Returns what all hosts must have in common, by the names that an error gives it.

        Paths are not in it, since a host may have its own copy of the data.
        """
        return {
            **self.fixed_keys,
            **self.schedule._asdict(),
            "batching": self.schedule.batching._asdict(),
            "extra_columns": self.task.extra_columns,
            "the preset": type(self.preset).__name__,  # It decides which keys follow.
            **self.preset.shared(),
            "mixture": [_shared_by_hosts(source) for source in self.sources],
            "new_files": self.new_files,
            "data_exchange": self.exchange,
        }


def _shared_by_hosts(source: SourceSpec) -> tuple[object, ...]:
    """Returns all that decides a source's rows, apart from where its files are."""
    return (
        source.name,
        source.share_text,
        source.columns,
        source.tokenize,
        source.filters,
        source.selection_text,
        source.task_name,
        source.long_records,
        source.lengths,
        source.fim and source.fim.text,
        source.data_shuffle,
    )
