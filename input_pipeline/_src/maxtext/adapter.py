"""Hooks into an installed MaxText, so that its trainers read, save and restore our iterator."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from ..base import ConfigError, log
from ..config import Config, maxtext_folder, sides_of, sources_of
from ..devices import DeviceTransport, create_iterators
from .checkpoints import DataCheckpoints, for_snapshots
from .hooks import hook
from .keys import KeyKeeper
from .losses import SourceLosses

_PYCONFIG = "maxtext.configs.pyconfig"
_PIPELINE = "maxtext.input_pipeline.input_pipeline_interface"
_TRAIN = "maxtext.trainers.pre_train.train"
_TRAIN_UTILS = "maxtext.utils.train_utils"
_MAXTEXT_UTILS = "maxtext.utils.maxtext_utils"
_DATA_LOADER = "maxtext.common.data_loader"
_GRAIN_UTILITY = "maxtext.common.grain_utility"
_CHECKPOINTING = "maxtext.common.checkpointing"
_SNAPSHOTTING = "maxtext.common.snapshotting"
_METRICS = "maxtext.common.metric_logger"
_ENGINE = "maxtext.experimental.maxtext_engine.train"
_TUNIX_HOOKS = "maxtext.trainers.post_train.hooks"
_TUNIX_SFT = "maxtext.trainers.post_train.sft.train_sft"
_DISTILLATION = "maxtext.trainers.post_train.distillation.train_distill"
_DISTILLATION_UTILS = "maxtext.trainers.post_train.distillation.distillation_utils"

_NOT_UNDER_TUNIX = (
    "enable_rampup_batch_size",
    "use_multimodal",
    "extra_columns",
    "enable_emergency_checkpoint",
    "enable_multi_tier_checkpointing",
)


def install(**keys: object) -> None:
    """Makes MaxText's trainers use this pipeline.

    `keys` are those of ours that YAML cannot hold, such as a weight that is a function.
    """
    if not maxtext_folder():
        raise ConfigError(
            "MaxText is not installed. Run `pip install maxtext==0.2.7` with Python 3.12."
        )
    _adapter.keys.given = keys
    # All are checked before any is applied, so a MaxText that we do not know stays untouched.
    hooks = [
        *_config_hooks(_adapter.keys),
        *_data_hooks(_adapter),
        *_checkpoint_hooks(_adapter.checkpoints),
        *_loss_hooks(_adapter.losses),
    ]
    for apply in hooks:
        apply()
    for module in (_TUNIX_HOOKS, _ENGINE):  # They took the function when they were imported.
        if module in sys.modules:
            hook(module, "create_data_iterator", ("config", "mesh"), _adapter.create)()


def _config_hooks(keys: KeyKeeper) -> list[Callable[[], None]]:
    """Returns the hooks that keep our keys out of MaxText's config."""
    return [
        hook(_PYCONFIG, "_resolve_or_infer_config", ("argv",), keys.note_arguments),
        hook(_PYCONFIG, "_prepare_for_pydantic", ("raw_keys", "config_class"), keys.take),
    ]


def _data_hooks(adapter: "_Adapter") -> list[Callable[[], None]]:
    """Returns the hooks that feed MaxText's loop from our iterators."""
    loader_parameters = ("config", "mesh", "data_iterator")
    return [
        hook(_PIPELINE, "create_data_iterator", ("config", "mesh"), adapter.create),
        hook(_TRAIN_UTILS, "create_dataloader", loader_parameters, _without_ramp_up),
        hook(_DATA_LOADER, "loader_exception_guard", ("config",), _stop_only_at_the_end),
        hook(_TRAIN, "train_loop", ("config", "recorder"), adapter.train),
        hook(_MAXTEXT_UTILS, "get_shaped_batch", ("config", "batch_sharding"), adapter.shape),
        hook(_METRICS, "MetricLogger.record_train_metrics", ("self", "metrics"), adapter.record),
    ]


def _checkpoint_hooks(checkpoints: DataCheckpoints) -> list[Callable[[], None]]:
    """Returns the hooks that keep the data's state with the model's."""
    save_parameters = ("checkpoint_manager", "step", "state", "config")
    load_parameters = ("checkpoint_manager", "data_iterator")
    return [
        hook(_GRAIN_UTILITY, "for_save", ("data_iterator",), _save_as_it_is),
        hook(_CHECKPOINTING, "save_checkpoint", save_parameters, checkpoints.save),
        hook(_CHECKPOINTING, "load_state_if_possible", load_parameters, checkpoints.load),
        hook(_SNAPSHOTTING, "_elastic_iterator", ("data_iterator",), for_snapshots),
    ]


