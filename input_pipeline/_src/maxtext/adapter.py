"""Replaces a few functions of an installed MaxText, so that its trainers read, save and restore our iterator."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from ..base import ConfigError, StateError, log
from ..config import Config, Keys, environment_keys, load_config, other_keys, per_device_size, sources_of
from ..devices import CheckpointableIterator, Snapshot, create_iterators, read_state
from .hooks import hook
from .losses import SOURCE, SourceLosses

_TUNIX_HOOKS = "maxtext.trainers.post_train.hooks"
_TUNIX_SFT = "maxtext.trainers.post_train.sft.train_sft"
# MaxText checks these for its own pipelines, so it is shown values that pass, and we keep the real ones.
_DISGUISE = {
    "dataset_type": "grain",
    "grain_file_type": "arrayrecord",
    "grain_train_files": "(read by input_pipeline)",
    "grain_eval_files": "(read by input_pipeline)",
    "grain_train_mixture_config_path": "",
    "grain_use_elastic_iterator": False,
}
_WITHOUT_DATA_STATE = ("enable_emergency_checkpoint", "enable_multi_tier_checkpointing")


def install(**keys: object) -> None:
    """Makes MaxText's trainers use this pipeline. `keys` are ours that YAML cannot hold, such as a weight function."""
    if not other_keys.maxtext_folder():
        raise ConfigError("MaxText is not installed. Run `pip install maxtext==0.2.7` with Python 3.12.")
    _adapter.given = keys
    hooks = [
        ("configs.pyconfig", "_prepare_for_pydantic", ("raw_keys", "config_class"), _adapter.take_keys),
        ("input_pipeline.input_pipeline_interface", "create_data_iterator", ("config", "mesh"), _adapter.create),
        ("utils.train_utils", "create_dataloader", ("config", "mesh", "data_iterator"), _without_ramp_up),
        ("common.data_loader", "loader_exception_guard", ("config",), _stop_only_at_the_end),
        ("common.grain_utility", "for_save", ("data_iterator",), lambda _, iterator, *__: iterator),
        ("common.checkpointing", "save_checkpoint", ("checkpoint_manager", "step", "state", "config"), _adapter.save),
        ("trainers.pre_train.train", "train_loop", ("config", "recorder"), _adapter.train),
        ("common.checkpointing", "load_state_if_possible", ("checkpoint_manager", "data_iterator"), _adapter.load),
        ("common.metric_logger", "MetricLogger.record_train_metrics", ("self", "metrics"), _adapter.record),
        ("utils.maxtext_utils", "get_shaped_batch", ("config", "batch_sharding"), _adapter.shape),
        ("trainers.pre_train.train", "loss_fn", ("model", "config", "data"), _adapter.losses.loss),
        ("trainers.pre_train.train", "train_step", ("model", "config"), _adapter.losses.step),
        ("trainers.pre_train.train", "eval_step", ("model", "config"), _adapter.losses.step),
        ("common.metric_logger", "MetricLogger.write_metrics", ("self", "metrics", "step"), _adapter.losses.write),
        ("common.metric_logger", "MetricLogger._accumulate_eval_metrics", ("self",), _adapter.losses.note_evaluation),
    ]
    for apply in [hook(f"maxtext.{module}", *rest) for module, *rest in hooks]:  # type: ignore[arg-type]
        apply()
    for name in (_TUNIX_HOOKS, "maxtext.experimental.maxtext_engine.train"):  # They bind it when they are imported.
        if name in sys.modules:
            hook(name, "create_data_iterator", ("config", "mesh"), _adapter.create)()


