"""Runs calls ahead of their consumer, and keeps their order."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")
Item = TypeVar("Item")


def in_order(submit: Callable[[Item], Future[T]], items: Iterable[Item], ahead: int) -> Iterator[T]:
    """Yields each item's result, while at most `ahead` later ones are under way.

    `Executor.map` would take all the items at once, and so hold a whole file in memory.
    """
    submitted = map(submit, items)
    futures = collections.deque(itertools.islice(submitted, ahead))
    try:
        for future in submitted:
            futures.append(future)
            yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        for future in futures:
            future.cancel()
