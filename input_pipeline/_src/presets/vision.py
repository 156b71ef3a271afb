"""`use_multimodal`: a record has a prompt, a response and images.

MaxText's own processors do what is particular to a model. They import JAX, so they are imported
only where they are used.
"""

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from ..base import ConfigError, Json
from ..config import Config, IdleKeys, Keys, Preset, SourceSpec, maxtext_folder, read_chain
from ..formats import Record
from ..rows import LEARNT, TOKENS, BadRecordError, Field, MismatchError
from ..tasks import StoredImage, Task
from ..tasks.columns import as_text, column_of

_POSITIONS = "inputs_position"
_OTHER_RESPONSES = "other_responses"
_PROCESSOR_KEYS = (
    "model_name",
    "vision_encoder_block",
    "decoder_block",
    "use_mrope",
    "position_id_per_seconds",
    "image_placeholder",
    "default_prompt",
    "max_num_images_per_example",
    "max_target_length",
    "use_audio_in_video",
    "image_size_for_vit",
    "patch_size_for_vit",
    "spatial_merge_size_for_vit",
    "temporal_patch_size_for_vit",
    "num_channels_for_vit",
)


@dataclasses.dataclass(frozen=True)
class VisionPreset(Preset):
    """Keeps the keys of MaxText's config that its processors read."""

    task_name = "vision"

    processor_keys: Keys

    @classmethod
    def is_chosen(cls, config: Config) -> bool:
        return config.use_multimodal

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Takes each of the processors' keys from the config, or else from the model's file."""
        if not config.use_sft or not config.sft_train_on_completion_only or config.packing:
            raise ConfigError(
                "use_multimodal=true needs use_sft=true, sft_train_on_completion_only=true and "
                "packing=false. For text alone, set use_multimodal=false."
            )
        defaults = _keys_of_model(getattr(config, "model_name", ""))
        return cls({key: getattr(config, key, defaults.get(key)) for key in _PROCESSOR_KEYS})

    @classmethod
    def idle_keys(cls, config: Config, sources: Sequence[SourceSpec]) -> Iterator[IdleKeys]:
        if cls.is_chosen(config):
            template_keys = ["chat_template", "chat_template_path", "chat_template_kwargs"]
            yield IdleKeys(template_keys, "use_multimodal uses no template")
        else:
            yield IdleKeys(["train_image_column", "eval_image_column"], "use_multimodal=false")

    def shared(self) -> Keys:
        return {"use_multimodal": self.processor_keys}

    def make_task(self, spec: SourceSpec) -> Task:
        return MaxTextVision(self.processor_keys)


def _keys_of_model(name: str) -> Keys:
    """Returns MaxText's defaults, with those of one model on top."""
    folder = maxtext_folder()
    if not folder:
        raise ConfigError(
            "use_multimodal=true calls MaxText's processors. "
            "Install maxtext==0.2.7, or write an ip.Task."
        )
    model = folder / "configs" / "models" / f"{name}.yml"
    if not model.is_file():
        raise ConfigError(
            "use_multimodal=true needs the model_name of one of MaxText's vision models."
        )
    return read_chain(str(folder / "configs" / "base.yml")) | read_chain(str(model))


def _with_scalars(normalize: Callable[..., np.ndarray]) -> Callable[..., np.ndarray]:
    """Speeds up MaxText's `normalize_images`, which it gives three equal float64s.

    One float32 in their place gives the same bits, and halves the time for an image.
    """

    def as_scalar(values: Any) -> Any:
        first = np.float32(np.ravel(values)[0])
        if (np.asarray(values) == first).all():
            return first
        return values

    @functools.wraps(normalize)
    def faster(images: np.ndarray, mean: Any, std: Any) -> np.ndarray:
        return normalize(images, as_scalar(mean), as_scalar(std))

    return faster


