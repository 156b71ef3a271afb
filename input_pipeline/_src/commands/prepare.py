"""Tokenizes the data of a config into Megatron's .bin and .idx files. After a kill, the same command goes on."""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import json
import os
import shutil
import tempfile
import threading
from collections.abc import Iterator
from typing import BinaryIO
from urllib.parse import quote

import numpy as np

from ..base import ConfigError, DataError, order, threads
from ..config import MLPERF, OLMO, Keys, PackingSettings, load_config, resolve
from ..formats import make_index
from ..rows import LEARNT, TOKENS, Field, RowFormat, RowRules
from ..sources import MANIFEST, MANIFEST_VERSION, Manifest, is_done, read_manifest
from ..storage import Storage, find_files, is_remote, join_path, local_path
from ..stream import ListedSources, Transport, on_all_hosts, open_sources
from ..workers import Resources, WindowExecutor
from . import cluster, terminal

_PART_BYTES = 256 << 20  # of the source
_LEAST_PARTS = 16
_ONE_A_ROW, _ANY_LENGTH = PackingSettings("none", 0, False), 1 << 40


def configure(parser: argparse.ArgumentParser) -> None:
    terminal.add_config(parser, with_json=False)
    cluster.add_hosts(parser)
    parser.add_argument("--output", required=True, help="a folder or URL that all hosts share")
    parser.add_argument("--eval", action="store_true", help="prepare the evaluation data")


def run(arguments: argparse.Namespace) -> int:
    config = load_config(*arguments.config)
    for key in ("use_dpo", "extra_columns", "use_multimodal", "is_offline_distillation"):
        if getattr(config, key):
            raise ConfigError(
                f"prepare stores tokens and SFT's masks, and would lose the columns of {key}."
            )
    if config.dataset_type == MLPERF:
        raise ConfigError(
            "prepare stores documents, and not the rows of c4_mlperf. Set dataset_type=tfds."
        )
    if config.dataset_type == OLMO:
        raise ConfigError(
            "dataset_type=olmo_grain names token files, which need no preparing. Train on them."
        )
    if (status := cluster.relaunch(arguments)) is not None:
        return status
    import jax

    from ..devices import DeviceTransport

    hosts = DeviceTransport(jax.sharding.Mesh(np.array(jax.devices()), ("hosts",)))
    # The parts must not depend on the keys that only shape batches.
    fixed: Keys = {
        "enable_data_shuffling": False,
        "max_target_length": 2048,
        "enable_rampup_batch_size": False,
    }
    fixed |= {"training_objective": "causal_lm"}  # Noise is drawn when the data is read.
    data = open_sources(
        resolve(config.model_copy(update=fixed), not arguments.eval, hosts.mesh.size), hosts
    )
    output = (
        arguments.output
        if is_remote(arguments.output)
        else os.path.abspath(local_path(arguments.output))
    )
    for index, spec in enumerate(data.settings.sources):
        folder = (
            output
            if len(data.sources) == 1
            else join_path(output, quote(spec.name, safe="").replace(".", "%2E"))
        )
        documents, tokens, bad = _Preparation(
            data, index, folder, hosts, config.data_shuffle_seed
        ).run()
        if hosts.index == 0:
            done = f"wrote {documents:,} documents and {tokens:,} tokens; skipped {bad} bad records"
            terminal.say(f"{spec.name}: {done if documents or bad else 'nothing was left to do'}.")
            files = f"dataset_type=grain grain_{'eval' if arguments.eval else 'train'}_files"
            terminal.say(
                f"Read it with {spec.key if spec.key.endswith('.path') else files}={folder}"
            )
    return 0


