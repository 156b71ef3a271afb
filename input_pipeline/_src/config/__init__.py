"""From YAML, arguments and variables to the few typed values that each stage needs."""

from .batch_sizes import (
    Batching,
    batching_of,
    calculate_global_batch_sizes,
    per_device_size,
    sizes_of,
)
from .file_options import FileOptions
from .fixed_types import MEGATRON, MLPERF, OLMO
from .idle_keys import warn_of_idle_keys
from .keys import DATA_AXES, PARALLELISM, Config, Data, FileType, Keys, data_keys, implied_keys
from .loading import (
    LISTED_DEFAULTS,
    as_config,
    environment_keys,
    load_config,
    merge,
    read_chain,
    split_arguments,
)
from .long_records import NO_TRUNCATION, USE_TRUNCATION
from .other_keys import maxtext_folder
from .selection import Condition, Exclusion, Filters, parse_filters
from .settings import (
    DataSettings,
    PackingSettings,
    ReaderSettings,
    ScheduleSettings,
    Shuffle,
    StorageSettings,
    TokenFileSettings,
    never_ends,
    resolve,
    storage_settings,
)
from .source_spec import BlendPart, MegatronOrder, SourceSpec, load_object
from .sources import sides_of, sources_of
from .task_settings import (
    RESERVED_ARGUMENTS,
    DiffusionSettings,
    TaskSettings,
    TemplateSettings,
    TokenizerSettings,
    task_settings,
)
from .text_keys import Place, has_names_as_keys, is_text
from .weights import Weight, amount
