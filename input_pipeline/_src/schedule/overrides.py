"""The weights that `set_weights` has put in the place of the config's."""

import bisect
from collections.abc import Mapping
from typing import NamedTuple

_MOST_WEIGHTS = 2000  # in a state. Older calls are forgotten.


class WeightOverrides(NamedTuple):
    """Past calls are kept too, so that `inspect` can replay the steps between two checkpoints."""

    calls: tuple[
        tuple[int, Mapping[str, float]], ...
    ] = ()  # each with the first batch that it holds for
    known_from: int = 0  # No replay can begin before this batch: older calls are forgotten, or the config changed.

    def at(self, batch: int) -> Mapping[str, float]:
        before = bisect.bisect_right(self.calls, batch, key=lambda call: call[0])
        return self.calls[before - 1][1] if before else {}

    def with_call(self, batch: int, weights: Mapping[str, float]) -> "WeightOverrides":
        calls = [call for call in self.calls if call[0] < batch]
        if weights != (calls[-1][1] if calls else {}):
            calls.append((batch, dict(sorted(weights.items()))))
        known_from, size = self.known_from, sum(len(each) + 1 for _, each in calls)
        while size > _MOST_WEIGHTS and len(calls) > 2:
            size -= len(calls.pop(0)[1]) + 1
            known_from = max(known_from, calls[0][0])
        return WeightOverrides(tuple(calls), known_from)

    def renamed(self, names: Mapping[str, str]) -> "WeightOverrides":
        calls = (
            (batch, {names.get(name, name): each[name] for name in each})
            for batch, each in self.calls
        )
        return self._replace(calls=tuple(calls))


NO_OVERRIDES = WeightOverrides()
