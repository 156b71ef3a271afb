"""Writes sources as prepared data. Nothing here imports JAX.

`parts` cuts a source's files into parts, and a `Preparation` has all that is needed to make them.
`make_part` makes one: `reading` fetches its records in chunks, `encoding` tokenizes each chunk, and
`writing` stores the result. `local` and `on_ray` only choose where that function runs. `folder`
begins and finishes a source's output, and `user_files` notes what a transform reads.
"""

from .folder import (
    begin,
    check_bad_records,
    done_parts,
    read_counts,
    refuse_edited_files,
    write_totals,
)
from .job import Job, PartKey, Progress
from .local import run_here
from .on_ray import import_ray, run_on_ray
from .preparation import Preparation, plan_preparation, refuse_unknown_columns
from .user_files import hashes_of, watching_user_files
from .writing import write_small_file
