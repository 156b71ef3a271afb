"""What `prepare` prints: its progress, and then what it wrote, left out and refused."""

import collections
import datetime
import threading
import time
from collections.abc import Sequence
from typing import Self

from rich.progress import BarColumn, Progress, TextColumn

from ..base import redact
from ..preparing import Job, PartKey, Preparation, check_bad_records
from ..sources import Counts
from . import terminal
from .prepared_config import ConfigFile

_LINE_EVERY_S = 30  # in a log, which cannot show a bar


class JobProgress:
    """Shows how far the parts are, and ends the job once too many records are bad.

    `counts` has what is done already of each of the job's preparations.
    """

    def __init__(
        self, job: Job, keys: Sequence[PartKey], counts: Sequence[Counts], is_shown: bool
    ) -> None:
        self._job = job
        self._counts = list(counts)
        self._parts = len(keys)
        self._bytes = sum(map(job.bytes_of, keys))
        self._done_parts = 0
        self._done_bytes = 0
        self._done_of_part = collections.Counter[PartKey]()
        self._started_at = time.monotonic()
        self._told_at = self._started_at
        self._lock = threading.Lock()

        self._console = terminal.console(stderr=True)
        self._prints_lines = is_shown and not self._console.is_terminal
        self._bar = Progress(
            BarColumn(),
            TextColumn("{task.description}", markup=False),
            console=self._console,
            disable=not is_shown or self._prints_lines,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task(self._text(), total=self._bytes)

    def __enter__(self) -> Self:
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *error: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def advance(self, key: PartKey, size: int) -> None:
        with self._lock:
            size = min(size, self._job.bytes_of(key) - self._done_of_part[key])
            self._done_of_part[key] += size
            self._done_bytes += size
            self._show()

    def finish(self, key: PartKey, counts: Counts) -> None:
        with self._lock:
            self._done_parts += 1
            self._counts[key.preparation] += counts
        self.advance(key, self._job.bytes_of(key))
        if counts.bad:
            check_bad_records(self._job.preparations, self._counts)

    def _show(self) -> None:
        self._bar.update(self._task, completed=self._done_bytes, description=self._text())
        is_first_part = self._done_parts == 1 and self._told_at == self._started_at
        is_due = is_first_part or time.monotonic() >= self._told_at + _LINE_EVERY_S
        if self._prints_lines and is_due:
            self._told_at = time.monotonic()
            self._console.print(self._text(), soft_wrap=True)

    def _text(self) -> str:
        parts = f"{self._done_parts:,} of {self._parts:,} parts"
        seconds = time.monotonic() - self._started_at
        return f"{parts}, {progress_text(self._done_bytes, self._bytes, seconds)}"


def progress_text(done_bytes: int, all_bytes: int, seconds: float) -> str:
    """Says how much is done after so many seconds, and how long the rest will take at that rate.

    >>> progress_text(10**9, 4 * 10**9, 1500)
    '1GB of 4GB, about 1:15:00 left'
    """
    text = f"{terminal.short(done_bytes)}B of {terminal.short(all_bytes)}B"
    if not 0 < done_bytes < all_bytes:
        return text
    left = datetime.timedelta(seconds=round(seconds * (all_bytes - done_bytes) / done_bytes))
    return f"{text}, about {left} left"


def tell_of_share(made: int, done: int, parts: int) -> None:
    terminal.say(
        f"This job made {made:,} parts, and {done:,} of all {parts:,} are done. "
        "The job that finds them all there finishes the output."
    )


def tell_of_sources(
    preparations: Sequence[Preparation], counts: Sequence[Counts], made: int
) -> None:
    verb = "wrote"
    if not made:
        terminal.say("All parts were there, so nothing was left to do.")
        verb = "has"
    for preparation, own in zip(preparations, counts, strict=True):
        name = preparation.source.spec.name
        if preparation.source.spec.is_held_out:
            name += " (held out)"
        elif not preparation.source.settings.is_training:
            name += " (evaluation)"
        parts = _counted(len(preparation.parts), "part")
        terminal.say(
            f"{name}: {verb} {own.documents:,} documents and {own.tokens:,} tokens in {parts}; "
            f"{left_out_text(own)}."
        )
        if preparation.encoder.kept_kinds:
            terminal.say(f"  kept the columns {', '.join(preparation.encoder.kept_kinds)}")
        for problem in own.problems:
            terminal.say(f"  {problem}")


def left_out_text(counts: Counts) -> str:
    """Says which records gave no document.

    >>> left_out_text(Counts(filtered=1200, bad=1))
    'left out 1,200 filtered; refused 1 bad record'
    """
    reasons = {
        "filtered": counts.filtered,
        "excluded": counts.excluded,
        "empty": counts.empty,
        "with nothing to learn": counts.without_loss,
    }
    left_out = ", ".join(f"{count:,} {reason}" for reason, count in reasons.items() if count)
    return f"left out {left_out or 'none'}; refused {_counted(counts.bad, 'bad record')}"


def tell_of_evaluation(preparations: Sequence[Preparation]) -> None:
    for preparation in preparations:
        spec = preparation.source.spec
        key = "dataset_type=grain grain_eval_files"
        if len(preparations) > 1 or spec.key.startswith("eval_sets."):
            key = f"eval_sets.{spec.name}.path"
        terminal.say(redact(f"Read it with {key}={preparation.folder}"))


def tell_of_config(file: ConfigFile) -> None:
    terminal.say(redact(f"Train with {file.path}"))
    if file.secret_keys:
        terminal.say(f"It lacks {', '.join(file.secret_keys)}, since it must hold no secret.")


def _counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"
