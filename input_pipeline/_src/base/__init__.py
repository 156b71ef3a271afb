"""Errors, seeded orders, ragged arrays, threads and metrics, which every other folder uses."""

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
from .metrics import HostMetrics
from .ragged import Arrays, Ragged, common_prefix, offsets_of
