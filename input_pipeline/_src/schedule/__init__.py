"""Decides which row goes where. It is integer logic over window summaries, and runs alike on every host."""

from .cursors import Cursors
from .lookahead import LEAST_STEPS, Lookahead
from .overrides import NO_OVERRIDES, WeightOverrides
from .schedule import Position, Schedule, StepPlan
from .source import EPOCH, FailedWindow, MissingSummaries, ScheduledSource, SourceProgress
