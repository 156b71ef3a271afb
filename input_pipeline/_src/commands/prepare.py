"""Tokenizes a config's data once, and writes a config that trains on it. Run it again to go on."""

import argparse
import contextlib
import importlib.util
import os
import sys
from collections.abc import Sequence
from typing import NamedTuple
from urllib.parse import quote

import numpy as np

from ..base import ConfigError, DataError, usable_cores
from ..config import Config, DataSettings, Keys, chosen_preset, load_config, resolve, sources_of
from ..preparing import (
    Job,
    Preparation,
    begin,
    check_bad_records,
    done_parts,
    hashes_of,
    import_ray,
    plan_preparation,
    read_counts,
    refuse_edited_files,
    refuse_unknown_columns,
    run_here,
    run_on_ray,
    watching_user_files,
    write_totals,
)
from ..sources import EVALUATION_FOLDER, Counts, Source, read_manifest, source_seed_of
from ..storage import is_remote, join_path, local_path
from ..stream import (
    ListedSources,
    SingleHost,
    Transport,
    check_overlap,
    on_all_hosts,
    open_all_sources,
)
from . import cluster, prepare_report, terminal
from .prepared_config import check_config_file, write_config_file

_KEYS_WITH_FIELDS = ("use_multimodal", "is_offline_distillation")
# These keys do not change the output. They are overridden so that any config suits one device.
_FIXED_KEYS: Keys = {
    "enable_data_shuffling": False,
    "enable_rampup_batch_size": False,
    "global_batch_size": None,
    "per_device_batch_size": 1.0,
    "eval_per_device_batch_size": 0.0,
    "expansion_factor_real_data": -1.0,
    "eval_steps": -1,
    "training_objective": "causal_lm",  # Noise is drawn when the data is read.
    # Planning tokenizes only a few records, and the fast backend takes seconds to load.
    "tokenizer_backend": "reference",
}


class Share(NamedTuple):
    """One of `jobs` that divide the parts among them."""

    job: int
    jobs: int


def configure(parser: argparse.ArgumentParser) -> None:
    terminal.add_config(parser, with_json=False)
    parser.add_argument("--output", required=True, help="a folder or URL that all machines share")
    parser.add_argument(
        "--engine",
        choices=["local", "ray"],
        default="local",
        help="this machine's cores (the default), or the Ray cluster of RAY_ADDRESS",
    )
    parser.add_argument(
        "--part", type=_parse_share, metavar="I/N", help="do the share of job I of N, from 0"
    )
    parser.add_argument(
        "--keep-columns",
        type=_parse_names,
        action="extend",
        default=[],
        metavar="NAME,NAME",
        help="keep these columns beside the tokens, for later filters and exclusions",
    )
    parser.add_argument(
        "--eval", action="store_true", help="prepare only the evaluation data, with no config"
    )
    cluster.add_hosts(parser)


def run(arguments: argparse.Namespace) -> int:
    config = load_config(*arguments.config)
    _refuse_what_would_be_lost(config)
    _check_flags(arguments)
    hosts: Transport = SingleHost()
    if _uses_jax(arguments):
        status = cluster.relaunch(arguments)
        if status is not None:
            return status
        hosts = _jax_hosts()

    output = arguments.output.rstrip("/") or "/"
    if not is_remote(output):
        output = os.path.abspath(local_path(output))
    share = arguments.part or Share(job=hosts.index, jobs=hosts.count)
    job = on_all_hosts(hosts, lambda: _plan(config, output, arguments))
    with contextlib.closing(job.preparations[0].storage):
        made = on_all_hosts(hosts, lambda: _make_share(job, share, arguments, hosts.index == 0))
        made = sum(hosts.gather(made))

        def finish() -> None:
            if hosts.index == 0:
                _finish(job, config, output, arguments, made)

        on_all_hosts(hosts, finish)
    return 0


def _parse_share(text: str) -> Share:
    job, _, jobs = text.partition("/")
    if not job.isdecimal() or not jobs.isdecimal() or int(job) >= int(jobs):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N, with I from 0 to N - 1")
    return Share(job=int(job), jobs=int(jobs))


