"""How many rows a step loads and trains on."""

import math
from typing import NamedTuple

from ..base import ConfigError
from .keys import Config


class BatchSizes(NamedTuple):
    global_batch_size_to_load: int
    global_batch_size_to_train_on: int
    micro_batch_size_to_train_on: int


def calculate_global_batch_sizes(
    per_device_batch_size: float,
    expansion_factor_real_data: float,
    num_devices: int,
    gradient_accumulation_steps: int,
) -> BatchSizes:
    """MaxText's batch arithmetic.

    >>> tuple(calculate_global_batch_sizes(2, 4, num_devices=8, gradient_accumulation_steps=3))
    (192, 48, 16)
    """
    if gradient_accumulation_steps < 1:
        raise ConfigError(
            f"gradient_accumulation_steps={gradient_accumulation_steps}, but it must be at least 1."
        )
    micro = int(num_devices * per_device_batch_size)
    if micro < 1:
        raise ConfigError(
            f"A per_device_batch_size of {per_device_batch_size} on {num_devices} devices is less than one row. "
            "Raise it, or set global_batch_size."
        )
    expansion = expansion_factor_real_data if expansion_factor_real_data > 0 else 1
    loaded = int(num_devices * max(per_device_batch_size, 1) * expansion)
    return BatchSizes(
        loaded * gradient_accumulation_steps, micro * gradient_accumulation_steps, micro
    )


def per_device_size(config: Config, devices: int) -> float:
    """`per_device_batch_size`, or what `global_batch_size` makes it."""
    if config.global_batch_size is None:
        return config.per_device_batch_size
    micro = config.global_batch_size // config.gradient_accumulation_steps
    size = micro / devices
    return (
        size if int(devices * size) == micro else math.nextafter(size, math.inf)
    )  # 49 * (1 / 49) < 1


def sizes_of(config: Config, devices: int, train: bool) -> BatchSizes:
    size = per_device_size(config, devices)
    return calculate_global_batch_sizes(
        size if train else config.eval_per_device_batch_size or size,
        max(config.expansion_factor_real_data, 1),
        devices,
        config.gradient_accumulation_steps if train else 1,
    )


class Batching(NamedTuple):
    """The size of each batch of one iterator."""

    rows: int
    loaded_rows: int  # rows in the array: more than `rows` with batch_layout=loaded
    per_step: int = 1  # batches in an optimizer step
    ramp: tuple[
        tuple[int, int], ...
    ] = ()  # for each stage of ramp-up: the batch that follows it, and its rows

    def rows_at(self, batch: int) -> int:
        return next((rows for end, rows in self.ramp if batch < end), self.rows)

    def shapes(self) -> dict[int, int]:
        """Rows in the array, by real rows. The trainer would take placeholders for real rows during ramp-up."""
        return {rows: rows for _, rows in self.ramp} | {self.rows: self.loaded_rows}


def batching_of(config: Config, devices: int, train: bool) -> Batching:
    loaded, rows, _ = sizes_of(config, devices, train)
    per_step = (
        config.gradient_accumulation_steps
        if train and config.use_tunix_gradient_accumulation
        else 1
    )
    ramp = _ramp(config, devices, per_step) if train and config.enable_rampup_batch_size else ()
    return Batching(
        rows // per_step,
        (loaded if config.batch_layout == "loaded" else rows) // per_step,
        per_step,
        ramp,
    )


def _ramp(config: Config, devices: int, per_step: int) -> tuple[tuple[int, int], ...]:
    start, increment = config.per_device_batch_size_start, config.per_device_batch_size_increment
    final = per_device_size(config, devices)
    stages = round((final - start) / increment)
    if (
        stages < 1
        or not math.isclose(start + stages * increment, final)
        or min(start, increment) * devices < 1
    ):
        raise ConfigError(
            f"per_device_batch_size_start={start} cannot rise to a per_device_batch_size of {final} in whole steps of "
            f"per_device_batch_size_increment={increment}, each of at least one row on {devices} devices. "
            "Change one of the three."
        )
    ramp, end = [], 0
    for stage in range(stages):
        rows = (
            int(devices * start) + stage * int(devices * increment)
        ) * config.gradient_accumulation_steps
        end += -(-config.global_rampup_samples // (stages * rows)) * per_step
        ramp.append((end, rows // per_step))
    return tuple(ramp)
