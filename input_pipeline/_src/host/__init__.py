"""One host's part in the stream: it joins the schedule, the windows and the other hosts, still without JAX."""

from .loop import HostLoop, steps_ahead
from .memory import least_bytes, open_bundles, slab_bytes
from .opening import open_sources
from .restoring import restore
from .slab import DESTINATION, Batch, Slab, SlabLayout, SlabSize
from .sources import ListedSource, ListedSources
from .stats import StarvationWarning
from .status import status_size
from .stream import HostStream
from .transport import (
    BatchExchange,
    NoExchange,
    Sent,
    SingleHost,
    Transport,
    choose_readers,
    on_all_hosts,
    require_same_config,
)
