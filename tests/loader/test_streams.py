"""The parts of a stream's pass that need no Ray. tests/ray_data/test_loader.py has the whole."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from preprocessors.loader.streams.base import Buffer, Chunk
from preprocessors.loader.streams.batching import batched, shuffled
from preprocessors.loader.streams.seen import Withheld, as_text, from_text


@dataclass
class Numbers(Chunk):
    identities: np.ndarray
    nbytes = property(lambda self: 8 * len(self))

    def __getitem__(self, places):
        return Numbers(self.identities[places])

    def joined(self, others):
        return Numbers(np.concatenate([chunk.identities for chunk in (self, *others)]))

    def copied(self):
        return self


@given(st.lists(st.integers(0, 9), max_size=20), st.integers(1, 30), st.integers(1, 7), st.booleans())
def test_batches_are_whole_and_little_is_held(lengths, rows, size, by_bytes):
    read = 0

    def chunks():
        nonlocal read
        for length in lengths:
            read += length
            yield Numbers(np.arange(read - length, read))

    found, buffer = [], Buffer(99, 8 * rows) if by_bytes else Buffer(rows, np.inf)
    for batch in batched(shuffled(chunks(), buffer, 0), size, False):
        assert read - len(found) <= 2 * (rows + 9) + size and len(batch) == min(size, sum(lengths) - len(found))
        found += batch.identities.tolist()
    assert sorted(found) == list(range(read))


@pytest.mark.parametrize("limits", [(10, np.inf), (99, 80)])
def test_a_buffer_that_has_to_hold_all_refuses_more_before_the_first_row(limits):
    def mixed(*lengths):
        return shuffled([Numbers(np.arange(length)) for length in lengths], Buffer(*limits, refusal="too long"), 0)

    assert [len(chunk) for chunk in mixed(5, 7, 0)] == [12]
    with pytest.raises(ValueError, match="too long"):
        next(mixed(5, 5, 1))


@given(st.lists(st.integers(0, 5), min_size=1), st.lists(st.lists(st.integers(0, 6))))
def test_a_row_is_withheld_as_often_as_it_was_seen(seen, blocks):
    withheld, every = Withheld(np.array(seen)), Counter(row for block in blocks for row in block)
    due = Counter(block[place] for block in blocks for place in withheld.unseen(np.array(block, np.int64)))
    assert due == every - Counter(seen) and withheld.unmet == (Counter(seen) - every).total()


@given(st.lists(st.integers(-(2**63), 2**63 - 1)))
@example([-(2**63), 2**63 - 1])
def test_identities_survive_as_text(rows):
    assert from_text(as_text(np.array(rows, np.int64))).tolist() == sorted(rows)


def test_row_numbers_take_under_a_byte_each():
    assert len(as_text(np.random.default_rng(0).permutation(200_000)[:100_000])) < 70_000
