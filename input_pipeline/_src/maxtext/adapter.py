"""Replaces a few functions of an installed MaxText, so that its trainers read, save and restore our iterator."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.sharding import Mesh

from ..base import ConfigError, log
from ..config import Config, other_keys, sides_of, sources_of
from ..devices import DeviceTransport, create_iterators
from .checkpoints import DataCheckpoints, for_snapshots
from .hooks import hook
from .keys import KeyKeeper
from .losses import SourceLosses

_TUNIX_HOOKS = "maxtext.trainers.post_train.hooks"
_TUNIX_SFT = "maxtext.trainers.post_train.sft.train_sft"
_DISTILLATION = "maxtext.trainers.post_train.distillation"
_NOT_UNDER_TUNIX = (
    *("enable_rampup_batch_size", "use_multimodal", "extra_columns"),
    *("enable_emergency_checkpoint", "enable_multi_tier_checkpointing"),
)


def install(**keys: object) -> None:
    """Makes MaxText's trainers use this pipeline. `keys` are ours that YAML cannot hold, such as a weight function."""
    if not other_keys.maxtext_folder():
        raise ConfigError(
            "MaxText is not installed. Run `pip install maxtext==0.2.7` with Python 3.12."
        )
    _adapter.keys.given, saving = keys, _adapter.checkpoints
    hooks = [
        ("configs.pyconfig", "_resolve_or_infer_config", ("argv",), _adapter.keys.note_arguments),
        (
            "configs.pyconfig",
            "_prepare_for_pydantic",
            ("raw_keys", "config_class"),
            _adapter.keys.take,
        ),
        (
            "input_pipeline.input_pipeline_interface",
            "create_data_iterator",
            ("config", "mesh"),
            _adapter.create,
        ),
        (
            "utils.train_utils",
            "create_dataloader",
            ("config", "mesh", "data_iterator"),
            _without_ramp_up,
        ),
        ("common.data_loader", "loader_exception_guard", ("config",), _stop_only_at_the_end),
        ("common.grain_utility", "for_save", ("data_iterator",), lambda _, iterator, *__: iterator),
        (
            "common.checkpointing",
            "save_checkpoint",
            ("checkpoint_manager", "step", "state", "config"),
            saving.save,
        ),
        ("trainers.pre_train.train", "train_loop", ("config", "recorder"), _adapter.train),
        (
            "common.checkpointing",
            "load_state_if_possible",
            ("checkpoint_manager", "data_iterator"),
            saving.load,
        ),
        ("common.snapshotting", "_elastic_iterator", ("data_iterator",), for_snapshots),
        (
            "common.metric_logger",
            "MetricLogger.record_train_metrics",
            ("self", "metrics"),
            _adapter.record,
        ),
        ("utils.maxtext_utils", "get_shaped_batch", ("config", "batch_sharding"), _adapter.shape),
        ("trainers.pre_train.train", "loss_fn", ("model", "config", "data"), _adapter.losses.loss),
        ("trainers.pre_train.train", "train_step", ("model", "config"), _adapter.losses.step),
        ("trainers.pre_train.train", "eval_step", ("model", "config"), _adapter.losses.step),
        (
            "common.metric_logger",
            "MetricLogger.write_metrics",
            ("self", "metrics", "step"),
            _adapter.losses.write,
        ),
        (
            "common.metric_logger",
            "MetricLogger._accumulate_eval_metrics",
            ("self",),
            _adapter.losses.note_evaluation,
        ),
    ]
    for apply in [hook(f"maxtext.{module}", *rest) for module, *rest in hooks]:  # type: ignore[arg-type]
        apply()
    for name in (
        _TUNIX_HOOKS,
        "maxtext.experimental.maxtext_engine.train",
    ):  # They bind it when they are imported.
        if name in sys.modules:
            hook(name, "create_data_iterator", ("config", "mesh"), _adapter.create)()


