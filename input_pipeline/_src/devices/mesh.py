"""Builds a mesh from MaxText's keys, and says how a batch lies on it."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, PartitionSpec

from ..base import ConfigError, suggest
from ..config import DATA_AXES, PARALLELISM, Config, as_config


class BatchAxes(NamedTuple):
    """The axes of the mesh over which a batch is sharded."""

    rows: list[str]
    tokens: list[str]


def create_mesh(config: Any, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """A mesh with the axes `mesh_axes`, sized by `ici_<axis>_parallelism` in a slice and `dcn_...` across slices."""
    config, devices = as_config(config), list(jax.devices() if devices is None else devices)
    found = len({getattr(device, "slice_index", 0) for device in devices})
    slices = config.num_slices if config.num_slices > 0 else found
    if len(devices) % slices:
        raise ConfigError(
            f"num_slices={slices} does not divide {len(devices)} devices. Remove the key."
        )
    ici, dcn = axis_sizes(config, "ici", len(devices) // slices), axis_sizes(config, "dcn", slices)
    split = config.allow_split_physical_axes
    if slices == 1:
        grid = mesh_utils.create_device_mesh(ici, devices, allow_split_physical_axes=split)
    elif slices in (found, len({device.process_index for device in devices})):
        grid = mesh_utils.create_hybrid_device_mesh(
            ici, dcn, devices, process_is_granule=slices != found, allow_split_physical_axes=split
        )
    else:
        raise ConfigError(
            f"num_slices={slices}, but the devices are in {found} slices. Remove the key."
        )
    kind = AxisType.Explicit if config.shard_mode == "explicit" else AxisType.Auto
    return Mesh(grid, tuple(config.mesh_axes), axis_types=(kind,) * len(config.mesh_axes))


def axis_sizes(config: Config, network: str, count: int) -> list[int]:
    """One axis may be -1, and takes what is left. If the default's axis is not in the mesh, the first does."""
    sizes, free = dict.fromkeys(config.mesh_axes, 1), config.mesh_axes[0]
    for key, size in config:
        if (match := PARALLELISM.fullmatch(key)) and match.group(1) == network:
            axis = "stage" if match.group(2) == "pipeline" else match.group(2)
            if not isinstance(size, int) or size == 0 or size < -1:
                raise ConfigError(f"{key}={size!r}, but it must be a positive whole number or -1.")
            if axis in sizes:
                sizes[axis] = size
            elif size > 1:
                raise ConfigError(
                    f"{key}={size}, but mesh_axes has no {axis!r}.{suggest(axis, sizes)}"
                )
    default = {"ici": "fsdp", "dcn": "data"}[network]
    if default not in sizes and -1 not in sizes.values() and sizes[free] == 1:
        sizes[free] = -1
    open_axes, fixed = [axis for axis in sizes if sizes[axis] == -1], abs(math.prod(sizes.values()))
    if len(open_axes) > 1 or count % fixed or (not open_axes and fixed != count):
        given = {axis: size for axis, size in sizes.items() if size != 1}
        raise ConfigError(
            f"The {network}_*_parallelism keys give {given}, which does not make {count} "
            f"{'devices in a slice' if network == 'ici' else 'slices'}. Their product must; one of them may be -1."
        )
    return [count // fixed if size == -1 else size for size in sizes.values()]


def sharded_axes(config: Config, shape: Mapping[str, int]) -> BatchAxes:
    """The axes of `data_sharding` that the mesh has."""
    axes = [
        [axis for axis in entry if axis in shape] for entry in (*config.data_sharding, [], [])[:2]
    ]
    if config.data_sharding == [DATA_AXES]:
        return BatchAxes(axes[0] or list(shape), [])
    named = [axis for entry in config.data_sharding for axis in entry]
    unknown = [axis for axis in named if axis not in shape and axis not in ("diloco", *DATA_AXES)]
    if unknown or len(config.data_sharding) > 2 or len(set(named)) < len(named):
        raise ConfigError(
            f"data_sharding={config.data_sharding} does not fit a mesh with the axes {list(shape)}. "
            "Write [[axis, ...]], naming each axis of the batch once."
        )
    return BatchAxes(*axes)


def dividing(axes: list[str], shape: Mapping[str, int], size: int) -> tuple[str, ...]:
    """`axes`, less trailing ones until they divide `size`."""
    while size % math.prod(shape[axis] for axis in axes):
        axes = axes[:-1]
    return tuple(axes)


def spec_of(*axes: tuple[str, ...]) -> PartitionSpec:
    return PartitionSpec(*(entry or None for entry in (axes if axes[-1] else axes[:1])))
