"""One host's part in the stream: it joins the schedule, the windows and the other hosts, still without JAX."""

from .checks import SourceChecks
from .footprint import predict_peak
from .forecast import Sample, forecast, sample_source, steps_until_the_end
from .loop import HostLoop
from .opening import open_sides, open_sources
from .overlap import check_overlap
from .probing import make_tasks
from .restoring import restore
from .settling import settle
from .slab import DESTINATION, Batch, Slab, SlabLayout, SlabSize
from .sources import ListedSources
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
