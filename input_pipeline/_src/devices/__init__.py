"""From each host's rows to global `jax.Array` batches, and the iterators that users hold."""

from .checkpointable import CheckpointableIterator, Snapshot, read_state
from .collectives import DeviceTransport
from .iterator import DataIterator, create_data_iterator, create_iterators, estimate_steps
from .mesh import create_mesh
