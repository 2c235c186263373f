"""The random generators that user code draws from: the global ones, and those that it holds."""

import contextlib
import pickle
import random
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from preprocessors.ops.rng import digest
from preprocessors.pipeline.rows.references import reachable
from preprocessors.pipeline.seeds import RowCounter

_KINDS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator, RowCounter)


def held_by(code: Iterable[Any]) -> list[Any]:
    return [value for value, _ in reachable(code) if issubclass(type(value), _KINDS) and _has_state(value)]


def seed_generators(seed: int, held: Iterable[Any] = ()) -> None:
    """For a worker process of ours or Ray's, whose generators may be copies of another's."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed % 2**63)
    for number, generator in enumerate(held):
        own = digest(seed, number) % 2**32
        if isinstance(generator, np.random.Generator):
            generator.bit_generator.state = type(generator.bit_generator)(own).state
        elif isinstance(generator, torch.Generator):
            generator.manual_seed(own)
        else:
            generator.seed(own)


def global_states() -> dict[str, Any]:
    """As plain values."""
    (version, words, spare), numpy = random.getstate(), np.random.get_state(legacy=False)
    return {
        "python": [version, list(words), spare],
        "numpy": tree_map_only(np.ndarray, np.ndarray.tolist, numpy),
        "torch": torch.get_rng_state().numpy().tobytes().hex(),
    }


@contextlib.contextmanager
def borrowed(start: int | dict[str, Any]) -> Iterator[None]:
    """Run from a seed, or from some of `global_states`, and then give the program its own sequences back."""
    own = global_states()
    try:
        seed_generators(start) if isinstance(start, int) else _set_states(start)
        yield
    finally:
        _set_states(own)


def snapshot(held: Iterable[Any]) -> Any:
    """Changes with every draw."""
    return global_states(), [
        each.get_state().numpy().tobytes() if isinstance(each, torch.Generator) else pickle.dumps(each) for each in held
    ]


def _set_states(states: dict[str, Any]) -> None:
    if python := states.get("python"):
        random.setstate((python[0], tuple(python[1]), python[2]))
    if numpy := states.get("numpy"):
        np.random.set_state(numpy)
    if tensors := states.get("torch"):
        torch.set_rng_state(torch.frombuffer(bytearray.fromhex(tensors), dtype=torch.uint8))


def _has_state(generator: Any) -> bool:
    """On the host, where a forked process can reach it."""
    if isinstance(generator, torch.Generator):
        return generator.device.type == "cpu"
    return not isinstance(generator, random.SystemRandom)
