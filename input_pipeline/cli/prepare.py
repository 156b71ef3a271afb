"""Tokenizes the data of a config into Megatron's .bin and .idx files. After a kill, the same command goes on."""

import argparse
import collections
import concurrent.futures
import contextlib
import itertools
import json
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, BinaryIO
from urllib.parse import quote

import numpy as np

from input_pipeline import order, threads
from input_pipeline.cli import cluster, terminal
from input_pipeline.config.loading import load_config
from input_pipeline.errors import ConfigError, DataError
from input_pipeline.feed.links import together
from input_pipeline.feed.pipeline import Pipeline, open_pipeline
from input_pipeline.rows.window import Encoded, WindowMaker
from input_pipeline.sources.finding import find
from input_pipeline.sources.megatron import make_index
from input_pipeline.sources.prepared import MANIFEST, MANIFEST_VERSION, is_done, read_manifest
from input_pipeline.sources.storage import Storage, is_remote, join, local_path

_PART_BYTES = 256 << 20  # of the source
_LEAST_PARTS = 16


def configure(parser: argparse.ArgumentParser) -> None:
    terminal.add_config(parser, with_json=False)
    cluster.add_hosts(parser)
    parser.add_argument("--output", required=True, help="a folder or URL that all hosts share")
    parser.add_argument("--eval", action="store_true", help="prepare the evaluation data")


def run(arguments: argparse.Namespace) -> int:
    config = load_config(*arguments.config)
    if config.use_sft or config.use_dpo:
        raise ConfigError("prepare stores bare tokens, which would lose the masks of use_sft and use_dpo.")
    if (status := cluster.relaunch(arguments)) is not None:
        return status
    import jax

    from input_pipeline.devices.hosts import Hosts

    hosts = Hosts(jax.sharding.Mesh(np.array(jax.devices()), ("hosts",)))
    # The parts must not depend on the keys that only shape batches.
    fixed = {"enable_data_shuffling": False, "max_target_length": 2048, "enable_rampup_batch_size": False}
    pipeline = open_pipeline(config.model_copy(update=fixed), not arguments.eval, hosts.mesh.size, hosts)
    output = arguments.output if is_remote(arguments.output) else os.path.abspath(local_path(arguments.output))
    for index, spec in enumerate(pipeline.specs):
        folder = output if len(pipeline.specs) == 1 else join(output, quote(spec.name, safe="").replace(".", "%2E"))
        documents, tokens, bad = _Preparation(pipeline, index, folder).run()
        if hosts.index == 0:
            done = f"wrote {documents:,} documents and {tokens:,} tokens; skipped {bad} bad records"
            terminal.say(f"{spec.name}: {done if documents or bad else 'nothing was left to do'}.")
            files = f"dataset_type=grain grain_{'eval' if arguments.eval else 'train'}_files"
            terminal.say(f"Read it with {spec.key if spec.key.endswith('.path') else files}={folder}")
    return 0