def _parse_names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if not all(names):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of names, such as id,url")
    return names


def _refuse_what_would_be_lost(config: Config) -> None:
    for key in _KEYS_WITH_FIELDS:
        if getattr(config, key):
            raise ConfigError(
                f"prepare stores tokens and columns, and would lose the fields of {key}. "
                "Train on the records as they are."
            )
    reason = chosen_preset(config).why_not_prepared
    if reason:
        raise ConfigError(reason)


def _check_flags(arguments: argparse.Namespace) -> None:
    ways = {
        "--engine ray": arguments.engine == "ray",
        "--part": arguments.part,
        "--hosts": arguments.hosts,
    }
    given = [flag for flag, is_given in ways.items() if is_given]
    if len(given) > 1:
        raise ConfigError(f"{given[0]} and {given[1]} each divide the work. Remove one.")
    cluster.check_hosts(arguments)
    if arguments.engine == "ray":
        import_ray()


def _uses_jax(arguments: argparse.Namespace) -> bool:
    if arguments.part or arguments.engine == "ray":
        return False
    return bool(arguments.hosts) or _may_be_on_jax_cluster()


def _may_be_on_jax_cluster() -> bool:
    """Looks for the signs by which JAX finds a cluster, without importing it."""
    variables = os.environ
    if "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        return True
    if "JAX_COORDINATOR_ADDRESS" in variables or "JAX_COORDINATOR_IP" in variables:
        return True
    if variables.get("JAX_PLATFORMS") == "cpu":
        return False
    is_slurm_step = "SLURM_STEP_NODELIST" in variables and variables.get("SLURM_NTASKS", "1") != "1"
    is_mpi = variables.get("OMPI_COMM_WORLD_SIZE", "1") != "1"
    is_indexed_job = {"KUBERNETES_SERVICE_HOST", "JOB_COMPLETION_INDEX"} <= variables.keys()
    is_tpu_host = importlib.util.find_spec("libtpu") is not None
    return is_slurm_step or is_mpi or is_indexed_job or is_tpu_host


def _jax_hosts() -> Transport:
    import jax

    from ..devices import DeviceTransport

    return DeviceTransport(jax.sharding.Mesh(np.array(jax.devices()), ("hosts",)))


def _plan(config: Config, output: str, arguments: argparse.Namespace) -> Job:
    """Lists the sources and cuts them into parts. It writes nothing."""
    with watching_user_files() as paths:
        preparations = _plan_sources(config, output, arguments)
    hashes = hashes_of(paths)
    return Job(
        preparations=[each.with_user_files(hashes) for each in preparations],
        allows_fast_tokenizer=config.tokenizer_backend == "auto",
    )


def _plan_sources(config: Config, output: str, arguments: argparse.Namespace) -> list[Preparation]:
    settings = list(map(_unpacking_only_for_holdouts, _settings_of_sides(config, arguments.eval)))
    sides = open_all_sources(settings, SingleHost())
    if not arguments.eval:
        check_overlap(sides, SingleHost())  # The prepared folders would no longer show a leak.
        check_config_file(sides[0].storage, output)
    is_alone = len(sides[0].sources) == 1
    if not is_alone and read_manifest(output, sides[0].storage):
        raise ConfigError(f"{output} already holds a source. Give --output an empty folder.")
    preparations = _plan_side(sides[0], output, is_alone, arguments.keep_columns)
    for evaluation in sides[1:]:
        parent = join_path(output, EVALUATION_FOLDER)
        preparations += _plan_side(evaluation, parent, False, arguments.keep_columns)
    refuse_unknown_columns(preparations, arguments.keep_columns)
    return preparations


def _unpacking_only_for_holdouts(settings: DataSettings) -> DataSettings:
    """A hold-out must have the records that training would hold out, however long that takes."""
    sources = [
        spec if spec.holdout else spec._replace(data_shuffle="stream") for spec in settings.sources
    ]
    storage = settings.storage._replace(limits_unpacking=False)
    return settings._replace(sources=sources, storage=storage)


