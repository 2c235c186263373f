import itertools

import pytest

from preprocessors import Loader
from tests.loader.support import ids, saved, take

ODD = [None, True, -1, 0, 0.5, 1 << 40, 1 << 70, "", "os.system", {}, [], [[]], ["a", "b"], [1, 2, 3]]
PAIRS = [list(pair) for pair in itertools.product([-1, 0, 2, 1 << 40], repeat=2)]


@pytest.mark.parametrize("options", [{"shuffle": "blocks"}, {"class_weights": "balanced"}, {"sampler": range(41)}])
def test_a_damaged_state_is_refused_or_gives_rows_of_the_dataset(dataset, options):
    loader = Loader(dataset, batch_size=20, threads=1, **options)
    take(loader, 1)
    state, outcomes = saved(loader), set()
    for key, value in itertools.product(state, ODD + PAIRS):
        try:
            loader.load_state_dict(state | {key: value})
            assert set(ids(loader)) <= set(range(41))
            outcomes.add("read")
        except ValueError as error:
            assert "state" in str(error), (key, value)
            outcomes.add("refused")
    assert outcomes == {"read", "refused"}
