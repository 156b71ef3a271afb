"""Fetches the records of a window from files that can be read only from their starts."""

import itertools
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..base import offsets_of, order
from ..formats import Block
from ..sources import FileSlice
from .buffers import BufferBudget
from .bundles import Bundle, Fetched, join_fetched
from .files import SourceFiles

# To inflate more than this, only to enter a file again, would take longer than all other work.
_SLOW_TO_REENTER_BYTES = 64 << 20


class _ScannedBlock(NamedTuple):
    fetched: Fetched  # without its blank records
    places: np.ndarray  # of the remaining records in the block
    size: int  # once inflated
    held: int  # bytes that its file holds while it is open
    bytes_to_reenter: int  # that must be inflated to get here again


class _Stream:
    """Blocks in order. It reads one ahead, to know when it has given its last."""

    def __init__(self, blocks: Iterator[_ScannedBlock]) -> None:
        self.ahead: list[_ScannedBlock] = []  # the next block, if there is one
        self._blocks = blocks

    def take(self, count: int) -> list[_ScannedBlock]:
        missing = count + 1 - len(self.ahead)
        blocks = self.ahead + list(itertools.islice(self._blocks, missing))
        self.ahead = blocks[count:]
        return blocks[:count]


class SequentialBundle(Bundle):
    """Reads its slices side by side into a shuffle buffer, and deals the buffer out to windows.

    With `n = layout.buffer_windows`, filling number `k` of the buffer gives the windows from
    `k * n` to `k * n + n - 1`. Between fetches it keeps its files open and holds the buffer's
    other windows, as far as the budget allows.
    """

    def __init__(
        self, files: SourceFiles, number: int, epoch_seed: int, budget: BufferBudget
    ) -> None:
        super().__init__(files, number, epoch_seed)
        self._budget = budget
        self._lock = threading.Lock()
        self._streams: list[_Stream] = []  # none while the files are closed
        self._next_filling = 0  # that the streams will give
        self._dealt: dict[int, Fetched] = {}  # by window
        self._expected: list[int] = []  # windows
        self._waiting: list[int] = []  # the windows of the threads that wait for the lock

    def expect(self, window: int) -> None:
        self._expected.append(window)

    def fetch(self, window: int) -> Fetched:
        self._waiting.append(window)
        with self._lock:
            self._waiting.remove(window)
            try:
                self._read_until(window)
            except BaseException:
                self._streams = []  # A generator that has raised would look as if it had ended.
                raise
            finally:
                if window in self._expected:
                    self._expected.remove(window)
            fetched = self._dealt.pop(window)
            self._keep_within_budget()
            return fetched

    def _read_until(self, window: int) -> None:
        """Fills and deals the buffer until `window` is among the dealt ones."""
        if window in self._dealt:
            return
        buffer_windows = self._layout.buffer_windows
        has_passed_it = self._next_filling > window // buffer_windows
        if has_passed_it or not self._streams:
            missing = [each for each in self._expected if each not in self._dealt]
            self._open_streams(min([window, *missing]) // buffer_windows)
        while window not in self._dealt:
            if self._files.is_slow:  # A slot must not be held while a request is out.
                self._fill_and_deal()
            else:
                with self._budget.read_slots:
                    self._fill_and_deal()
            self._dealt = {
                number: fetched
                for number, fetched in self._dealt.items()
                if number >= window or number in self._expected
            }

    def _keep_within_budget(self) -> None:
        """Closes the files if they take too much memory, and then drops the dealt windows."""
        ahead = [block for stream in self._streams for block in stream.ahead]
        file_bytes = sum(block.held + block.size for block in ahead)
        dealt_bytes = sum(each.records.nbytes for each in self._dealt.values())
        is_slow = any(block.bytes_to_reenter > _SLOW_TO_REENTER_BYTES for block in ahead)
        if self._budget.hold(self, file_bytes + dealt_bytes, is_slow) or self._waiting:
            return
        self._streams = []
        self._files.options.storage.metrics.add(closed_bundles=1)
        if not self._budget.hold(self, dealt_bytes):
            self._dealt = {}

    def _open_streams(self, filling: int) -> None:
        """Starts to read so that the next filling of the buffer is this one."""
        slices = self._layout.slices_of(self._number, self._epoch_seed)
        if self._layout.shuffle or len(slices) == 1:
            skip = filling * self._blocks_per_stream(len(slices))
            self._streams = [_Stream(self._scan(each, skip)) for each in slices]
        else:  # Unshuffled, the slices follow one another.
            blocks = itertools.chain.from_iterable(self._scan(each, skip=0) for each in slices)
            skip = filling * self._blocks_per_stream(1)
            self._streams = [_Stream(itertools.islice(blocks, skip, None))]
        self._next_filling = filling

    def _blocks_per_stream(self, streams: int) -> int:
        """In one filling of the buffer."""
        return max(1, self._layout.buffer_windows * self._layout.window_blocks // streams)

    def _fill_and_deal(self) -> None:
        count = self._blocks_per_stream(len(self._streams))
        taken = self._files.read_each(lambda stream: stream.take(count), self._streams)
        is_last = not any(stream.ahead for stream in self._streams)
        windows = self._deal(list(itertools.chain.from_iterable(taken)), is_last)
        first_window = self._next_filling * self._layout.buffer_windows
        self._dealt.update(enumerate(windows, first_window))
        self._next_filling += 1

    def _deal(self, blocks: list[_ScannedBlock], is_last: bool) -> list[Fetched]:
        """Shares the records among the buffer's windows. Too few leave the last windows empty.

        Blank records count in the deal, as if they were still there.
        """
        layout = self._layout
        buffer = join_fetched([block.fetched for block in blocks], is_last)
        counts = [len(block.places) + block.fetched.blanks for block in blocks]
        block_starts = offsets_of(np.array(counts, np.int64))
        shifted = [block_starts[i] + block.places for i, block in enumerate(blocks)]
        places = np.concatenate([np.empty(0, np.int64), *shifted])

        size = sum(block.size for block in blocks)
        window_size = layout.window_blocks * layout.inflated_block_bytes
        used_windows = min(layout.buffer_windows, max(1, round(size / window_size)))
        total = block_starts[-1]
        edges = np.minimum(total * np.arange(layout.buffer_windows + 1) // used_windows, total)
        if layout.shuffle:
            seed = order.seed_of(self._epoch_seed, self._number, self._next_filling)
            window_of_record = order.parts_of(places, edges, seed)
        else:
            window_of_record = edges.searchsorted(places, "right") - 1

        windows = []
        for i, count in enumerate(np.diff(edges).tolist()):
            records = buffer.records.take(np.flatnonzero(window_of_record == i))
            span = 0
            if i < used_windows:
                span = buffer.span * (i + 1) // used_windows - buffer.span * i // used_windows
            ends_bundle = is_last and i >= used_windows - 1
            windows.append(Fetched(records, span, ends_bundle, blanks=count - len(records)))
        return windows

    def _scan(self, file_slice: FileSlice, skip: int) -> Iterator[_ScannedBlock]:
        """Yields the blocks of a slice, but for the first `skip`."""
        for block in self._blocks_of(file_slice, skip):
            fetched, places = self._without_blanks(file_slice.file, block)
            yield _ScannedBlock(fetched, places, block.size, block.held, block.behind)

    def _blocks_of(self, file_slice: FileSlice, skip: int) -> Iterator[Block]:
        file = file_slice.file
        seed = None
        if self._layout.shuffle:
            seed = order.seed_of(self._epoch_seed, file_slice)
        if self._files.listing.files[file].sequential_parts:
            return self._files.open(file).scan_subset(
                file_slice.part, file_slice.parts, self._layout.inflated_block_bytes, seed, skip
            )
        # A source may have plain files beside compressed ones.
        numbers = list(self._layout.blocks_of(file_slice))
        if seed is not None:
            numbers = [numbers[i] for i in order.permutation(len(numbers), seed).tolist()]
        return (self._read_block(file, number) for number in numbers[skip:])
