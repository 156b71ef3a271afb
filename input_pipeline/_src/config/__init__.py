"""From YAML, arguments and variables to the few typed values that each stage needs.

`load_config` gives a `Config`, which has the user's keys. `resolve` turns that into the
`DataSettings` of one iterator, with a `SourceSpec` for each source. No stage reads a `Config`.
"""

from .batch_sizes import (
    Batching,
    batching_of,
    calculate_global_batch_sizes,
    per_device_size,
    sizes_of,
)
from .file_options import FileOptions
from .fim import FimSettings
from .idle_keys import warn_of_idle_keys
from .keys import (
    DATA_AXES,
    PARALLELISM,
    Config,
    Data,
    FileType,
    Keys,
    check_other_key,
    data_keys,
    implied_keys,
)
from .layers import LISTED_DEFAULTS, environment_keys, merge, read_chain, split_arguments
from .lengths import LengthLimits
from .loading import as_config, load_config
from .long_records import NO_TRUNCATION, USE_TRUNCATION
from .other_keys import maxtext_folder
from .preset import IdleKeys, Preset, Shuffling, all_presets, chosen_preset
from .resolving import never_ends, resolve, storage_settings
from .selection import Condition, Exclusion, Filters, parse_filters, parse_slice
from .settings import (
    DOCUMENT_MARK_KEYS,
    DataSettings,
    PackingSettings,
    ReaderSettings,
    ScheduleSettings,
    Shuffle,
    StorageSettings,
    TokenFileSettings,
)
from .source_spec import SourceSpec, load_object, with_data
from .sources import sides_of, sources_of
from .task_settings import (
    BATCH_COLUMNS,
    RESERVED_ARGUMENTS,
    TaskSettings,
    TemplateSettings,
    TokenizerSettings,
    task_settings,
)
from .text_keys import Place, has_names_as_keys, is_text
from .weights import Weight, amount, parse_weight