class _Adapter:
    def __init__(self) -> None:
        self.given: Keys = {}
        self._keys: Keys = {}  # those that MaxText's config lacks or disguises
        self._restart = False
        self._train: Any = None
        self.losses, self._has_source, self._is_native = SourceLosses(), False, False
        self._saving: Any = None  # the checkpoint manager, once it has been given a step

    def take_keys(self, original: Callable, raw_keys: Keys, config_class: Any = None) -> object:
        from maxtext.configs.types import MaxTextConfig
        from maxtext.utils import max_utils

        config_class = config_class or MaxTextConfig
        new = set(Config.model_fields) - set(config_class.model_fields)
        raw_keys = raw_keys | environment_keys(new, {}) | self.given
        for key in raw_keys.keys() - new - set(config_class.model_fields):
            other_keys.check(key, raw_keys[key], Config.model_fields, strict=False)
        raw_keys = {key: None if str(value).lower() == "none" else value for key, value in raw_keys.items()}
        disguise = {} if raw_keys.get("dataset_type") == "synthetic" else _DISGUISE
        self._keys = {key: raw_keys[key] for key in (*new, *disguise) if key in raw_keys}
        shared = [
            key for key in ("gradient_accumulation_steps", "dataset_type", *other_keys.REFUSED) if key in raw_keys
        ]
        early = Config(**{key: raw_keys[key] for key in shared} | self._keys)
        _refuse(raw_keys, early)
        self._restart = early.allow_data_restart
        keys = original({key: raw_keys[key] for key in raw_keys if key not in new} | disguise, config_class)
        if 0 < float(keys["expansion_factor_real_data"]) < 1:
            keys["expansion_factor_real_data"] = -1  # MaxText needs it to resume on fewer hosts. We do not.
        if early.global_batch_size:
            max_utils.maybe_initialize_jax_distributed_system(keys)
            keys["per_device_batch_size"] = per_device_size(early, jax.device_count())
        return keys

    def create(self, original: Callable, config: Any, mesh: Mesh) -> object:
        tunix = _TUNIX_HOOKS in sys.modules
        if tunix and config.enable_rampup_batch_size:
            raise ConfigError("The Tunix trainers have no ramp-up. Set enable_rampup_batch_size=false.")
        fitted = {
            # The compiled step expects the loaded rows and slices the rest off. DPO's does not slice.
            "batch_layout": "trained" if config.use_dpo else "loaded",
            "use_tunix_gradient_accumulation": tunix,
            "vocab_size": config.vocab_size,  # Here even the default is the size of the model's embedding.
        }
        ours = load_config(config, **self._keys | fitted)
        self._has_source = self._wants_source(ours)
        self._train, evaluation = create_iterators(ours, mesh, source_of_each_token=self._has_source)
        if not config.use_dpo:
            self.losses.start(self._train.source_names, evaluation.source_names if evaluation else ())
        if self._has_source and not self._is_native:
            hook(_TUNIX_SFT, "loss_fn", ("model", "config", "data"), self.losses.loss)()
            hook(_TUNIX_SFT, "use_maxtext_loss_function", ("trainer", "mt_config"), self.losses.follow_tunix)()
        if jax.process_index() == 0:
            log.warning("input_pipeline feeds this run. Unlike stock MaxText: %s.", "; ".join(_differences(ours)))
        if tunix and config.checkpoint_dir:
            self._follow_tunix(config.checkpoint_dir)
        return self._train, evaluation

    def _wants_source(self, config: Any) -> bool:
        """The loss of a single source is the whole loss, which needs no column."""
        sides = (True, False) if config.eval_interval > 0 else (True,)
        if config.dataset_type == "synthetic" or all(len(sources_of(config, side)) == 1 for side in sides):
            return False
        is_tunix_sft = _TUNIX_SFT in sys.modules and config.training_objective == "causal_lm"
        obstacles = {
            "use_dpo": config.use_dpo,
            "num_vocab_tiling": config.num_vocab_tiling > 1,
            "compiled_trainstep_file": config.compiled_trainstep_file,
            "enable_diloco": config.enable_diloco,
            "this trainer": not self._is_native and not is_tunix_sft,
        }
        if (obstacle := next(filter(obstacles.get, obstacles), None)) and jax.process_index() == 0:
            log.warning(
                "With %s, MaxText gives us no loss for each token: the metrics have no loss by source.", obstacle
            )
        return obstacle is None

    def shape(self, original: Callable, *arguments: object, **keywords: object) -> object:
        batch = original(*arguments, **keywords)
        return batch | {SOURCE: batch["inputs"]} if self._has_source else batch

    def save(self, original: Callable, *arguments: object, **keywords: object) -> object:
        bound = inspect.signature(original).bind(*arguments, **keywords)
        if isinstance(bound.arguments.get("data_iterator"), CheckpointableIterator):
            bound.arguments["config"] = _AsGrain(bound.arguments["config"])
            self._saving = bound.arguments["checkpoint_manager"]
        return original(*bound.args, **bound.kwargs)

    def train(self, original: Callable, *arguments: object, **keywords: object) -> object:
        """When its loop ends early, MaxText leaves a checkpoint half written, and its hosts then hang at exit."""
        from maxtext.common import checkpointing

        self._is_native = True
        try:
            return original(*arguments, **keywords)
        finally:
            self._is_native = False
            if manager := self._saving:
                self._saving = None
                checkpointing.wait_until_finished(manager)

    def load(self, original: Callable, *arguments: object, **keywords: object) -> object:
        from etils import epath
        from maxtext.common import checkpointing

        bound = inspect.signature(original).bind(*arguments, **keywords)
        given = bound.arguments
        if isinstance(given["data_iterator"], CheckpointableIterator):
            manager, step = given["checkpoint_manager"], given.get("step", -1)
            step = None if manager is None else checkpointing.latest_step(manager) if step < 0 else step
            if step is not None:
                self._resume(manager.directory / str(step))
            elif path := given["load_full_state_from_path"]:
                self._resume(epath.Path(path.rstrip("/").removesuffix("/items")))
            given["data_iterator"] = None
        return original(*bound.args, **bound.kwargs)

    def _resume(self, checkpoint: Any) -> None:
        try:
            self._train.set_state(read_state(checkpoint / "iter"))
        except StateError as error:
            if not self._restart and self._train.source_names != ["synthetic"]:
                raise StateError(f"{error} To go on from the start of the data, set allow_data_restart=true.") from None
            log.warning("%s The data starts again from its beginning.", error)

    def _follow_tunix(self, folder: str) -> None:
        """Tunix's checkpoints have no place in the data, so we add ours to them."""
        from etils import epath
        from orbax.checkpoint import utils

        if steps := utils.checkpoint_steps(folder) if epath.Path(folder).exists() else None:
            self._resume(epath.Path(folder) / str(max(steps)))
        snapshots: dict[int, Snapshot] = {}

        def save(original: Callable, manager: Any, step: int, items: Any, *rest: object) -> object:
            # It asks after every step, and again at the end, when it has fetched one batch too many.
            snapshot = snapshots.get(step) or Snapshot(self._train.get_state(), 0)
            snapshots.clear()
            snapshots[step] = snapshot
            return original(manager, step, items | {"iter": snapshot}, *rest)

        parameters = ("self", "step", "checkpointables")
        hook("tunix.sft.checkpoint_manager", "CheckpointManager._save_checkpointables", parameters, save)()

    def record(self, original: Callable, logger: object, metrics: Any, *rest: object, **keywords: object) -> object:
        if self._train is not None:
            metrics["scalar"].update({f"data/{name}": value for name, value in self._train.stats().items()})
        return original(logger, metrics, *rest, **keywords)


