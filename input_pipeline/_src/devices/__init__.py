"""From each host's rows to global `jax.Array` batches, and the iterators that users hold."""

from .checkpointable import CheckpointableIterator, Snapshot, read_state
from .collectives import DeviceTransport
from .host_iterator import NumpyExchange, create_host_iterator
from .iterator import DataIterator, create_data_iterator, create_iterators, estimate_steps
from .mesh import create_mesh
from .stream_iterator import StreamIterator
