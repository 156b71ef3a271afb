"""Makes parts as Ray tasks. Ray places them, and runs those of a lost node again."""

import functools
import logging
import os
from collections.abc import Sequence
from typing import Any

from ..base import ConfigError, DataError, PipelineError, describe, redact
from ..sources import Counts
from .job import Job, PartKey, Progress
from .making import make_part
from .processes import Processes

_RETRIES = 10  # of a task whose worker or node is lost. Spot machines go often.
_LEAST_BLOCKS_PER_CORE = 32  # A task that has several cores must first start a process for each.
_POLL_S = 1


def import_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise ConfigError(
            '--engine ray needs Ray. Install it with `pip install "input-pipeline[ray]"`.'
        ) from None
    return ray


def run_on_ray(job: Job, keys: Sequence[PartKey], progress: Progress) -> None:
    """Uses the cluster of `RAY_ADDRESS`, or else starts one on this machine."""
    ray = import_ray()
    try:
        packed = job.pack()
    except Exception as error:
        raise ConfigError(
            f"--engine ray cannot send the transforms to the cluster ({describe(error)}). "
            "Have them make what cannot be pickled at their first call."
        ) from None
    _connect(ray)
    try:
        # Within a list, Ray passes the reference itself. So a worker fetches the job only once.
        references = [ray.put(packed)]
        task = ray.remote(max_retries=_RETRIES)(_make_part)
        running = {
            task.options(num_cpus=cores).remote(references, key, cores): key
            for key, cores in _cores_of_tasks(ray, job, keys).items()
        }
        while running:
            finished, _ = ray.wait(list(running), num_returns=len(running), timeout=_POLL_S)
            for reference in finished:
                progress.finish(running.pop(reference), _result(ray, reference))
    finally:
        ray.shutdown()


def _connect(ray: Any) -> None:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    address = os.environ.get("RAY_ADDRESS")
    if not address:
        ray.init(address="local", include_dashboard=False, logging_level=logging.WARNING)
        return
    try:
        ray.init(address=address, logging_level=logging.WARNING)
    except (ConnectionError, ValueError) as error:
        raise ConfigError(
            redact(f"Cannot join the cluster of RAY_ADDRESS={address}: {error}")
        ) from None


def _cores_of_tasks(ray: Any, job: Job, keys: Sequence[PartKey]) -> dict[PartKey, int]:
    """Gives a large part several cores, but no more than the smallest node has."""
    all_nodes = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    nodes = [cores for cores in all_nodes if cores] or [1]
    least_bytes = _LEAST_BLOCKS_PER_CORE * job.preparations[0].block_bytes
    return {
        key: max(1, min(cores, min(nodes), job.bytes_of(key) // least_bytes))
        for key, cores in job.cores_for(keys, sum(nodes)).items()
    }


def _result(ray: Any, reference: Any) -> Counts:
    try:
        result = ray.get(reference)
    except ray.exceptions.RayError as error:
        last_line = str(error).strip().rpartition("\n")[2]
        raise DataError(
            f"A Ray task failed: {last_line} Every node needs this release of input_pipeline, and "
            "the modules of your transforms. Run the same command again to go on."
        ) from error
    if isinstance(result, PipelineError):
        raise result
    return result


def _make_part(references: list[Any], key: PartKey, cores: int) -> Counts | PipelineError:
    """Runs on a node. It returns our own errors, since Ray would log them with a traceback."""
    [reference] = references
    preparation = _job_at(reference).preparations[key.preparation]
    try:
        if cores == 1:
            return make_part(preparation, key.part)
        with Processes(import_ray().get(reference), cores) as processes:
            encode_all = functools.partial(processes.encode_all, key.preparation, cores)
            return make_part(preparation, key.part, encode_all)
    except PipelineError as error:
        return error


@functools.lru_cache(maxsize=1)
def _job_at(reference: Any) -> Job:
    return Job.unpack(import_ray().get(reference))