class _Preparation:
    def __init__(
        self, data: ListedSources, index: int, folder: str, transport: Transport, seed: int
    ) -> None:
        self._transport, self._storage, self._folder = (
            transport,
            data.sources[index].options.storage,
            folder,
        )
        inputs = data.makers[index].task.inputs
        if inputs.spec.has_user_task:
            raise ConfigError(
                f"prepare would fix one draw of the task of {inputs.spec.name!r}, and lose its fields."
            )
        is_chat = inputs.settings.name == "sft"
        self._has_masks = is_chat  # Even where prompts are learnt, some replies may carry no loss.
        rules = RowRules(RowFormat(_ANY_LENGTH, *[Field(LEARNT)] * self._has_masks), _ONE_A_ROW)
        encoder = dataclasses.replace(data.makers[index].encoder, rules=rules)
        self._maker, self._seed = (
            dataclasses.replace(data.makers[index], encoder=encoder),
            order.seed_of(seed),
        )
        self._resources = Resources.of(data.settings)
        identity, layout = data.sources[index].identity, self._maker.files.layout
        if inputs.file_class.ids_only:
            raise ConfigError(
                f"{inputs.spec.key} names token files, which need no preparing. Train on them."
            )
        self._bad, self._most_bad, self._stop = (
            0,
            data.settings.schedule.max_bad_records,
            threading.Event(),
        )
        self._parts = min(layout.bundles, max(_LEAST_PARTS, layout.span // _PART_BYTES))
        tokenizer = inputs.tokenizer if inputs.tokenizes else None
        is_narrow = tokenizer and tokenizer.reference.size <= 1 << 16 and not self._has_masks
        self._dtype = np.dtype("<u2" if is_narrow else "<i4")
        excluded = [int(values.hashes.sum()) for values in self._maker.excluded]
        chosen = filter(None, (inputs.spec.filters, *excluded))
        reading = _reading_in_manifest(identity.reading)
        self._manifest = {
            "version": MANIFEST_VERSION if self._has_masks else 1,
            "parts": self._parts,
            "source": order.fingerprint(
                identity.files, identity.sample, reading, layout.bundles, *chosen
            ),
            "tokenizer": tokenizer.files.fingerprint if tokenizer else "",
            "tokenizer_name": os.path.basename(tokenizer.files.path.rstrip("/"))
            if tokenizer
            else "",
            "add_bos": inputs.settings.add_bos,
            "add_eos": inputs.settings.add_eos,
        } | ({"chats": identity.tokenizer or "ids"} if is_chat else {})

    def run(self) -> list[int]:
        """The documents, tokens and bad records of the parts that were still to do."""
        hosts = self._transport
        to_do = hosts.gather(on_all_hosts(hosts, self._begin if hosts.index == 0 else list))[0]
        totals = on_all_hosts(hosts, lambda: self._work(to_do[hosts.index :: hosts.count]))
        return [sum(each) for each in zip(*hosts.gather(totals), strict=True)]

    def _begin(self) -> list[int]:
        found = find_files(self._storage, join_path(self._folder, "*"))
        manifest = read_manifest(self._folder, self._storage)
        first = next(WindowExecutor([self._maker], self._resources).read(0, [0], self._seed))
        self._manifest["sample"] = (
            first.summary.checksum
        )  # Only their results tell transforms and formatters apart.
        if manifest is None and not found:
            with _atomic(self._storage, join_path(self._folder, MANIFEST)) as file:
                file.write(json.dumps(self._manifest, indent=2).encode())
        elif manifest is None or not self._is_ours(manifest):
            raise ConfigError(
                f"{self._folder} already holds other files, or data prepared from another source, tokenizer or code. "
                "Give --output an empty folder."
            )
        return [
            part
            for part in range(self._parts)
            if not is_done(join_path(self._folder, f"part-{part:05}"), found)
        ]

    def _is_ours(self, manifest: Manifest) -> bool:
        """The first release noted no sample."""
        unnamed = {"tokenizer_name": ""}
        return {"sample": self._manifest["sample"]} | manifest | unnamed == self._manifest | unnamed

    def _work(self, parts: list[int]) -> list[int]:
        totals = np.zeros(3, np.int64)
        # Only as many parts at once as it takes to keep the workers busy, so that a kill loses little.
        at_once = threads.Pool("prepare", min(threads.CORES + 1, 16))
        with terminal.progress_bar(self._transport.index == 0) as bar:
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
        prefix, lengths, bad = join_path(self._folder, f"part-{part:05}"), list[int](), 0
        bundles = range(
            *(self._maker.files.layout.bundles * i // self._parts for i in (part, part + 1))
        )
        executor = WindowExecutor([self._maker], self._resources)
        with _atomic(self._storage, f"{prefix}.bin") as file:
            for window in executor.read(0, bundles, self._seed, ahead=threads.CORES):
                if self._stop.is_set():
                    raise concurrent.futures.CancelledError
                bad += window.summary.bad
                self._bad += window.summary.bad
                if self._bad > self._most_bad and window.summary.bad:
                    problem = self._maker.problems(window)[0]
                    raise DataError(
                        f"{problem} Mend the data, or raise max_bad_records from {self._most_bad}."
                    )
                documents = window.rows.fields[TOKENS]
                ids = documents.values.astype(self._dtype, copy=False)
                file.write(
                    (
                        np.where(window.rows.fields[LEARNT].values, ids, ~ids)
                        if self._has_masks
                        else ids
                    ).data
                )
                lengths += filter(
                    None, documents.lengths.tolist()
                )  # An excluded document leaves an empty row.
        with _atomic(self._storage, f"{prefix}.idx") as file:
            file.write(make_index(np.array(lengths, np.int64), self._dtype))
        return [len(lengths), sum(lengths), bad]


def _reading_in_manifest(reading: Keys) -> str:
    """How a source is read, as the format of the manifest spells it for its fingerprint."""
    words = [
        reading["format"],
        "text" if reading["tokenize"] else "ids",
        "from",
        reading["columns"],
    ]
    words += [f"{key}={reading[key]}" for key in ("slice", "holdout") if key in reading]
    if "is_held_out" in reading:
        words.append("(held out)")
    if "task" in reading:
        words += ["for", reading["task"]]
    return " ".join(words)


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
                storage.retry(path, lambda: storage.filesystem(path).put_file(draft, path))
            else:
                os.replace(draft, path)
    except OSError as error:
        raise DataError(f"Cannot write {path}: {error}. Check --output.") from error
