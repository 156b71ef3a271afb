"""Tells a mounted bucket or a network file system from a disk, by how long `open` takes there."""

import collections

_SLOW_OPEN_S = 0.008  # A disk takes microseconds. A wait for the GIL adds 5 ms.
_KEPT_TIMINGS = 5
_LEAST_SLOW_OPENS = 2


class Mounts:
    """Keeps the last few timings for each place, which is a path's first two folders."""

    def __init__(self) -> None:
        self.slow_places: set[str] = set()
        self._were_slow = collections.defaultdict[str, collections.deque[bool]](
            lambda: collections.deque(maxlen=_KEPT_TIMINGS)
        )

    def is_slow(self, path: str) -> bool:
        return bool(self.slow_places) and _place_of(path) in self.slow_places

    def note_open(self, path: str, seconds: float) -> None:
        place = _place_of(path)
        self._were_slow[place].append(seconds > _SLOW_OPEN_S)
        were_slow = list(self._were_slow[place])
        if sum(were_slow) >= max(_LEAST_SLOW_OPENS, len(were_slow) - 1):
            self.slow_places.add(place)
        elif len(were_slow) == _KEPT_TIMINGS and sum(were_slow) < _LEAST_SLOW_OPENS:
            self.slow_places.discard(place)


def _place_of(path: str) -> str:
    """Returns where a mount is likely to be.

    >>> _place_of("/mnt/bucket/c4/part-0.jsonl"), _place_of("/data/part-0.jsonl")
    ('/mnt/bucket', '/data')
    """
    folder, _, _ = path.rpartition("/")
    return "/".join(folder.split("/")[:3])
