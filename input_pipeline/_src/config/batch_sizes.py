"""How many rows a step loads and trains on."""

import math
from typing import NamedTuple

from ..base import ConfigError
from .keys import Config

Ramp = tuple[tuple[int, int], ...]
"""For each stage of a ramp-up, the batch that follows it and its rows. A state holds these."""


class BatchSizes(NamedTuple):
    """The rows of one step, under MaxText's names."""

    global_batch_size_to_load: int
    global_batch_size_to_train_on: int
    micro_batch_size_to_train_on: int


def calculate_global_batch_sizes(
    per_device_batch_size: float,
    expansion_factor_real_data: float,
    num_devices: int,
    gradient_accumulation_steps: int,
) -> BatchSizes:
    """Works out the rows of a step as MaxText does.

    Each device loads at least one row, times the expansion factor, though fewer may be trained on.

    >>> tuple(calculate_global_batch_sizes(2, 4, num_devices=8, gradient_accumulation_steps=3))
    (192, 48, 16)
    """
    if gradient_accumulation_steps < 1:
        raise ConfigError(
            f"gradient_accumulation_steps={gradient_accumulation_steps}, but it must be at least 1."
        )
    trained = int(num_devices * per_device_batch_size)
    if trained < 1:
        raise ConfigError(
            f"A per_device_batch_size of {per_device_batch_size} on {num_devices} devices is less "
            "than one row. Raise it, or set global_batch_size."
        )
    expansion = expansion_factor_real_data if expansion_factor_real_data > 0 else 1
    loaded = int(num_devices * max(per_device_batch_size, 1) * expansion)
    return BatchSizes(
        global_batch_size_to_load=loaded * gradient_accumulation_steps,
        global_batch_size_to_train_on=trained * gradient_accumulation_steps,
        micro_batch_size_to_train_on=trained,
    )


def per_device_size(config: Config, devices: int) -> float:
    """Returns `per_device_batch_size`, or what `global_batch_size` makes it."""
    if config.global_batch_size is None:
        return config.per_device_batch_size
    micro_batch = config.global_batch_size // config.gradient_accumulation_steps
    size = micro_batch / devices
    if int(devices * size) != micro_batch:  # As floats, 49 * (1 / 49) is below 1.
        return math.nextafter(size, math.inf)
    return size


def sizes_of(config: Config, devices: int, train: bool) -> BatchSizes:
    """Returns the rows of a step of training, or of evaluation, which accumulates nothing."""
    size = per_device_size(config, devices)
    accumulation_steps = config.gradient_accumulation_steps
    if not train:
        size = config.eval_per_device_batch_size or size
        accumulation_steps = 1
    return calculate_global_batch_sizes(
        per_device_batch_size=size,
        expansion_factor_real_data=max(config.expansion_factor_real_data, 1),
        num_devices=devices,
        gradient_accumulation_steps=accumulation_steps,
    )


class Batching(NamedTuple):
    """The size of each batch of one iterator."""

    rows: int
    loaded_rows: int  # rows in the array: more than `rows` with batch_layout=loaded
    per_step: int = 1  # batches in an optimizer step
    ramp: Ramp = ()

    def rows_at(self, batch: int) -> int:
        """Returns the real rows of the batch with this number."""
        for end, rows in self.ramp:
            if batch < end:
                return rows
        return self.rows

    def shapes(self) -> dict[int, int]:
        """Returns the rows in the array for each number of real rows.

        A ramp-up has no placeholders, since the trainer would take them for real rows.
        """
        return {rows: rows for _, rows in self.ramp} | {self.rows: self.loaded_rows}


def batching_of(config: Config, devices: int, train: bool) -> Batching:
    """Returns the sizes of an iterator's batches. Tunix takes a step as several of them."""
    sizes = sizes_of(config, devices, train)
    rows = sizes.global_batch_size_to_train_on
    loaded_rows = rows
    if config.batch_layout == "loaded":
        loaded_rows = sizes.global_batch_size_to_load
    per_step = 1
    if train and config.use_tunix_gradient_accumulation:
        per_step = config.gradient_accumulation_steps
    ramp: Ramp = ()
    if train and config.enable_rampup_batch_size:
        ramp = _ramp(config, devices, per_step)
    return Batching(
        rows=rows // per_step, loaded_rows=loaded_rows // per_step, per_step=per_step, ramp=ramp
    )


def _ramp(config: Config, devices: int, per_step: int) -> Ramp:
    """Returns the stages. Each takes an equal share of `global_rampup_samples`, in whole steps."""
    start = config.per_device_batch_size_start
    increment = config.per_device_batch_size_increment
    final = per_device_size(config, devices)
    stages = round((final - start) / increment)
    ends_at_final = stages >= 1 and math.isclose(start + stages * increment, final)
    if not ends_at_final or min(start, increment) * devices < 1:
        raise ConfigError(
            f"per_device_batch_size_start={start} cannot rise to a per_device_batch_size of "
            f"{final} in whole steps of per_device_batch_size_increment={increment}, each of at "
            f"least one row on {devices} devices. Change one of the three."
        )
    ramp = []
    end = 0
    for stage in range(stages):
        micro_batch = int(devices * start) + stage * int(devices * increment)
        rows = micro_batch * config.gradient_accumulation_steps
        steps = math.ceil(config.global_rampup_samples / (stages * rows))
        end += steps * per_step
        ramp.append((end, rows // per_step))
    return tuple(ramp)
