"""A transform that holds a job up, and `input-pipeline` with small parts.

It imports little, since every process of a job loads it.
"""

import functools
import os
import sys
import time
from pathlib import Path

from input_pipeline._src.commands import main
from input_pipeline._src.preparing import preparation
from input_pipeline._src.preparing.parts import PartSizes

SMALL_PARTS = functools.partial(PartSizes, block=1000, smallest_part=4000, largest_part=4000)
"""Cuts a few hundred short records into several parts of several blocks."""
GATE = "TEST_GATE"
"""The variable that names the folder of a `Gate`."""


class Gate:
    """Changes no record. At those from 2000 to 2009, it waits for a file `open` in its folder.

    It first leaves a file there, named for the record and the process.
    """

    def map(self, record):
        number = int(record["id"].removeprefix("doc-"))
        if GATE in os.environ and number // 10 == 200:
            folder = Path(os.environ[GATE])
            (folder / f"{number}-{os.getpid()}").touch()
            while not (folder / "open").exists():
                time.sleep(0.05)
        return record


if __name__ == "__main__":
    preparation.PartSizes = SMALL_PARTS
    sys.exit(main())