class _Preparation:
    def __init__(self, pipeline: Pipeline, index: int, folder: str) -> None:
        self._peers, self._storage, self._folder = pipeline.peers, pipeline.storage, folder
        self._maker: WindowMaker = pipeline.makers[index]
        config, identity, layout = pipeline.config, pipeline.identities[index], self._maker.source.layout
        if self._maker.source.format.ids_only:
            raise ConfigError(f"{self._maker.spec.key} names token files, which need no preparing. Train on them.")
        self._seed = order.seed_of(config.data_shuffle_seed)
        self._bad, self._most_bad, self._stop = 0, config.max_bad_records, threading.Event()
        self._parts = min(layout.runs, max(_LEAST_PARTS, layout.span // _PART_BYTES))
        recipe, text = pipeline.recipe, bool(identity.tokenizer)
        self._dtype = np.dtype("<u2" if text and recipe.reference.size <= 1 << 16 else "<i4")
        self._manifest = {
            "version": MANIFEST_VERSION,
            "parts": self._parts,
            "source": order.fingerprint(identity.files, identity.sample, identity.reading, layout.runs),
            "tokenizer": recipe.files.fingerprint if text else "",
            "tokenizer_name": os.path.basename(recipe.files.path.rstrip("/")) if text else "",
            "add_bos": config.add_bos,
            "add_eos": config.add_eos,
        }

    def run(self) -> list[int]:
        """The documents, tokens and bad records of the parts that were still to do."""
        peers = self._peers
        to_do = together(peers, lambda: (None, self._begin() if peers.index == 0 else None), slow=True)[1][0]
        totals = np.sum(
            together(peers, lambda: (None, self._work(to_do[peers.index :: peers.count])), slow=True)[1], axis=0
        )
        return totals.tolist()

    def _begin(self) -> list[int]:
        found = find(self._storage, join(self._folder, "*"))
        manifest = read_manifest(self._folder, self._storage)
        if manifest is None and not found:
            with _atomic(self._storage, join(self._folder, MANIFEST)) as file:
                file.write(json.dumps(self._manifest, indent=2).encode())
        elif manifest is None or manifest | {"tokenizer_name": ""} != self._manifest | {"tokenizer_name": ""}:
            raise ConfigError(
                f"{self._folder} already holds other files, or data prepared from another source or tokenizer. "
                "Give --output an empty folder."
            )
        return [part for part in range(self._parts) if not is_done(join(self._folder, f"part-{part:05}"), found)]

    def _work(self, parts: list[int]) -> list[int]:
        totals = np.zeros(3, np.int64)
        # Only as many parts at once as it takes to keep the workers busy, so that a kill loses little.
        at_once = threads.Pool("prepare", min(threads.CORES + 1, 16))
        with terminal.progress_bar(self._peers.index == 0) as bar:
            task = bar.add_task(f"{self._maker.spec.name}: parts of this host", total=len(parts))
            futures = [at_once.submit(self._write, part) for part in parts]
            try:
                for future in concurrent.futures.as_completed(futures):
                    totals += future.result()
                    bar.advance(task)
            finally:
                self._stop.set()
        return totals.tolist()

    def _write(self, part: int) -> list[int]:
        prefix, lengths, bad = join(self._folder, f"part-{part:05}"), list[int](), 0
        with _atomic(self._storage, f"{prefix}.bin") as file:
            for encoded in self._windows(part):
                bad += encoded.summary.bad
                self._bad += encoded.summary.bad
                if self._bad > self._most_bad and encoded.summary.bad:
                    raise DataError(f"{encoded.problem} Mend the data, or raise max_bad_records from {self._most_bad}.")
                if ids := encoded.documents.ids:
                    file.write(ids.joined().astype(self._dtype, copy=False).data)
                    lengths += ids.lengths.tolist()
        with _atomic(self._storage, f"{prefix}.idx") as file:
            file.write(make_index(np.array(lengths, np.int64), self._dtype))
        return [len(lengths), sum(lengths), bad]

    def _windows(self, part: int) -> Iterator[Encoded]:
        source, ahead = self._maker.source, collections.deque[Future[Encoded]]()
        for number in range(*(source.layout.runs * i // self._parts for i in (part, part + 1))):
            run = source.run(number, self._seed)
            for window in itertools.count():
                if self._stop.is_set():
                    raise concurrent.futures.CancelledError
                fetched = run.fetch(window)
                ahead.append(self._storage.pools.workers.submit(self._maker.encode, fetched, self._seed))
                if len(ahead) > threads.CORES:
                    yield ahead.popleft().result()
                if fetched.last:
                    break
        yield from (future.result() for future in ahead)


@contextlib.contextmanager
def _atomic(storage: Storage, path: str) -> Iterator[BinaryIO]:
    """The file appears whole or not at all. An empty one does not appear."""
    folder, _, name = path.rpartition("/")
    try:
        with contextlib.ExitStack() as cleanup:
            if is_remote(path):
                folder = tempfile.mkdtemp(prefix="input_pipeline_")
                cleanup.callback(shutil.rmtree, folder)
            os.makedirs(folder, exist_ok=True)
            draft = os.path.join(folder, f".{name}.tmp")
            with open(draft, "wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if not os.path.getsize(draft):
                os.remove(draft)
            elif is_remote(path):
                filesystem: Any = storage.filesystem(path)
                storage.retry(path, lambda: filesystem.put_file(draft, path))
            else:
                os.replace(draft, path)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error}. Check --output.") from error