def _loss_hooks(losses: SourceLosses) -> list[Callable[[], None]]:
    """Returns the hooks that carry each source's loss to the metrics."""
    return [
        hook(_TRAIN, "loss_fn", ("model", "config", "data"), losses.loss),
        hook(_TRAIN, "train_step", ("model", "config"), losses.step),
        hook(_TRAIN, "eval_step", ("model", "config"), losses.step),
        hook(_METRICS, "MetricLogger.write_metrics", ("self", "metrics", "step"), losses.write),
        hook(_METRICS, "MetricLogger._accumulate_eval_metrics", ("self",), losses.note_evaluation),
    ]


class _Adapter:
    """Holds the iterators of the run, and the parts that the hooks share."""

    def __init__(self) -> None:
        self.keys = KeyKeeper()
        self.checkpoints = DataCheckpoints()
        self.losses = SourceLosses()
        self._train: Any = None
        self._evaluation: Any = None
        self._in_native_loop = False  # whether MaxText's own loop is running, and not Tunix's

    def create(self, original: Callable, config: Any, mesh: Mesh) -> object:
        """Makes the iterators of training and evaluation, and binds the other hooks to them."""
        distils = not self._in_native_loop and _DISTILLATION in sys.modules
        under_tunix = distils or (not self._in_native_loop and _TUNIX_HOOKS in sys.modules)
        ours = self.keys.config_of(
            config,
            # The compiled step expects the loaded rows, and slices the rest off. These two do not.
            batch_layout="trained" if config.use_dpo or distils else "loaded",
            use_tunix_gradient_accumulation=under_tunix,
            vocab_size=config.vocab_size,  # Here even the default is the size of the embedding.
        )
        _refuse_prompts(ours)
        if under_tunix:
            _refuse_what_tunix_ignores(ours)
        has_source_column = self._wants_source_column(ours)
        for earlier in (self._train, self._evaluation):
            if earlier:  # The trainer has started again, perhaps on another mesh.
                earlier.close()
        train, evaluation = create_iterators(ours, mesh, source_of_each_token=has_source_column)
        self._train = train
        self._evaluation = evaluation

        self.checkpoints.start(train, DeviceTransport(mesh), config, ours.allow_data_restart)
        if not config.use_dpo:
            self.losses.start(train.source_names, evaluation.source_names if evaluation else ())
        if has_source_column and not self._in_native_loop:
            self._follow_tunix_losses()
        if jax.process_index() == 0:
            differences = "; ".join(_differences(ours))
            log.warning("input_pipeline feeds this run. Unlike stock MaxText: %s.", differences)
        if under_tunix and config.checkpoint_dir:
            self.checkpoints.follow_tunix()
        if distils:
            self._follow_distillation()
        return train, evaluation

    def _wants_source_column(self, config: Any) -> bool:
        """Tells whether the loss is split by source. That of a single source is the whole loss."""
        if config.dataset_type == "synthetic":
            return False
        if all(len(sources_of(config, train)) == 1 for train in sides_of(config)):
            return False
        is_tunix_sft = _TUNIX_SFT in sys.modules and config.training_objective == "causal_lm"
        conditions = {
            "use_dpo": config.use_dpo,
            "num_vocab_tiling": config.num_vocab_tiling > 1,
            "compiled_trainstep_file": config.compiled_trainstep_file,
            "enable_diloco": config.enable_diloco,
            "this trainer": not self._in_native_loop and not is_tunix_sft,
        }
        obstacles = [name for name, holds in conditions.items() if holds]
        if obstacles and jax.process_index() == 0:
            log.warning(
                "With %s, MaxText gives us no loss for each token: the metrics have no loss by "
                "source.",
                obstacles[0],
            )
        return not obstacles

    def _follow_tunix_losses(self) -> None:
        hook(_TUNIX_SFT, "loss_fn", ("model", "config", "data"), self.losses.loss)()
        parameters = ("trainer", "mt_config")
        hook(_TUNIX_SFT, "use_maxtext_loss_function", parameters, self.losses.follow_tunix)()

    def _follow_distillation(self) -> None:
        # The data has resumed already, and the trainer's own restore would only warn of a failure.
        restore = "MaxTextCheckpointManager.restore_iterator"
        hook(_DISTILLATION_UTILS, restore, ("self",), lambda *_: self._train)()
        hook(_DISTILLATION_UTILS, "MaxTextToTunixIterator.__iter__", ("self",), _new_pass)()

    def shape(self, original: Callable, *arguments: object, **keywords: object) -> object:
        """Gives the shapes of our columns, so that the step need not be compiled a second time."""
        batch = original(*arguments, **keywords)
        given = inspect.signature(original).bind(*arguments, **keywords).arguments
        iterator = self._evaluation if given.get("is_eval") else self._train
        columns = getattr(iterator, "column_shapes", None)
        if not columns:
            return batch
        rows = batch["inputs"].shape[:-1]
        sharding = batch["inputs"].sharding
        return {
            name: jax.ShapeDtypeStruct(rows + each.shape[1:], each.dtype, sharding=sharding)
            for name, each in columns.items()
        }

    def train(self, original: Callable, *arguments: object, **keywords: object) -> object:
        """Runs MaxText's loop, and then waits for its last checkpoint.

        If the loop ends early, MaxText leaves that half written, and its hosts hang at their exit.
        """
        self._in_native_loop = True
        try:
            return original(*arguments, **keywords)
        finally:
            self._in_native_loop = False
            self.checkpoints.wait()

    def record(
        self, original: Callable, logger: object, metrics: Any, *rest: object, **keywords: object
    ) -> object:
        """Adds the iterator's statistics to the metrics of a step."""
        if self._train:
            for name, value in self._train.stats().items():
                metrics["scalar"][f"data/{name}"] = value
        return original(logger, metrics, *rest, **keywords)


