"""Spread the rows of several parts evenly over one sequence. Neither direction takes memory."""

from collections.abc import Sequence

import numpy as np

MOST_ROWS = 3 * 10**9  # whose square fits int64


def parts_at(places: np.ndarray, counts: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
    """Which part has each place, and how many of its rows have come before."""
    parts, turns, total = np.full(len(places), -1), np.zeros(len(places), np.int64), sum(counts)
    for part, count in enumerate(counts):  # Each takes its share of the places that the earlier ones have left.
        if count:
            before = -(-places * count // total)
            is_own = (parts < 0) & (-(-(places + 1) * count // total) > before)
            parts[is_own], turns[is_own] = part, before[is_own]
            places, total = places - before, total - count
    return parts, turns


def places_of(part: int, turns: np.ndarray, counts: Sequence[int]) -> np.ndarray:
    total = sum(counts[part:])
    places = turns * total // counts[part]
    for count in counts[:part][::-1]:
        places, total = -(-(places + 1) * (total + count) // total) - 1, total + count
    return places
