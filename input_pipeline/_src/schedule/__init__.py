"""Decides which row goes where, from window summaries alone and alike on every host.

Read it from the small to the large: `cursors` and `source` say where a source stands, `draw` takes
one source's rows for a step, and `schedule` mixes the sources into a `plan`. `lookahead` guesses
what those will need next.
"""

from .cursors import Cursors
from .draw import FailedWindow, MissingSummaries
from .lookahead import LEAST_STEPS, Lookahead
from .overrides import NO_OVERRIDES, WeightCall, WeightOverrides
from .plan import StepPlan
from .position import Position
from .schedule import Schedule
from .source import EPOCH, ScheduledSource, SourceProgress
