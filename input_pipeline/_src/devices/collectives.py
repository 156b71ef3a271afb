"""The hosts of a mesh, and the sum over all of them on which every message travels."""

import collections
import contextlib
import json
import re
import zlib
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..base import ConfigError, DataError, Json, redact
from ..stream import choose_readers

_LEAST_WORDS = 2048  # Messages are padded to a few sizes, since each size is compiled.
_LOST = re.compile(
    r"Gloo|NCCL|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|[Cc]onnection|heartbeat|[Ss]ocket closed"
)


def split_int64(values: np.ndarray) -> np.ndarray:
    """Devices cut int64 short, so numbers below 2**48 go as two words, the low one with room to sum 65,536 hosts."""
    return np.stack([values & 0xFFFF, values >> 16]).astype(np.uint32)


def join_int64(words: jax.Array) -> np.ndarray:
    low, high = np.asarray(words.addressable_data(0)).astype(np.int64)
    return low + (high << 16)


def compile_for(
    mesh: Mesh, body: Callable, out_specs: object, *arguments: jax.ShapeDtypeStruct
) -> jax.stages.Compiled:
    """Compiled ahead, so that no later mesh context makes it trace again."""
    in_specs = tuple(argument.sharding.spec for argument in arguments)
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(
            body, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
        return jax.jit(mapped).lower(*arguments).compile()


def shared_axes(mesh: Mesh) -> tuple[str, ...]:
    return tuple(axis for axis in mesh.axis_names if mesh.shape[axis] > 1)


def struct_over(mesh: Mesh, shape: tuple[int, ...], dtype: type) -> jax.ShapeDtypeStruct:
    """Of an array to which each device gives a part of this shape."""
    sharding = NamedSharding(mesh, PartitionSpec(shared_axes(mesh) or None))
    return jax.ShapeDtypeStruct((mesh.size * shape[0], *shape[1:]), dtype, sharding=sharding)


class DeviceTransport:
    def __init__(self, mesh: Mesh) -> None:
        if not isinstance(mesh, Mesh):
            raise ConfigError(
                f"mesh is a {type(mesh).__name__}. Pass a jax.sharding.Mesh, such as create_mesh(config)."
            )
        devices = collections.defaultdict(list)
        for device in mesh.devices.flat:
            devices[device.process_index].append(device)
        self.mesh, self.processes = mesh, sorted(devices)
        if jax.process_index() not in devices:
            raise ConfigError(
                f"Process {jax.process_index()} has no device in the mesh, so it must make no iterator."
            )
        self.count, self.index = len(devices), self.processes.index(jax.process_index())
        self.readers = list(range(self.count))
        self.slices = [getattr(devices[process][0], "slice_index", 0) for process in self.processes]
        self.devices = devices[jax.process_index()]
        self.fewest_devices = min(map(len, devices.values()))
        processes = [device.process_index for device in mesh.devices.flat]
        self.hosts_of_devices = np.searchsorted(self.processes, processes).reshape(
            mesh.devices.shape
        )
        self._everywhere = struct_over(mesh, (1,), np.int32).sharding
        self._lost: DataError | None = None
        self._sums: dict[int, jax.stages.Compiled] = {}
        self._zeros: dict[tuple, list[jax.Array]] = {}

    def choose_readers(self, expansion: float) -> None:
        self.readers = choose_readers(self.slices, expansion)

    @contextlib.contextmanager
    def exchanging(self) -> Iterator[None]:
        """Lets our transfers through a user's `jax.transfer_guard`, and says in plain words that a host is gone."""
        if self._lost:
            raise self._lost
        try:
            with jax.transfer_guard("allow"):
                yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if self.count == 1 or not _LOST.search(str(error)):
                raise
            self._lost = DataError(
                "Another host has died or cannot be reached, so the hosts cannot exchange batches. Look for the first "
                f"error in the other hosts' logs, and restart the job. JAX says: {redact(str(error).splitlines()[0])}"
            )
            raise self._lost from error

    def spread(self, parts: list[np.ndarray], shape: tuple[int, ...], dtype: type) -> jax.Array:
        """Puts `parts` on this host's first devices. The others give zeros, which stay on them from step to step."""
        arrays = jax.device_put(parts, self.devices[: len(parts)]) if parts else []
        if len(parts) < len(self.devices):
            arrays += self.zeros(shape, dtype)[len(parts) :]
        return jax.make_array_from_single_device_arrays(
            (self.mesh.size * shape[0], shape[1]), self._everywhere, arrays
        )

    def zeros(self, shape: tuple[int, ...], dtype: type) -> list[jax.Array]:
        if (shape, dtype) not in self._zeros:
            self._zeros[shape, dtype] = [
                jax.device_put(np.zeros(shape, dtype), device) for device in self.devices
            ]
        return self._zeros[shape, dtype]

    def compile_total(self, size: int) -> None:
        if self.count > 1 and size not in self._sums:
            words, axes = struct_over(self.mesh, (2, size), np.uint32), shared_axes(self.mesh)
            self._sums[size] = compile_for(
                self.mesh, lambda x: jax.lax.psum(x, axes), PartitionSpec(), words
            )

    def total(self, values: np.ndarray) -> np.ndarray:
        """The sum of every host's `values`. A collective."""
        if self.count == 1:
            return values
        self.compile_total(len(values))
        return join_int64(
            self._sums[len(values)](self.spread([split_int64(values)], (2, len(values)), np.uint32))
        )

    def gather(self, value: Json) -> list[Json]:
        """Every host's JSON value. A collective."""
        if self.count == 1:
            return [json.loads(json.dumps(value))]
        data = b"" if value is None else zlib.compress(json.dumps(value).encode())
        words = np.frombuffer(data + bytes(-len(data) % 4), "<u4")
        sizes = np.zeros(max(_LEAST_WORDS, self.count), np.int64)
        sizes[self.index] = len(words)
        ends = np.cumsum([0, *self.total(sizes)[: self.count]]).tolist()
        table = np.zeros(max(_LEAST_WORDS, 1 << ends[-1].bit_length()), np.int64)
        table[ends[self.index] : ends[self.index + 1]] = words
        table = self.total(table).astype("<u4")
        parts = (table[ends[host] : ends[host + 1]].tobytes() for host in range(self.count))
        return [
            json.loads(zlib.decompressobj().decompress(part)) if part else None for part in parts
        ]
