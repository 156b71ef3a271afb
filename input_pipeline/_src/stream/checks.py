"""Has a little of each source read that is not in use yet, so that its faults show early."""

import collections
from collections.abc import Sequence
from concurrent.futures import Future

from ..base import ConfigError
from ..windows import WindowMaker
from ..workers import CheckSource, Resources
from .transport import Transport, reader_for

_AT_A_TIME = 2  # so that the run's own windows do not wait behind a thousand checks


class SourceChecks:
    """Runs this reader's share of the checks in the background, and keeps the first fault."""

    def __init__(self, transport: Transport) -> None:
        self.fault: BaseException | None = None
        self._transport = transport
        self._to_check = collections.deque[WindowMaker]()
        # If evaluation has only held-out parts: those that may yet turn out to have a record.
        self._held_out: set[WindowMaker] = set()

    def start(
        self, trained: Sequence[WindowMaker], evaluated: Sequence[WindowMaker], resources: Resources
    ) -> None:
        """Starts on this host's share. A host that does not read has no makers."""
        makers = [*trained, *evaluated]
        readers = [reader_for(self._transport, index) for index in range(len(makers))]
        if evaluated and all(maker.spec.is_held_out for maker in evaluated):
            # One reader must see them all, to tell if none has a record.
            readers[len(trained) :] = [readers[-1]] * len(evaluated)
            self._held_out = set(evaluated)
        for maker, reader in zip(makers, readers, strict=True):
            if reader == self._transport.index:
                self._to_check.append(maker)
        for _ in range(_AT_A_TIME):
            self._check_next(resources)

    def close(self) -> None:
        self._to_check.clear()

    def _check_next(self, resources: Resources) -> None:
        try:
            maker = self._to_check.popleft()
        except IndexError:
            return

        def finish(check: Future[bool]) -> None:
            if not check.cancelled():
                self.fault = self.fault or check.exception() or self._count(maker, check.result())
                if not self.fault:
                    self._check_next(resources)

        resources.workers.submit(maker, CheckSource()).add_done_callback(finish)

    def _count(self, maker: WindowMaker, has_record: bool) -> ConfigError | None:
        """Returns an error once all the held-out parts have been found empty."""
        if has_record or maker not in self._held_out:
            return None
        self._held_out.remove(maker)
        if self._held_out:
            return None
        return ConfigError(
            "The holdout is too small to hold a record, so evaluation has no data. Raise holdout."
        )
