"""One host's part in the stream. It joins the schedule, the windows and the other hosts.

At the start, `probing` makes the tasks, `opening` lists the sources, and `restoring` fits a saved
state to them. `stream` holds the position, and `loop` makes one batch after another from it.
Nothing here imports JAX: `transport` says what is needed of the devices.
"""

from .checks import SourceChecks
from .diagnosis import Diagnosis, StarvationWarning, diagnose
from .forecast import forecast, steps_until_the_end
from .loop import HostLoop
from .memory import reader_memory
from .opening import open_all_sources, open_sources
from .overlap import check_overlap
from .probing import make_tasks
from .restoring import restore
from .sampling import Sample, sample_source
from .settling import settle
from .slab import DESTINATION, Batch, BatchRows, Slab, SlabLayout, TakenRows
from .sources import ListedSources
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