class MaxTextVision(Task):
    """Makes a row of each record. Its pixels are a late field, decoded just before their step."""

    is_random = False

    def __init__(self, processor_keys: Mapping[str, Json]) -> None:
        from maxtext.multimodal import utils

        utils.normalize_images = _with_scalars(inspect.unwrap(utils.normalize_images))
        self._config = types.SimpleNamespace(**processor_keys)
        self._family = str(self._config.vision_encoder_block)
        shape = self._usual_shape()
        self._most_images = self._count_images_of_row()
        if self._family == "gemma3":
            shape = (self._most_images, *shape[1:])
        if self._family.startswith("qwen"):
            sample = self._process_blank_image()
            shape = sample.pixel_values.shape[1:]
            self._grid = sample.pixel_grid_thw

        fields = [Field("images", shape=tuple(map(int, shape)), dtype=np.float32, late=True)]
        if self._family == "llama4":
            fields.append(Field("image_masks", shape=(1, shape[0]), late=True))
        if self._config.use_mrope:
            fields.append(Field(_POSITIONS, shape=(3,)))
        self.fields = fields

    def _usual_shape(self) -> tuple[int, ...]:
        """Returns the shape that MaxText gives the images of one row when it builds the model."""
        from maxtext.multimodal import processor

        name = self._config.model_name
        shape = processor.get_dummy_image_shape_for_init(name)[1:]
        if not shape or "maxtext-omni" in name:
            raise ConfigError(f"use_multimodal=true, but we have no images for model_name={name}.")
        return shape

    def _count_images_of_row(self) -> int:
        """Returns how many images a row may have. Only Gemma 3 takes more than one."""
        from maxtext.multimodal import processor

        config = self._config
        limit = config.max_num_images_per_example
        if self._family != "gemma3":
            if limit > 1:
                raise self._several_images_error(f"max_num_images_per_example={limit}")
            return 1
        fitting = (config.max_target_length - 1) // processor.get_image_offsets(config, None)
        if not fitting:
            raise ConfigError(
                f"max_target_length={config.max_target_length} has no room for an image. Raise it."
            )
        if limit > 0:
            return min(limit, fitting)
        return fitting

    def _process_blank_image(self) -> Any:
        """Shows what Qwen makes of any image, since it resizes them all alike."""
        from maxtext.multimodal import processor

        if not self._config.image_size_for_vit:
            raise ConfigError(
                "image_size_for_vit=null would give each image another shape. Set a size."
            )
        blank = np.zeros((64, 64, 3), np.uint8)
        return processor.preprocess_image_for_training([blank], self._config)

    def _several_images_error(self, cause: str) -> ConfigError:
        return ConfigError(
            f"{cause}, but MaxText's trainer would part several images from their row with "
            f"{self._config.model_name}. Set max_num_images_per_example=1, or use Gemma 3."
        )

    def setup(self) -> None:
        """Checks that the source has the columns that this model can take."""
        spec = self.inputs.spec
        if len(spec.columns) != 2:
            raise ConfigError(
                f"{spec.columns_key}={list(spec.columns)}, but use_multimodal needs "
                "[prompt, response]."
            )
        is_limited_to_one = self._config.max_num_images_per_example == 1
        if len(spec.image_columns) > 1 and self._family != "gemma3" and not is_limited_to_one:
            raise self._several_images_error(f"The image columns are {list(spec.image_columns)}")
        self._encode = self.tokenizer.encode
        self._bos = self.tokenizer.bos_id

    def read(self, record: Record, rng: Any) -> dict[str, Any]:
        """Returns the prompt and the response as one document, whose images are still encoded."""
        from maxtext.multimodal import processor

        images = self._images_of(record)
        prompt = self._prompt_of(record)
        response = processor.reformat_response(self._response_of(record), self._config.model_name)
        prompt_ids = self._encode_prompt(prompt, images)
        ids = np.append(prompt_ids, self._encode(response))
        is_response = np.arange(len(ids)) >= len(prompt_ids)
        document = {TOKENS: ids, LEARNT: is_response, "images": images}
        if self._config.use_mrope:
            document[_POSITIONS] = self._positions(ids, images)
        return document

    def _images_of(self, record: Record) -> list[StoredImage]:
        """Returns the images in a record's image columns, in their order."""
        names = self.inputs.spec.image_columns
        missing = [name for name in names if name not in record]
        if missing and not self.inputs.file_class.omits_nulls:
            raise MismatchError(
                f"has no column {missing[0]!r}. Set train_image_column and eval_image_column"
            )
        if len(missing) == len(names) and isinstance(record.get("image"), bytes | list):
            raise MismatchError(
                f"has an image, but not in {list(names)}. "
                "Set train_image_column and eval_image_column to image"
            )
        images = self.images([record.get(name) for name in names])
        limit = self._config.max_num_images_per_example
        if len(names) > 1 and limit > 0:
            images = images[:limit]
        if len(images) > self._most_images:
            raise BadRecordError(
                f"has {len(images)} images, but a row of this model and length holds "
                f"{self._most_images}"
            )
        return images

    def _prompt_of(self, record: Record) -> str:
        """Returns the prompt, or `default_prompt` if the record has none."""
        spec = self.inputs.spec
        column = self.data_columns[0]
        default = self._config.default_prompt
        if default and record.get(column) in (None, ""):
            return as_text(default, column, spec)
        return as_text(column_of(record, column, spec), column, spec)

    def _response_of(self, record: Record) -> str:
        """Returns the response. A list may hold those of several people, but only one is learnt."""
        spec = self.inputs.spec
        column = self.data_columns[1]
        stored = column_of(record, column, spec)
        if not len(stored):
            raise BadRecordError(f"has no response in the column {column!r}")
        if not isinstance(stored, list):
            stored = [stored]
        responses = [as_text(each, column, spec) for each in stored]
        different = len(set(responses))
        if different > 1 and _OTHER_RESPONSES not in self.inputs.settings.template.ignored:
            raise MismatchError(
                f"has {different} different responses in the column {column!r}. "
                f"To learn only the first, set chat_ignore=[{_OTHER_RESPONSES}]"
            )
        return responses[0]

    def _encode_prompt(self, prompt: str, images: list[StoredImage]) -> np.ndarray:
        """Returns the prompt's ids in the model's own form, with placeholders for the images."""
        from maxtext.multimodal import processor

        config = self._config
        text = processor.reformat_prompt(
            prompt, config.image_placeholder, config.model_name, len(images)
        )
        ids = self._encode(text)[: self.row_length]
        if processor.reformatted_prompt_needs_bos(config.model_name):
            ids = np.append(np.int32(self._bos or 0), ids)
        if images:
            ids = processor.prepare_text_for_image_fusion(ids, config, self._image_facts(images))
        return ids

    def _image_facts(self, images: list[StoredImage]) -> Any:
        """Returns what the text needs of the processor's output, without decoding any pixels."""
        facts = types.SimpleNamespace(num_images=len(images))
        if self._family.startswith("qwen"):
            facts.pixel_grid_thw = self._grid
        if self._family == "llama4":
            from maxtext.multimodal import processor_llama4 as llama

            width, height = images[0].size
            resolutions = llama.find_supported_resolutions()
            canvas = llama.get_best_resolution(height, width, resolutions, False)
            facts.aspect_ratios = np.array([canvas]) // llama.LLAMA4_TILE_SIZE
        return facts

    def _positions(self, ids: np.ndarray, images: list[StoredImage]) -> np.ndarray:
        """Returns the three coordinates that `use_mrope` gives each token."""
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
        """Decodes a row's images, and pads them with blank ones to the shape of the field."""
        from maxtext.multimodal import processor

        if not stored["images"]:
            return {}
        decoded = [image.pixels() for image in stored["images"]]
        output = processor.preprocess_image_for_training(decoded, self._config)
        shape = self.fields[0].shape
        pixels = np.asarray(output.pixel_values).reshape(-1, *shape[1:])
        missing = shape[0] - len(pixels)
        if missing:
            pixels = np.pad(pixels, [(0, missing)] + [(0, 0)] * (pixels.ndim - 1))
        if self._family == "llama4":
            return {"images": pixels, "image_masks": output.pixel_mask}
        return {"images": pixels}
