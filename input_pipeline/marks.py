"""The int32 that travels with each token, from which the devices derive the columns.

Bit 0 says that the next token is to be learnt. Then come the position plus one, and from bit 16 the segment. Padding
is 0. In rows too long for that, the position takes all the bits and the devices count the segments.
"""

LOSS = 1
POSITION_SHIFT = 1
SEGMENT_SHIFT = 16


def holds_segment(row_length: int) -> bool:
    return row_length < 1 << (SEGMENT_SHIFT - POSITION_SHIFT)
