"""`dataset_type=c4_mlperf`: the C4 of the MLPerf benchmark, with the rows that MaxText makes of it.

preset.py       the hooks
tasks.py        the documents and the batch's columns
evaluation.py   the rows of evaluation, which are made in one go
"""

from .preset import MlperfPreset
