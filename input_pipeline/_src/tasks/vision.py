"""`use_multimodal`: a prompt, a response and images. MaxText's own processors do what is particular to a model."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ..base import ConfigError, Json
from ..formats import Record
from ..rows import LEARNT, TOKENS, BadRecordError, Field, MismatchError
from .columns import as_text, column_of
from .images import StoredImage
from .task import Task

_POSITIONS = "inputs_position"
_OTHER_RESPONSES = "other_responses"


def _with_scalars(normalize: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """MaxText normalizes by three equal float64s. One float32 gives the same bits, and halves an image's time."""

    def scalar(values: Any) -> Any:
        first = np.float32(np.ravel(values)[0])
        return first if (np.asarray(values) == first).all() else values

    return functools.wraps(normalize)(
        lambda images, mean, std: normalize(images, scalar(mean), scalar(std))
    )


class MaxTextVision(Task):
    """`keys` are those of MaxText's config that its processors read."""

    is_random = runs_in_workers = False  # MaxText imports JAX.

    def __init__(self, keys: Mapping[str, Json]) -> None:
        from maxtext.multimodal import processor, utils

        utils.normalize_images = _with_scalars(inspect.unwrap(utils.normalize_images))
        self._config = config = types.SimpleNamespace(**keys)
        shape = processor.get_dummy_image_shape_for_init(config.model_name)[1:]
        if not shape or "maxtext-omni" in config.model_name:
            raise ConfigError(
                f"use_multimodal=true, but we have no images for model_name={config.model_name}."
            )
        self._family, most = str(config.vision_encoder_block), config.max_num_images_per_example
        self._most = 1
        if self._family == "gemma3":
            fitting = (config.max_target_length - 1) // processor.get_image_offsets(config, None)
            self._most = min(most, fitting) if most > 0 else fitting
            shape = (self._most, *shape[1:])
            if not fitting:
                raise ConfigError(
                    f"max_target_length={config.max_target_length} has no room for an image. Raise it."
                )
        elif most > 1:
            raise ConfigError(self._parted(f"max_num_images_per_example={most}"))
        if self._family.startswith(
            "qwen"
        ):  # Every image is resized alike, so any shows what they all become.
            if not config.image_size_for_vit:
                raise ConfigError(
                    "image_size_for_vit=null would give each image another shape. Set a size."
                )
            sample = processor.preprocess_image_for_training(
                [np.zeros((64, 64, 3), np.uint8)], config
            )
            shape, self._grid = sample.pixel_values.shape[1:], sample.pixel_grid_thw
        self.fields = [Field("images", tuple(map(int, shape)), np.float32, late=True)]
        self.fields += [Field("image_masks", (1, shape[0]), late=True)] * (self._family == "llama4")
        self.fields += [Field(_POSITIONS, (3,))] * bool(config.use_mrope)

    def _parted(self, cause: str) -> str:
        return (
            f"{cause}, but MaxText's trainer would part several images from their row with {self._config.model_name}. "
            "Set max_num_images_per_example=1, or use Gemma 3."
        )

    def setup(self) -> None:
        spec = self.inputs.spec
        if len(spec.columns) != 2:
            raise ConfigError(
                f"{spec.columns_key}={list(spec.columns)}, but use_multimodal needs [prompt, response]."
            )
        if (
            len(spec.image_columns) > 1
            and self._family != "gemma3"
            and self._config.max_num_images_per_example != 1
        ):
            raise ConfigError(self._parted(f"The image columns are {list(spec.image_columns)}"))
        self._encode, self._bos = self.tokenizer.encode, self.tokenizer.bos_id

    def read(self, record: Record, rng: Any) -> dict[str, Any]:
        from maxtext.multimodal import processor

        config, images, length = self._config, self._images(record), self.row_length
        prompt, response = self._texts(record)
        prompt = processor.reformat_prompt(
            prompt, config.image_placeholder, config.model_name, len(images)
        )
        asked = self._encode(prompt)[:length]
        if processor.reformatted_prompt_needs_bos(config.model_name):
            asked = np.append(np.int32(self._bos or 0), asked)
        if images:
            asked = processor.prepare_text_for_image_fusion(asked, config, self._outline(images))
        ids = np.append(
            asked, self._encode(processor.reformat_response(response, config.model_name))
        )
        document = {TOKENS: ids, LEARNT: np.arange(len(ids)) >= len(asked), "images": images}
        if config.use_mrope:
            document[_POSITIONS] = self._positions(ids, images)
        return document

    def _images(self, record: Record) -> list[StoredImage]:
        names = self.inputs.spec.image_columns
        missing = [name for name in names if name not in record]
        if missing and not self.inputs.file_class.omits_nulls:
            raise MismatchError(
                f"has no column {missing[0]!r}. Set train_image_column and eval_image_column"
            )
        if len(missing) == len(names) and isinstance(record.get("image"), bytes | list):
            raise MismatchError(
                f"has an image, but not in {list(names)}. Set train_image_column and eval_image_column to image"
            )
        images = self.images([record.get(name) for name in names])
        most = self._config.max_num_images_per_example
        if len(names) > 1 and most > 0:
            images = images[:most]
        if len(images) > self._most:
            raise BadRecordError(
                f"has {len(images)} images, but a row of this model and length holds {self._most}"
            )
        return images

    def _texts(self, record: Record) -> tuple[str, str]:
        spec, (asks, answers) = self.inputs.spec, self.data_columns
        default = self._config.default_prompt
        prompt = (
            default if default and record.get(asks) in (None, "") else column_of(record, asks, spec)
        )
        return as_text(prompt, asks, spec), self._response(record, answers)

    def _response(self, record: Record, column: str) -> str:
        """A list may hold the answers of several people, of which only one can be learnt."""
        spec = self.inputs.spec
        stored = column_of(record, column, spec)
        if not len(stored):
            raise BadRecordError(f"has no response in the column {column!r}")
        responses = [
            as_text(each, column, spec)
            for each in (stored if isinstance(stored, list) else [stored])
        ]
        if (
            len(set(responses)) > 1
            and _OTHER_RESPONSES not in self.inputs.settings.template.ignored
        ):
            raise MismatchError(
                f"has {len(set(responses))} different responses in the column {column!r}. "
                f"To learn only the first, set chat_ignore=[{_OTHER_RESPONSES}]"
            )
        return responses[0]

    def _outline(self, images: list[StoredImage]) -> Any:
        """What the text needs of the processor's output, which is known without the pixels."""
        outline = types.SimpleNamespace(num_images=len(images))
        if self._family.startswith("qwen"):
            outline.pixel_grid_thw = self._grid
        if self._family == "llama4":
            from maxtext.multimodal import processor_llama4 as llama

            width, height = images[0].size
            canvas = llama.get_best_resolution(
                height, width, llama.find_supported_resolutions(), False
            )
            outline.aspect_ratios = np.array([canvas]) // llama.LLAMA4_TILE_SIZE
        return outline

    def _positions(self, ids: np.ndarray, images: list[StoredImage]) -> np.ndarray:
        from maxtext.multimodal.processor_qwen3_omni import get_rope_index

        config = self._config
        positions, _ = get_rope_index(
            input_ids=ids[None],
            image_grid_thw=self._grid if images else None,
            attention_mask=np.ones((1, len(ids)), np.int32),
            spatial_merge_size=config.spatial_merge_size_for_vit,
            position_id_per_seconds=config.position_id_per_seconds,
            config=config,
        )
        return positions[0].astype(np.int32)

    def load(self, stored: Mapping[str, Any]) -> dict[str, np.ndarray]:
        from maxtext.multimodal import processor

        if not (images := stored["images"]):
            return {}
        output = processor.preprocess_image_for_training(
            [image.pixels() for image in images], self._config
        )
        pixels = np.asarray(output.pixel_values).reshape(-1, *self.fields[0].shape[1:])
        if missing := self.fields[0].shape[0] - len(pixels):
            pixels = np.pad(pixels, [(0, missing)] + [(0, 0)] * (pixels.ndim - 1))
        return {"images": pixels} | (
            {"image_masks": output.pixel_mask} if self._family == "llama4" else {}
        )
