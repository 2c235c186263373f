"""How far a Loader has come, as JSON."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from preprocessors.loader.cuts import Leg
from preprocessors.loader.schedule import Blocks

_VERSION = 1
_MOST_LANES = 1 << 20  # Each takes memory.
_MOST_SAMPLED_EPOCHS = 1 << 24  # A sampler is run through all those before the saved one.


class Position(NamedTuple):
    epoch: int
    position: int = 0  # how many of the epoch's rows all ranks together have taken
    # What the order of an epoch that has begun depends on, and could be different in the job that finishes it:
    blocks: Blocks | None = None
    sampled: tuple[int, int, str] | None = None  # a rank, and the count and fingerprint of its sampler's rows
    legs: tuple[Leg, ...] = ()
    span: tuple[int, int] | None = None  # of shards that are counted as they come: its number, and its first position


def save(place: Position, seed: int, dataset: str, order: str) -> dict[str, Any]:
    fields = {name: list(value) if isinstance(value, tuple) else value for name, value in place._asdict().items()}
    legs = {"legs": list(map(list, place.legs))} if fields.pop("legs") else {}
    fields = {name: value for name, value in fields.items() if value or name != "span"}
    return {"version": _VERSION, "dataset": dataset, "order": order, "seed": seed, **fields, **legs}


def restore(state: Mapping[str, Any], dataset: str, order: str) -> tuple[Position, int]:
    """The place and the seed, if `state` is of this dataset and order."""
    if not isinstance(state, Mapping) or state.get("version") != _VERSION:
        raise ValueError(f"This is not a state that Loader.state_dict() of this release gives: {state!r:.200}.")
    if not _is_sound(state):
        raise ValueError(f"The state is damaged: {state!r:.400}.")
    if state.get("dataset") != dataset:
        raise ValueError(
            f"The state is of another dataset: its fingerprint is {state.get('dataset')}, and this one's {dataset}. "
            "Open the dataset that it was saved from, or use set_epoch() to start an epoch afresh."
        )
    if state["position"] and state.get("order") != order:
        raise ValueError(
            f"The state was saved part-way through the order {state.get('order')!r}, and this Loader's is {order!r}. "
            "Pass the same options that choose the rows and their order, or use set_epoch() to start an epoch afresh."
        )
    blocks, sampled = state.get("blocks"), state.get("sampled")
    place = Position(state["epoch"], state["position"], blocks and Blocks(*blocks), sampled and tuple(sampled))
    place = place._replace(span=tuple(state["span"]) if state.get("span") else None)
    return place._replace(legs=tuple(Leg(*leg) for leg in state.get("legs", ()))), state["seed"]


def _is_sound(state: Mapping[str, Any]) -> bool:
    def within(value: Any, least: int, most: int = (1 << 63) - 1) -> bool:
        return type(value) is int and least <= value <= most

    def is_absent_or(value: Any, *kinds: type) -> bool:
        return value is None or (isinstance(value, list | tuple) and tuple(map(type, value)) == kinds)

    def is_leg(leg: Any) -> bool:
        return bool(leg) and is_absent_or(leg, int, int, bool, int) and within(leg[0], 1, _MOST_LANES) and leg[1] > 0

    epoch, blocks, legs = state.get("epoch"), state.get("blocks"), state.get("legs", [])
    return (
        type(state.get("seed")) is int
        and within(state.get("position"), 0)
        and within(epoch, 0)
        and (not str(state.get("order")).endswith(":sampler") or within(epoch, 0, _MOST_SAMPLED_EPOCHS))
        and is_absent_or(state.get("sampled"), int, int, str)
        and (isinstance(legs, list | tuple) and all(map(is_leg, legs)))
        and is_absent_or(span := state.get("span"), int, int)
        and (span is None or (within(span[0], 0) and within(span[1], 0, state["position"] * bool(span[0]))))
        and isinstance(state.get("generators", {}), Mapping)
        and (is_absent_or(blocks, int, int) or is_absent_or(blocks, int, int, int))
        and (blocks is None or (within(blocks[0], 1) and within(blocks[1], 1, _MOST_LANES) and within(blocks[-1], 0)))
        and (blocks is None or str(state.get("order")).startswith("blocks:"))
    )


def check_sampled(place: Position, sampled: tuple[int, int, str]) -> None:
    """Refuse to resume among other rows. Of another rank's rows, only the count can be compared."""
    saved = place.sampled
    if saved and (saved[1] != sampled[1] or (saved[0] == sampled[0] and saved != sampled)):
        raise ValueError(
            f"The sampler gives other rows for epoch {place.epoch} than when the state was saved. Seed it as it was "
            "then, on as many ranks, or use set_epoch() to go on with the next epoch."
        )
