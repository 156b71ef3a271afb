"""What every other folder uses: errors, seeded orders, ragged arrays, files, threads, metrics."""

from .errors import (
    ConfigError,
    DataError,
    Json,
    PipelineError,
    StateError,
    cause_of,
    describe,
    escape,
    log,
    redact,
    suggest,
    warn_once,
)
from .files import write_atomically
from .machine import peak_memory, usable_cores, usable_memory
from .metrics import HostMetrics
from .ragged import Arrays, Blobs, Ragged, Strings, Texts, common_prefix, is_utf8, offsets_of
