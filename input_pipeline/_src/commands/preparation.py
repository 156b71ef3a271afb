"""Writes one source as prepared data: a manifest, and a .bin and an .idx file for each part.

A part is some consecutive bundles. It counts as done once its .idx file exists, and every file
appears whole or not at all. So a run that was killed loses only the parts that it had begun.
"""

import concurrent.futures
import contextlib
import json
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from ..base import ConfigError, DataError, order, threads, write_atomically
from ..config import Keys, PackingSettings
from ..formats import make_index
from ..rows import LEARNT, TOKENS, Field, RowFormat, RowRules
from ..sources import MANIFEST, MANIFEST_VERSION, Manifest, Source, is_done, read_manifest
from ..storage import Storage, find_files, is_remote, join_path
from ..stream import Transport, on_all_hosts
from ..windows import Window, WindowMaker
from ..workers import Resources, WindowExecutor
from . import terminal

_PART_BYTES = 256 << 20  # of the source
_LEAST_PARTS = 16
_MOST_PARTS_AT_ONCE = 16
_MOST_NARROW_IDS = 1 << 16
# Each document gets a row of its own, however long it is.
_NO_PACKING = PackingSettings("none", 0, False)
_ANY_LENGTH = 1 << 40


class Written(NamedTuple):
    documents: int = 0
    tokens: int = 0
    bad: int = 0  # records that were skipped

    @classmethod
    def total(cls, parts: list["Written"]) -> "Written":
        return cls(*map(sum, zip(*parts, strict=True)))


