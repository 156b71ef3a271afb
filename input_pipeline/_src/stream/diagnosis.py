"""Says why a reader is slow, from its metrics, and names only the cures that apply to this run."""

import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..base import HostMetrics, log, redact, usable_cores
from ..storage import is_remote
from ..windows import WindowMaker
from ..workers import most_workers
from .sources import ListedSources

_COMPUTING_STAGES = ("decode", "tokenize", "pack")
_STARVING_SHARE = 0.1  # of the time
_MANY_RETRIES = 0.05  # of the requests
_PREPARED_TASKS = ("pretrain", "sft", "dpo")


class Situation(NamedTuple):
    """What decides which cures there are."""

    data: ListedSources
    hosts: int
    readers: int


class Diagnosis(NamedTuple):
    """Where most of a reader's time goes."""

    waited: float  # the share of the time in which `next` waited for data
    stage: str
    source: str
    transform: str  # "" unless one takes most of the source's time in `decode`
    cures: list[str]

    @property
    def is_starving(self) -> bool:
        return self.waited >= _STARVING_SHARE

    def __str__(self) -> str:
        culprit = f"The slowest stage is {self.stage}, most of all for the source {self.source!r}"
        if self.transform:
            culprit += f", in its transform {self.transform}"
        return redact(" ".join([f"{culprit}.", *self.cures]))


def diagnose(spent: Mapping[str, float], elapsed: float, situation: Situation) -> Diagnosis:
    """`spent` is what a reader's totals have grown by in `elapsed` seconds."""
    stage = _slowest_stage(spent, elapsed)
    timed_as = "fetch" if stage == "read" else stage

    def seconds_of(maker: WindowMaker) -> float:
        return spent.get(f"sources/{maker.spec.name}/seconds/{timed_as}", 0)

    maker = max(situation.data.makers, key=seconds_of)
    transform = ""
    if stage == "decode":
        transform = _transform_over(seconds_of(maker) / 2, maker, spent)
    if stage == "read":
        cures = _cures_for_reading(maker, spent)
    else:
        cures = _cures_for_computing(maker, stage, transform, situation)
    if situation.readers < situation.hosts:
        cures.append("Lower expansion_factor_real_data, so that more hosts read.")
    return Diagnosis(
        waited=spent.get("seconds/wait", 0) / elapsed,
        stage=stage,
        source=maker.spec.name,
        transform=transform,
        cures=cures or ["Only more hosts or more cores would help."],
    )


def _slowest_stage(spent: Mapping[str, float], elapsed: float) -> str:
    """Requests overlap, so their seconds say little. They are to blame if they leave cores idle."""
    seconds = {stage: spent.get(f"seconds/{stage}", 0) for stage in _COMPUTING_STAGES}
    computing_s = sum(seconds.values())
    are_cores_idle = computing_s < 0.5 * usable_cores() * elapsed
    if are_cores_idle and spent.get("seconds/read", 0) > computing_s:
        return "read"
    return max(seconds, key=seconds.__getitem__)


def _transform_over(least_s: float, maker: WindowMaker, spent: Mapping[str, float]) -> str:
    """Returns the class of the source's transform that took more than so long, or ""."""
    for number, transform in enumerate(maker.spec.transforms):
        name = type(transform).__name__
        if spent.get(f"sources/{maker.spec.name}/transforms/{number}:{name}/seconds", 0) > least_s:
            return name
    return ""


def _cures_for_reading(maker: WindowMaker, spent: Mapping[str, float]) -> list[str]:
    cures = []
    if maker.layout.shuffle == "global" and maker.spec.dataset is None:
        cures.append("Set data_shuffle=block: `global` makes a request for each record.")
    if spent.get("retries", 0) > _MANY_RETRIES * spent.get("requests", 0):
        cures.append("Many requests fail and are sent again, so check the storage's quota.")
    if is_remote(maker.layout.listing.files[0].path):
        cures.append("Keep the data in a bucket in the cluster's region.")
    elif maker.files.is_slow:
        cures.append("Its files are on a slow mount. If that is a bucket, name it by its URL.")
    else:
        cures.append("Move the files to a faster disk.")
    return cures


def _cures_for_computing(
    maker: WindowMaker, stage: str, transform: str, situation: Situation
) -> list[str]:
    cures = []
    if transform:
        cures.append(f"Make {transform} faster.")
    inputs = maker.task.inputs
    if stage == "tokenize" and inputs.tokenizes:
        if not inputs.settings.tokenizer.allow_fast:
            cures.append("Set tokenizer_backend=auto.")
        elif inputs.tokenizer.backend.lacks_extra:
            cures.append("Install the `fast` extra.")
    processes = situation.data.settings.reader.processes
    if processes is not None and processes < most_workers(None, usable_cores()):
        cures.append(f"Raise data_worker_processes from {processes}, or set it to auto.")
    if stage != "pack" and _gains_by_preparing(maker):
        cures.append("Run `input-pipeline prepare`, which does this work once.")
    return cures


def _gains_by_preparing(maker: WindowMaker) -> bool:
    """Whether `prepare` takes the source, and training would then get the same documents."""
    spec = maker.spec
    has_work = not maker.files.file_class.ids_only or bool(spec.transforms)
    is_supported = maker.task.inputs.settings.name in _PREPARED_TASKS and not spec.image_columns
    return has_work and is_supported and not maker.encoder.is_random


class StarvationWarning:
    """Says once that a reader's run spends over a tenth of its time waiting for data, and why."""

    _BATCHES = 50  # between looks. The first ones do not count, since every run waits at its start.
    _SECONDS = 10.0  # between looks, at least

    def __init__(self, metrics: HostMetrics, situation: Callable[[], Situation]) -> None:
        self._metrics = metrics
        self._situation = situation
        self._batches = 0
        self._has_warned = False
        self._looked_at: float | None = None
        self._totals_then: dict[str, float] = {}

    def tick(self) -> None:
        """Counts a batch."""
        self._batches += 1
        if self._has_warned or self._batches % self._BATCHES:
            return
        now = time.monotonic()
        if self._looked_at is not None and now - self._looked_at < self._SECONDS:
            return
        totals = self._metrics.totals()
        if self._looked_at is not None:
            spent = {name: total - self._totals_then.get(name, 0) for name, total in totals.items()}
            diagnosis = diagnose(spent, now - self._looked_at, self._situation())
            if diagnosis.is_starving:
                self._has_warned = True
                message = "This run waits for data %.0f%% of the time. %s"
                log.warning(message, 100 * diagnosis.waited, diagnosis)
        self._looked_at = now
        self._totals_then = totals