_adapter = _Adapter()


def _refuse(keys: Keys, ours: Config) -> None:
    for key in _WITHOUT_DATA_STATE:
        if keys.get(key):
            raise ConfigError(f"{key}=true restores checkpoints that have no place in the data. Turn it off.")
    if ours.add_source_column:
        raise ConfigError("add_source_column=true adds a column that MaxText's step does not take. Remove the key.")
    if "batch_layout" in keys:
        raise ConfigError("batch_layout is chosen to fit MaxText's compiled step. Remove the key.")


def _differences(config: Config) -> Iterator[str]:
    yield "batches are the same on any cluster, and each row holds one source"
    if config.enable_data_shuffling and config.data_shuffle == "block":
        yield "blocks of records are shuffled (data_shuffle=global shuffles single records)"
    if config.packing:
        yield "rows are packed more tightly"
        if config.mask_document_boundaries:
            yield "no loss crosses a document's end (mask_document_boundaries=false restores it)"
    yield "masks come from lengths and padding is 0"
    if config.use_sft:
        yield "a conversation is templated as a whole"


def _without_ramp_up(
    original: Callable, config: Any, mesh: object, iterator: object, recorder: object, _: object
) -> object:
    return original(config, mesh, iterator, recorder, None)  # Our schedule has ramped up already.


@contextlib.contextmanager
def _stop_only_at_the_end(original: Callable, config: Any) -> Iterator[None]:
    """MaxText takes any error from the iterator for the end of the data, and exits with success."""
    from maxtext.utils.exceptions import StopTraining

    try:
        yield
    except StopIteration as end:
        raise StopTraining("The training data has ended.") from end


class _AsGrain:
    """MaxText saves an iterator only if dataset_type is grain."""

    dataset_type = "grain"

    def __init__(self, config: Any) -> None:
        self._config = config

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)