class _Adapter:
    def __init__(self) -> None:
        self.keys, self.checkpoints, self.losses = KeyKeeper(), DataCheckpoints(), SourceLosses()
        self._iterators: tuple[Any, Any] = (None, None)
        self._has_source = self._is_native = False

    def create(self, original: Callable, config: Any, mesh: Mesh) -> object:
        distils = f"{_DISTILLATION}.train_distill" in sys.modules and not self._is_native
        tunix = distils or (_TUNIX_HOOKS in sys.modules and not self._is_native)
        ours = self.keys.config_of(
            config,
            # The compiled step expects the loaded rows and slices the rest off. Those two trainers do not slice.
            batch_layout="trained" if config.use_dpo or distils else "loaded",
            use_tunix_gradient_accumulation=tunix,
            vocab_size=config.vocab_size,  # Here even the default is the size of the model's embedding.
        )
        for key in filter(lambda key: tunix and getattr(ours, key, False), _NOT_UNDER_TUNIX):
            raise ConfigError(
                f"MaxText's Tunix trainers have no use for {key}. Remove it, or give --trainer=train."
            )
        self._has_source = self._wants_source(ours)
        for earlier in filter(
            None, self._iterators
        ):  # The trainer has started again, perhaps on another mesh.
            earlier.close()
        self._iterators = train, evaluation = create_iterators(
            ours, mesh, source_of_each_token=self._has_source
        )
        self.checkpoints.start(train, DeviceTransport(mesh), config, ours.allow_data_restart)
        if not config.use_dpo:
            self.losses.start(train.source_names, evaluation.source_names if evaluation else ())
        if self._has_source and not self._is_native:
            hook(_TUNIX_SFT, "loss_fn", ("model", "config", "data"), self.losses.loss)()
            hook(
                _TUNIX_SFT,
                "use_maxtext_loss_function",
                ("trainer", "mt_config"),
                self.losses.follow_tunix,
            )()
        if jax.process_index() == 0:
            log.warning(
                "input_pipeline feeds this run. Unlike stock MaxText: %s.",
                "; ".join(_differences(ours)),
            )
        if tunix and config.checkpoint_dir:
            self.checkpoints.follow_tunix()
        if (
            distils
        ):  # The data has resumed already, and its own restore would only warn of a failure.
            name = "MaxTextCheckpointManager.restore_iterator"
            hook(f"{_DISTILLATION}.distillation_utils", name, ("self",), lambda *_: train)()
            hook(
                f"{_DISTILLATION}.distillation_utils",
                "MaxTextToTunixIterator.__iter__",
                ("self",),
                _new_pass,
            )()
        return train, evaluation

    def _wants_source(self, config: Any) -> bool:
        """The loss of a single source is the whole loss, which needs no column."""
        sides = sides_of(config)
        if config.dataset_type == "synthetic" or all(
            len(sources_of(config, side)) == 1 for side in sides
        ):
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
                "With %s, MaxText gives us no loss for each token: the metrics have no loss by source.",
                obstacle,
            )
        return obstacle is None

    def shape(self, original: Callable, *arguments: object, **keywords: object) -> object:
        """Its step is compiled for these shapes, and would be compiled again for any others."""
        is_eval = (
            inspect.signature(original).bind(*arguments, **keywords).arguments.get("is_eval", False)
        )
        batch = original(*arguments, **keywords)
        if not (columns := getattr(self._iterators[is_eval], "column_shapes", None)):
            return batch
        rows, sharding = batch["inputs"].shape[:-1], batch["inputs"].sharding
        return {
            name: jax.ShapeDtypeStruct(rows + each.shape[1:], each.dtype, sharding=sharding)
            for name, each in columns.items()
        }

    def train(self, original: Callable, *arguments: object, **keywords: object) -> object:
        """When its loop ends early, MaxText leaves a checkpoint half written, and its hosts then hang at exit."""
        self._is_native = True
        try:
            return original(*arguments, **keywords)
        finally:
            self._is_native = False
            self.checkpoints.wait()

    def record(
        self, original: Callable, logger: object, metrics: Any, *rest: object, **keywords: object
    ) -> object:
        if train := self._iterators[0]:
            metrics["scalar"].update(
                {f"data/{name}": value for name, value in train.stats().items()}
            )
        return original(logger, metrics, *rest, **keywords)


_adapter = _Adapter()


def _differences(config: Config) -> Iterator[str]:
    yield "batches are the same on any cluster, and each row holds one source"
    if config.enable_data_shuffling and config.data_shuffle == "block":
        yield "blocks of records are shuffled (data_shuffle=global shuffles single records)"
    if config.packing:
        yield "rows are packed more tightly"
        if config.mask_document_boundaries:
            yield "no loss crosses a document's end (mask_document_boundaries=false restores it)"
    if config.long_records == "auto" and not config.use_truncation:
        yield "long text is split, and a chat or pair that does not fit is refused (long_records=truncate cuts them)"
    yield "masks come from lengths and padding is 0"
    if config.use_sft:
        yield "a conversation is templated as a whole"


def _new_pass(original: Callable, wrapper: Any) -> object:
    """Distillation's wrapper does not pass iter() on, so its second evaluation would be empty."""
    iter(wrapper._iterator)
    return original(wrapper)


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
