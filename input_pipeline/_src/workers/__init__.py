"""Runs the jobs that make windows, in worker processes or on threads."""

from .executor import Resources, WindowExecutor, WindowPlan
from .worker_pool import WORKER_BYTES, most_workers
