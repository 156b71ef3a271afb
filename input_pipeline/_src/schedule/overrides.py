"""The weights that `set_weights` has put in the place of the config's."""

import bisect
from collections.abc import Mapping
from typing import NamedTuple

_MOST_WEIGHTS = 2000  # in a state. Older calls are forgotten.


class WeightCall(NamedTuple):
    """One call of `set_weights`. It holds until the next."""

    first_batch: int
    weights: Mapping[str, float]  # by the source's name; empty for a return to the config's


class WeightOverrides(NamedTuple):
    """The calls of `set_weights`, the oldest first.

    Past calls are kept too, so that `inspect` can replay the steps between two checkpoints.
    """

    calls: tuple[WeightCall, ...] = ()
    # No replay can begin before this batch: older calls are forgotten, or the config changed.
    known_from: int = 0

    def at(self, batch: int) -> Mapping[str, float]:
        """Returns the weights that replace the config's in a batch."""
        begun = bisect.bisect_right(self.calls, batch, key=lambda call: call.first_batch)
        if not begun:
            return {}
        return self.calls[begun - 1].weights

    def with_call(self, batch: int, weights: Mapping[str, float]) -> "WeightOverrides":
        """Adds a call that holds from `batch` on, in the place of any that would begin later."""
        calls = [call for call in self.calls if call.first_batch < batch]
        if weights != self.at(batch - 1):
            calls.append(WeightCall(first_batch=batch, weights=dict(sorted(weights.items()))))

        known_from = self.known_from
        size = sum(len(call.weights) + 1 for call in calls)
        while size > _MOST_WEIGHTS and len(calls) > 2:
            forgotten = calls.pop(0)
            size -= len(forgotten.weights) + 1
            known_from = max(known_from, calls[0].first_batch)
        return WeightOverrides(calls=tuple(calls), known_from=known_from)

    def renamed(self, names: Mapping[str, str]) -> "WeightOverrides":
        """Renames sources in every call. `names` goes from the old name to the new."""
        calls = []
        for call in self.calls:
            weights = {names.get(name, name): weight for name, weight in call.weights.items()}
            calls.append(call._replace(weights=weights))
        return self._replace(calls=tuple(calls))


NO_OVERRIDES = WeightOverrides()
