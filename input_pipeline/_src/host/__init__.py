"""One host's part in the stream: it joins the schedule, the windows and the other hosts, still without JAX."""

from .cluster_plan import choose_readers, slab_sizes
from .loop import HostLoop
from .open_data import ListedSource, OpenData
from .opening import open_data
from .restoring import restore
from .slab import DESTINATION, Batch, SlabLayout, SlabSize
from .stats import WaitWatch
from .status import status_size
from .stream import HostStream
from .transport import NoExchange, Sent, SingleHost, Transport, on_all_hosts, require_same_config
