"""Runs the jobs that make windows, in worker processes or on threads, and holds their results."""

from .executor import WindowExecutor
from .growth import WORKER_BYTES, most_workers
from .jobs import CallFunction, CheckSource, LoadLateFields
from .memory import MemoryBudget
from .resources import Resources
from .user_modules import code_fingerprint, is_users_module