class Preparation:
    """All hosts make one and call `run`. They share out the parts."""

    def __init__(
        self,
        source: Source,
        storage: Storage,
        folder: str,
        seed: int,
        transport: Transport,
        resources: Resources,
    ) -> None:
        assert source.task is not None
        inputs = source.task.inputs
        if source.spec.has_user_task:
            raise ConfigError(
                f"prepare would fix one draw of the task of {source.spec.name!r}, and lose its "
                "fields."
            )
        if inputs.file_class.ids_only:
            raise ConfigError(
                f"{source.spec.key} names token files, which need no preparing. Train on them."
            )
        self._source = source
        self._storage = storage
        self._folder = folder
        self._seed = order.seed_of(seed)
        self._transport = transport
        self._resources = resources

        # A chat keeps its mask even if prompts are learnt, since some replies may carry no loss.
        self._has_masks = inputs.settings.name == "sft"
        row_format = RowFormat(_ANY_LENGTH)
        if self._has_masks:
            row_format = RowFormat(_ANY_LENGTH, Field(LEARNT))
        self._maker = WindowMaker(source, source.layout, storage, RowRules(row_format, _NO_PACKING))
        self._dtype: np.dtype = np.dtype("<i4")
        is_narrow = inputs.tokenizes and inputs.tokenizer.reference.size <= _MOST_NARROW_IDS
        if is_narrow and not self._has_masks:
            self._dtype = np.dtype("<u2")

        layout = source.layout
        self._parts = min(layout.bundles, max(_LEAST_PARTS, layout.span // _PART_BYTES))
        self._bad_records = 0  # in all parts of this host
        self._stop = threading.Event()

    def run(self) -> Written:
        """Writes the parts that are still to do, and returns their counts. It is a collective."""
        hosts = self._transport
        to_do = on_all_hosts(hosts, self._begin if hosts.index == 0 else list)
        own = hosts.gather(to_do)[0][hosts.index :: hosts.count]
        written = on_all_hosts(hosts, lambda: self._write_parts(own))
        return Written.total(hosts.gather(written))

    def _begin(self) -> list[int]:
        """Writes or checks the manifest, and returns the parts that are not done."""
        found = find_files(self._storage, join_path(self._folder, "*"))
        stored = read_manifest(self._folder, self._storage)
        manifest = self._manifest()
        if stored is None and not found:
            with _write_whole(self._storage, join_path(self._folder, MANIFEST)) as file:
                file.write(json.dumps(manifest, indent=2).encode())
        elif stored is None or not _is_same_data(stored, manifest):
            raise ConfigError(
                f"{self._folder} already holds other files, or data prepared from another source, "
                "tokenizer or code. Give --output an empty folder."
            )
        if not is_remote(self._folder):
            for draft in Path(self._folder).glob(".*.tmp"):  # of a run that was killed
                draft.unlink()
        return [part for part in range(self._parts) if not is_done(self._prefix(part), found)]

    def _manifest(self) -> Manifest:
        inputs = self._maker.task.inputs
        manifest: Manifest = {
            "version": 1,  # Every release reads that, and only masks need more.
            "parts": self._parts,
            "source": _fingerprint(self._source),
            "tokenizer": "",
            "tokenizer_name": "",
            "add_bos": inputs.settings.add_bos,
            "add_eos": inputs.settings.add_eos,
        }
        if inputs.tokenizes:
            manifest["tokenizer"] = inputs.tokenizer.files.fingerprint
            manifest["tokenizer_name"] = os.path.basename(inputs.tokenizer.files.path.rstrip("/"))
        if self._has_masks:
            manifest["version"] = MANIFEST_VERSION
            manifest["chats"] = self._source.identity.tokenizer or "ids"
        # Only their results tell transforms and formatters apart.
        with contextlib.closing(self._new_executor()) as executor:
            manifest["sample"] = next(executor.read(0, [0], self._seed)).summary.checksum
        return manifest

    def _write_parts(self, parts: list[int]) -> Written:
        """Begins only as many at once as keep the workers busy, so that a kill loses little."""
        pool = threads.Pool("prepare", min(threads.CORES + 1, _MOST_PARTS_AT_ONCE))
        written = []
        with terminal.progress_bar(self._transport.index == 0) as bar:
            task = bar.add_task(f"{self._source.spec.name}: parts of this host", total=len(parts))
            futures = [pool.submit(self._write_part, part) for part in parts]
            try:
                for future in concurrent.futures.as_completed(futures):
                    written.append(future.result())
                    bar.advance(task)
            finally:
                self._stop.set()
                for future in futures:
                    future.cancel()
                pool.close()
        return Written.total(written)

    def _write_part(self, part: int) -> Written:
        all_bundles = self._source.layout.bundles
        bundles = range(all_bundles * part // self._parts, all_bundles * (part + 1) // self._parts)
        lengths: list[int] = []
        bad = 0
        with (
            contextlib.closing(self._new_executor()) as executor,
            _write_whole(self._storage, f"{self._prefix(part)}.bin") as file,
        ):
            for window in executor.read(0, bundles, self._seed, ahead=threads.CORES):
                if self._stop.is_set():
                    raise concurrent.futures.CancelledError
                self._count_bad_records(window)
                bad += window.summary.bad
                file.write(self._stored_ids(window).data)
                row_lengths = window.rows.fields[TOKENS].lengths
                lengths += row_lengths[row_lengths > 0].tolist()  # An excluded one has no tokens.
        with _write_whole(self._storage, f"{self._prefix(part)}.idx") as file:
            file.write(make_index(np.array(lengths, np.int64), self._dtype))
        return Written(documents=len(lengths), tokens=sum(lengths), bad=bad)

    def _count_bad_records(self, window: Window) -> None:
        self._bad_records += window.summary.bad
        limit = self._source.settings.schedule.max_bad_records
        if window.summary.bad and self._bad_records > limit:
            problem = self._maker.problems(window)[0]
            raise DataError(f"{problem} Mend the data, or raise max_bad_records from {limit}.")

    def _stored_ids(self, window: Window) -> np.ndarray:
        """A token that carries no loss is stored as its complement, `-1 - id`."""
        ids = window.rows.fields[TOKENS].values.astype(self._dtype, copy=False)
        if self._has_masks:
            return np.where(window.rows.fields[LEARNT].values, ids, -1 - ids)
        return ids

    def _new_executor(self) -> WindowExecutor:
        return WindowExecutor(lambda source, epoch: self._maker, self._resources)

    def _prefix(self, part: int) -> str:
        return join_path(self._folder, f"part-{part:05}")


def _fingerprint(source: Source) -> str:
    """Of all that decides which records are in which part. Stored manifests have it."""
    identity = source.identity
    excluded = [int(values.hashes.sum()) for values in source.excluded]
    selections = [each for each in (source.spec.filters, *excluded) if each]
    reading = _reading_in_manifest(identity.reading)
    return order.fingerprint(
        identity.files, identity.sample, reading, source.layout.bundles, *selections
    )


def _reading_in_manifest(reading: Keys) -> str:
    """Spells how a source is read, as the manifest's format has it for its fingerprint."""
    kind = "text" if reading["tokenize"] else "ids"
    words = [reading["format"], kind, "from", reading["columns"]]
    words += [f"{key}={reading[key]}" for key in ("slice", "holdout") if key in reading]
    if "is_held_out" in reading:
        words.append("(held out)")
    if "task" in reading:
        words += ["for", reading["task"]]
    return " ".join(words)


def _is_same_data(stored: Manifest, ours: Manifest) -> bool:
    """The tokenizer's name does not matter, and the first release stored no sample."""
    stored = {"sample": ours["sample"]} | stored
    return stored | {"tokenizer_name": ""} == ours | {"tokenizer_name": ""}


@contextlib.contextmanager
def _write_whole(storage: Storage, path: str) -> Iterator[BinaryIO]:
    """Opens a local or remote file that appears whole or not at all. An empty one is not kept."""
    try:
        if is_remote(path):
            with tempfile.NamedTemporaryFile(prefix="input_pipeline_") as draft:
                yield draft  # type: ignore[misc]
                draft.flush()
                if draft.tell():
                    storage.retry(path, lambda: storage.filesystem(path).put_file(draft.name, path))
        else:
            with write_atomically(path) as file:
                yield file
            if not os.path.getsize(path):
                os.remove(path)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error}. Check --output.") from error