def _settings_of_sides(config: Config, only_evaluation: bool) -> list[DataSettings]:
    """Returns the settings of training, and those of evaluation if there is any data for it."""
    fixed = config.model_copy(update=_FIXED_KEYS)
    if only_evaluation:
        return [resolve(fixed, train=False, devices=1)]
    training = resolve(fixed, train=True, devices=1)
    holds_out = any(spec.holdout for spec in training.sources)
    if config.eval_interval > 0 or (holds_out and sources_of(fixed, train=False)[0].is_held_out):
        return [training, resolve(fixed, train=False, devices=1)]
    return [training]


def _plan_side(
    side: ListedSources, parent: str, is_alone: bool, keep_columns: Sequence[str]
) -> list[Preparation]:
    """Gives each source a folder in `parent`. One that `is_alone` gets `parent` itself."""

    def plan(source: Source) -> Preparation:
        folder = parent
        if not is_alone:
            folder = join_path(parent, quote(source.spec.name, safe="").replace(".", "%2E"))
        # Random transforms get the draws that the first epoch would give them.
        seed = side.epoch_seed(source_seed_of(source.spec), 0)
        return plan_preparation(source, side.storage, folder, seed, keep_columns)

    return side.storage.pools.listers.map(plan, side.sources)


def _make_share(job: Job, share: Share, arguments: argparse.Namespace, is_shown: bool) -> int:
    """Makes the parts of a share that are not done, and returns how many those were."""
    done = [begin(preparation) for preparation in job.preparations]
    own = job.share(share.job, share.jobs)
    own_done = [
        {key.part for key in own if key.preparation == index} & parts
        for index, parts in enumerate(done)
    ]
    for preparation, parts in zip(job.preparations, own_done, strict=True):
        refuse_edited_files(preparation, parts)
    keys = [key for key in own if key.part not in done[key.preparation]]
    if not keys:
        return 0

    # The bad records of earlier runs count too. Other jobs' are added when all parts are done.
    counts = list(map(read_counts, job.preparations, own_done))
    check_bad_records(job.preparations, counts)

    with prepare_report.JobProgress(job, keys, counts, is_shown) as progress:
        if arguments.engine == "ray":
            run_on_ray(job, keys, progress)
        else:
            processes = job.preparations[0].source.settings.reader.processes
            run_here(job, keys, usable_cores() if processes is None else processes, progress)
    return len(keys)


def _finish(
    job: Job, config: Config, output: str, arguments: argparse.Namespace, made: int
) -> None:
    """If all parts are there, totals their counts and writes the config."""
    preparations = job.preparations
    parts = sum(len(each.parts) for each in preparations)
    done = sum(len(done_parts(each)) for each in preparations)
    if done < parts and arguments.part:
        prepare_report.tell_of_share(made, done, parts)
        return
    if done < parts:
        raise DataError(
            f"{output} holds only {done:,} of the {parts:,} parts that were written. "
            "Give --output a bucket, or a folder that all machines share."
        )

    counts = [read_counts(each, range(len(each.parts))) for each in preparations]
    check_bad_records(preparations, counts)
    _refuse_empty_sources(preparations, counts, config.eval_interval > 0 or arguments.eval)
    for preparation, own in zip(preparations, counts, strict=True):
        write_totals(preparation, own)
    prepare_report.tell_of_sources(preparations, counts, made)

    filled = [each for each, own in zip(preparations, counts, strict=True) if own.documents]
    if arguments.eval:
        prepare_report.tell_of_evaluation(filled)
    else:
        prepare_report.tell_of_config(write_config_file(config, arguments.config, filled, output))


def _refuse_empty_sources(
    preparations: Sequence[Preparation], counts: Sequence[Counts], evaluates: bool
) -> None:
    """Refuses what a run on the text would. Some held-out parts may be empty, but not all."""
    held_out = []
    for preparation, own in zip(preparations, counts, strict=True):
        spec = preparation.source.spec
        if spec.is_held_out:
            held_out.append(own.documents)
        elif not own.documents:
            raise DataError(
                f"The source {spec.name!r} gave no documents: {prepare_report.left_out_text(own)}. "
                "Check its data and filters."
            )
    if evaluates and held_out and not any(held_out):
        raise ConfigError(
            "The holdout is too small to hold a record, so evaluation has no data. Raise holdout."
        )
