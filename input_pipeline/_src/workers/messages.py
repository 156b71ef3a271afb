"""What a reader and a worker say to each other. Each message is one pickle on their socket."""

from collections.abc import Sequence
from typing import NamedTuple

from .arena import Stored
from .jobs import Job
from .sharing import Shared


class Request(NamedTuple):
    """Asks a worker to run a job."""

    number: int
    maker: Shared
    job: Job | None  # None only loads the source.
    buffer_limit: int  # the bytes that the worker's buffers may take from now on
    is_limit_strict: bool


class CloseBundles(NamedTuple):
    """Tells a worker that no more windows of these bundles are needed."""

    bundle_ids: Sequence[int]


class LogLine(NamedTuple):
    """A warning of a worker, which the reader's process logs."""

    text: str
    once: bool


class Answer(NamedTuple):
    """The outcome of the request with this number."""

    number: int
    result: Stored | None
    error: str = ""  # describes what it raised, if there is no result


class Report(NamedTuple):
    """What a worker has done since its last one. It sends one for each answer, and each second."""

    answer: Answer | None
    totals: dict[str, float]  # for the host's metrics
    warnings: Sequence[LogLine]
    oldest_read: str | None  # the file that it has been waiting for longest
    buffered_bytes: int
