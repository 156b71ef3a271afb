"""Which hosts read, and how many rows they may hand over. Plain data, so that any cluster can be planned."""

from collections.abc import Sequence


def choose_readers(slices: Sequence[int], expansion: float) -> list[int]:
    """`slices` has each host's slice. The readers are evenly spaced through the hosts of each slice.

    >>> choose_readers([0, 0, 0, 0, 1, 1, 1, 1], 4)
    [0, 4]
    """
    hosts = sorted(range(len(slices)), key=slices.__getitem__)
    count = max(1, int(len(hosts) // max(expansion, 1)))
    return sorted(hosts[i * len(hosts) // count] for i in range(count))


def slab_sizes(rows: int, readers: int, devices_per_host: int) -> list[int]:
    """Rows for each device, from twice a reader's fair share up to a whole batch."""
    whole = -(-rows // devices_per_host)
    sizes, size = [], 2 * -(-whole // readers)
    while 2 * size <= whole:
        sizes.append(size)
        size *= 4
    return [*sizes, whole]
