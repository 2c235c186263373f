"""How far a Loader has come, as JSON."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from preprocessors.loader.schedule import Blocks

_VERSION = 1


class Place(NamedTuple):
    epoch: int
    position: int = 0  # how many of the epoch's rows all ranks together have taken
    # What the order of an epoch that has begun depends on, and could be different in the job that finishes it:
    blocks: Blocks | None = None
    sampled: tuple[int, int, str] | None = None  # a rank, and the count and fingerprint of its sampler's rows


def save(place: Place, seed: int, dataset: str, order: str) -> dict[str, Any]:
    fields = {name: list(value) if isinstance(value, tuple) else value for name, value in place._asdict().items()}
    return {"version": _VERSION, "dataset": dataset, "order": order, "seed": seed, **fields}


def restore(state: Mapping[str, Any], dataset: str, order: str) -> tuple[Place, int]:
    """The place and the seed, if `state` is of this dataset and order."""
    if not isinstance(state, Mapping) or state.get("version") != _VERSION:
        raise ValueError(f"This is not a state that Loader.state_dict() of this release gives: {state!r:.200}.")
    whole = all(type(state.get(name)) is int for name in ("epoch", "position", "seed"))
    if not whole or min(state["epoch"], state["position"]) < 0:
        raise ValueError(f"The state is damaged: {state!r:.400}.")
    if state.get("dataset") != dataset:
        raise ValueError(
            f"The state is of another dataset: its fingerprint is {state.get('dataset')}, and this one's {dataset}. "
            "Open the dataset that it was saved from, or use set_epoch() to start an epoch afresh."
        )
    if state["position"] and state.get("order") != order:
        raise ValueError(
            f"The state was saved part-way through the order {state.get('order')!r}, and this Loader's is {order!r}. "
            "Pass the same shuffle, indices, class_weights and sampler, or use set_epoch() to start an epoch afresh."
        )
    blocks, sampled = state.get("blocks"), state.get("sampled")
    place = Place(state["epoch"], state["position"], blocks and Blocks(*blocks), sampled and tuple(sampled))
    return place, state["seed"]


def check_sampled(place: Place, sampled: tuple[int, int, str]) -> None:
    """Refuse to resume among other rows. Of another rank's rows, only the count can be compared."""
    saved = place.sampled
    if saved and (saved[1] != sampled[1] or (saved[0] == sampled[0] and saved != sampled)):
        raise ValueError(
            f"The sampler gives other rows for epoch {place.epoch} than when the state was saved. Seed it as it was "
            "then, on as many ranks, or use set_epoch() to go on with the next epoch."
        )
