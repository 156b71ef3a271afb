"""Builds a mesh from MaxText's keys, and says how a batch lies on it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, PartitionSpec

from ..base import ConfigError, suggest
from ..config import DATA_AXES, PARALLELISM, Config, as_config

_REST = -1  # As in MaxText, an axis of this size takes the devices that the others leave.
# A mesh spans two networks: `ici` within a slice, and `dcn` between slices.
_DEFAULT_AXES = {"ici": "fsdp", "dcn": "data"}
_MEMBERS = {"ici": "devices in a slice", "dcn": "slices"}


class BatchAxes(NamedTuple):
    """The axes of the mesh over which a batch is sharded."""

    rows: list[str]
    tokens: list[str]


def create_mesh(config: Any, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Builds a mesh with the axes `mesh_axes`, of all devices unless some are given.

    `ici_<axis>_parallelism` sizes an axis in a slice, and `dcn_<axis>_parallelism` across slices.
    """
    config = as_config(config)
    if devices is None:
        devices = jax.devices()
    grid = _device_grid(config, list(devices))
    axis_type = AxisType.Explicit if config.shard_mode == "explicit" else AxisType.Auto
    return Mesh(grid, tuple(config.mesh_axes), axis_types=(axis_type,) * len(config.mesh_axes))


def _device_grid(config: Config, devices: list[jax.Device]) -> np.ndarray:
    """Arranges the devices in the mesh's shape. `num_slices` may make each process a slice."""
    real_slices = len({getattr(device, "slice_index", 0) for device in devices})
    slices = config.num_slices if config.num_slices > 0 else real_slices
    if len(devices) % slices:
        raise ConfigError(
            f"num_slices={slices} does not divide {len(devices)} devices. Remove the key."
        )
    ici = axis_sizes(config, "ici", len(devices) // slices)
    dcn = axis_sizes(config, "dcn", slices)
    may_split = config.allow_split_physical_axes
    if slices == 1:
        return mesh_utils.create_device_mesh(ici, devices, allow_split_physical_axes=may_split)
    processes = len({device.process_index for device in devices})
    if slices not in (real_slices, processes):
        raise ConfigError(
            f"num_slices={slices}, but the devices are in {real_slices} slices. Remove the key."
        )
    return mesh_utils.create_hybrid_device_mesh(
        ici,
        dcn,
        devices,
        process_is_granule=slices != real_slices,
        allow_split_physical_axes=may_split,
    )


def axis_sizes(config: Config, network: str, count: int) -> list[int]:
    """Returns each axis's size on a network, such that their product is `count`.

    One axis may be -1, and takes what is left. If the mesh lacks the axis that does so by default,
    its first axis does.
    """
    sizes = _given_sizes(config, network)
    first_axis = config.mesh_axes[0]
    lacks_rest = _DEFAULT_AXES[network] not in sizes and _REST not in sizes.values()
    if lacks_rest and sizes[first_axis] == 1:
        sizes[first_axis] = _REST

    filled = list(sizes.values())
    if filled.count(_REST) == 1:
        others = math.prod(size for size in filled if size != _REST)
        filled[filled.index(_REST)] = count // others
    if _REST in filled or math.prod(filled) != count:
        given = {axis: size for axis, size in sizes.items() if size != 1}
        raise ConfigError(
            f"The {network}_*_parallelism keys give {given}, which does not make {count} "
            f"{_MEMBERS[network]}. Their product must; one of them may be -1."
        )
    return filled


def _given_sizes(config: Config, network: str) -> dict[str, int]:
    """Reads each axis's size on a network from the keys. An axis without a key has 1."""
    sizes = dict.fromkeys(config.mesh_axes, 1)
    for key, size in config:
        match = PARALLELISM.fullmatch(key)
        if not match or match.group(1) != network:
            continue
        axis = match.group(2)
        if axis == "pipeline":
            axis = "stage"
        if not isinstance(size, int) or (size < 1 and size != _REST):
            raise ConfigError(f"{key}={size!r}, but it must be a positive whole number or -1.")
        if axis in sizes:
            sizes[axis] = size
        elif size > 1:
            raise ConfigError(f"{key}={size}, but mesh_axes has no {axis!r}.{suggest(axis, sizes)}")
    return sizes


def sharded_axes(config: Config, shape: Mapping[str, int]) -> BatchAxes:
    """Returns the axes of `data_sharding` that a mesh of this shape has."""
    sharding = config.data_sharding
    if sharding == [DATA_AXES]:  # The default also fits a mesh that has none of MaxText's names.
        rows = [axis for axis in DATA_AXES if axis in shape]
        return BatchAxes(rows=rows or list(shape), tokens=[])

    named = [axis for entry in sharding for axis in entry]
    known = {*shape, *DATA_AXES, "diloco"}
    if not known.issuperset(named) or len(sharding) > 2 or len(set(named)) < len(named):
        raise ConfigError(
            f"data_sharding={sharding} does not fit a mesh with the axes {list(shape)}. "
            "Write [[axis, ...]], naming each axis of the batch once."
        )
    rows, tokens = [*sharding, [], []][:2]
    return BatchAxes(
        rows=[axis for axis in rows if axis in shape],
        tokens=[axis for axis in tokens if axis in shape],
    )


def dividing(axes: list[str], shape: Mapping[str, int], size: int) -> tuple[str, ...]:
    """Drops axes from the end until their product divides `size`.

    Axes of sizes 2 and 4 both divide 8 rows. For 6 rows only the first is kept.
    """
    while size % math.prod(shape[axis] for axis in axes):
        axes = axes[:-1]
    return tuple(axes)


def spec_of(row_axes: tuple[str, ...], token_axes: tuple[str, ...] = ()) -> PartitionSpec:
    """Makes the spec of a column whose rows, and perhaps tokens, are sharded over these axes."""
    if not token_axes:
        return PartitionSpec(row_axes or None)
    return PartitionSpec(row_axes or None, token_axes)