_adapter = _Adapter()


def _refuse_prompts(config: Config) -> None:
    if config.dataset_type == "synthetic":
        return
    if any(source.task_name == "prompts" for source in sources_of(config, train=True)):
        raise ConfigError(
            "MaxText's trainers that this pipeline feeds have no use for `task: prompts`. Give "
            "them to a learner of Tunix, with input_pipeline.tunix.connect."
        )


def _refuse_what_tunix_ignores(config: Config) -> None:
    for key in _NOT_UNDER_TUNIX:
        if getattr(config, key, False):
            raise ConfigError(
                f"MaxText's Tunix trainers have no use for {key}. "
                "Remove it, or give --trainer=train."
            )


def _differences(config: Config) -> Iterator[str]:
    """Gives the ways in which this run's batches differ from those of stock MaxText."""
    yield "batches are the same on any cluster, and each row holds one source"
    if config.enable_data_shuffling and config.data_shuffle != "global":
        yield "blocks of records are shuffled (data_shuffle=global shuffles single records)"
    if config.packing:
        yield "rows are packed more tightly"
        if config.mask_document_boundaries:
            yield "no loss crosses a document's end (mask_document_boundaries=false restores it)"
    if config.long_records == "auto" and not config.use_truncation:
        yield (
            "long text is split, and a chat or pair that does not fit is refused "
            "(long_records=truncate cuts them)"
        )
    yield "masks come from lengths and padding is 0"
    if config.use_sft:
        yield "a conversation is templated as a whole"


def _save_as_it_is(original: Callable, iterator: object, *rest: object) -> object:
    """Leaves our iterator unwrapped, since Orbax can save it."""
    return iterator


def _new_pass(original: Callable, wrapper: Any) -> object:
    """Passes `iter()` on through distillation's wrapper, or its second evaluation is empty."""
    iter(wrapper._iterator)
    return original(wrapper)


def _without_ramp_up(
    original: Callable, config: Any, mesh: object, iterator: object, recorder: object, _: object
) -> object:
    """Makes MaxText's loader with no ramp-up of its own, since our batches have ramped up."""
    return original(config, mesh, iterator, recorder, None)


@contextlib.contextmanager
def _stop_only_at_the_end(original: Callable, config: Any) -> Iterator[None]:
    """Lets our errors through. MaxText takes any for the end of the data, and reports success."""
    from maxtext.utils.exceptions import StopTraining

    try:
        yield
    except StopIteration as end:
        raise StopTraining("The training data has ended.") from end
