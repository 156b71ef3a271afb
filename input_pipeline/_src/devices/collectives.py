"""The hosts of a mesh, and the sum over all of them on which every message travels.

To send a message, a host writes it in its own part of a table of zeros. The sum of all hosts'
tables then holds every message.
"""

import collections
import contextlib
import itertools
import json
import re
import zlib
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..base import ConfigError, DataError, Json, offsets_of, redact
from ..stream import choose_readers

_LEAST_WORDS = 2048  # Messages are padded to a few sizes, since each size is compiled.
_LOST = re.compile(
    r"Gloo|NCCL|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|[Cc]onnection|heartbeat|[Ss]ocket closed"
)


def split_int64(values: np.ndarray) -> np.ndarray:
    """Splits numbers below 2**48 into a low and a high word, since devices cut int64 short.

    The low word has 16 bits, which leaves it room for a sum over 65,536 hosts.
    """
    return np.stack([values & 0xFFFF, values >> 16]).astype(np.uint32)


def join_int64(words: jax.Array) -> np.ndarray:
    """Waits for a sum of what `split_int64` gave, and joins its words again."""
    low, high = np.asarray(words.addressable_data(0)).astype(np.int64)
    return low + (high << 16)


def compile_for(
    mesh: Mesh, body: Callable, out_specs: object, *arguments: jax.ShapeDtypeStruct
) -> jax.stages.Compiled:
    """Compiles what each device runs. Done ahead, no later mesh context makes it trace again."""
    in_specs = tuple(argument.sharding.spec for argument in arguments)
    with jax.set_mesh(mesh):
        mapped = jax.shard_map(
            body, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
        return jax.jit(mapped).lower(*arguments).compile()


def shared_axes(mesh: Mesh) -> tuple[str, ...]:
    """Returns the axes that have more than one device."""
    return tuple(axis for axis in mesh.axis_names if mesh.shape[axis] > 1)


def struct_over(mesh: Mesh, shape: tuple[int, ...], dtype: type) -> jax.ShapeDtypeStruct:
    """Describes a global array to which each device gives a part of this shape."""
    sharding = NamedSharding(mesh, PartitionSpec(shared_axes(mesh) or None))
    return jax.ShapeDtypeStruct((mesh.size * shape[0], *shape[1:]), dtype, sharding=sharding)


class DeviceTransport:
    """The `Transport` between the hosts of a mesh. Hosts are numbered in their processes' order."""

    def __init__(self, mesh: Mesh) -> None:
        if not isinstance(mesh, Mesh):
            raise ConfigError(
                f"mesh is a {type(mesh).__name__}. "
                "Pass a jax.sharding.Mesh, such as create_mesh(config)."
            )
        devices = collections.defaultdict(list)  # by process
        for device in mesh.devices.flat:
            devices[device.process_index].append(device)
        process = jax.process_index()
        if process not in devices:
            raise ConfigError(
                f"Process {process} has no device in the mesh, so it must make no iterator."
            )
        self.mesh = mesh
        self.processes = sorted(devices)  # of each host
        self.count = len(devices)
        self.index = self.processes.index(process)
        self.readers = list(range(self.count))
        self.slices = [getattr(devices[each][0], "slice_index", 0) for each in self.processes]

        self.devices = devices[process]  # of this host
        self.fewest_devices = min(map(len, devices.values()))  # of any host
        hosts = np.searchsorted(self.processes, [each.process_index for each in mesh.devices.flat])
        self.hosts_of_devices = hosts.reshape(mesh.devices.shape)

        self._over_all_devices = struct_over(mesh, (1,), np.int32).sharding
        self._lost: DataError | None = None  # raised from now on, once a host is gone
        self._sums: dict[int, jax.stages.Compiled] = {}  # by the size of the table
        self._zeros: dict[tuple, list[jax.Array]] = {}  # by shape and type

    def choose_readers(self, expansion: float) -> None:
        """Makes about one host in `expansion` a reader."""
        self.readers = choose_readers(self.slices, expansion)

    @contextlib.contextmanager
    def exchanging(self) -> Iterator[None]:
        """Lets transfers through a user's `jax.transfer_guard`, and says if a host is gone."""
        if self._lost:
            raise self._lost
        try:
            with jax.transfer_guard("allow"):
                yield
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if self.count == 1 or not _LOST.search(str(error)):
                raise
            reason = redact(str(error).splitlines()[0])
            self._lost = DataError(
                "Another host has died or cannot be reached, so the hosts cannot exchange batches. "
                "Look for the first error in the other hosts' logs, and restart the job. "
                f"JAX says: {reason}"
            )
            raise self._lost from error

    def spread(self, parts: list[np.ndarray], shape: tuple[int, ...], dtype: type) -> jax.Array:
        """Makes a global array of `parts` on this host's first devices, and zeros on the rest."""
        arrays = []
        if parts:
            arrays += jax.device_put(parts, self.devices[: len(parts)])
        if len(parts) < len(self.devices):
            arrays += self._zeros_on_devices(shape, dtype)[len(parts) :]
        rows, columns = shape
        return jax.make_array_from_single_device_arrays(
            (self.mesh.size * rows, columns), self._over_all_devices, arrays
        )

    def _zeros_on_devices(self, shape: tuple[int, ...], dtype: type) -> list[jax.Array]:
        """Returns zeros on each of this host's devices, which stay there from step to step."""
        if (shape, dtype) not in self._zeros:
            zeros = [jax.device_put(np.zeros(shape, dtype), device) for device in self.devices]
            self._zeros[shape, dtype] = zeros
        return self._zeros[shape, dtype]

    def spread_table(self, values: np.ndarray) -> jax.Array:
        """Puts a table of int64 on this host's first device, ready for a sum over all devices."""
        words = split_int64(values)
        return self.spread([words], words.shape, np.uint32)

    def compile_total(self, size: int) -> None:
        """Compiles `total` for tables of this size, so that a later step need not."""
        if self.count == 1 or size in self._sums:
            return
        axes = shared_axes(self.mesh)
        words = struct_over(self.mesh, (2, size), np.uint32)
        self._sums[size] = compile_for(
            self.mesh, lambda part: jax.lax.psum(part, axes), PartitionSpec(), words
        )

    def total(self, values: np.ndarray) -> np.ndarray:
        """Returns the sum of every host's `values`. It is a collective."""
        if self.count == 1:
            return values
        self.compile_total(len(values))
        add_up = self._sums[len(values)]
        return join_int64(add_up(self.spread_table(values)))

    def gather(self, value: Json) -> list[Json]:
        """Returns every host's JSON value. It is a collective.

        One sum tells all hosts the size of each message, and a second carries the messages.
        """
        if self.count == 1:
            return [json.loads(json.dumps(value))]
        words = _to_words(value)
        own_size = np.zeros(max(_LEAST_WORDS, self.count), np.int64)
        own_size[self.index] = len(words)
        sizes = self.total(own_size)[: self.count]

        edges = offsets_of(sizes).tolist()
        table = np.zeros(max(_LEAST_WORDS, 1 << edges[-1].bit_length()), np.int64)
        table[edges[self.index] : edges[self.index + 1]] = words
        messages = self.total(table).astype("<u4")
        return [_from_words(messages[start:stop]) for start, stop in itertools.pairwise(edges)]


def _to_words(value: Json) -> np.ndarray:
    """Compresses a JSON value into 32-bit words. None takes no words."""
    if value is None:
        return np.empty(0, "<u4")
    data = zlib.compress(json.dumps(value).encode())
    padding = bytes(-len(data) % 4)
    return np.frombuffer(data + padding, "<u4")


def _from_words(words: np.ndarray) -> Json:
    """Reads what `_to_words` gave."""
    if not len(words):
        return None
    return json.loads(zlib.decompressobj().decompress(words.tobytes()))
