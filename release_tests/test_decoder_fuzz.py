"""The decoders on mutated files and indexes: `pytest -s release_tests/test_decoder_fuzz.py`."""

from tests.codecs.test_fuzz import fuzz


def test_a_million_cases_with_bounds_checks():
    print(fuzz(1_200_000, bounds_checks=True, seed=1))


def test_the_kernels_as_shipped_between_fences():
    print(fuzz(200_000, bounds_checks=False, seed=2))
