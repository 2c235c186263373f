"""The random generators that user code draws from."""

import contextlib
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from preprocessors.ops.dice import digest
from preprocessors.pipeline.rows.user_code import seed_generators

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for a while, and then give the program its own sequences back."""
    python, numpy, tensors = random.getstate(), np.random.get_state(), torch.get_rng_state()
    seed_generators(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(tensors)


def reseed(generators: Iterable[Any], key: int) -> None:
    """For generators that steps own: every forked worker would otherwise draw the same from its copy."""
    for number, generator in enumerate(generators):
        seed = digest(key, number) % 2**32
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(seed).state
        elif not isinstance(generator, torch.Generator):
            generator.seed(seed)
        elif generator.device.type == "cpu":
            generator.manual_seed(seed)
