"""Several views of each image, each with its own transform, from one decode."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from preprocessors.images import Encoded
from preprocessors.ops.rng import digest
from preprocessors.pipeline.execution import Execution
from preprocessors.pipeline.planning.draws import Draws
from preprocessors.pipeline.rows.collation import pick
from preprocessors.pipeline.rows.groups import Group


def executions_of(shared: Execution) -> dict[str, Execution]:
    """`shared` has the plan that holds the views, if there are any."""
    keys, views = shared.draws.keys, shared.plan.views
    return {name: replace(shared, plan=plan, draws=Draws(keys ^ digest(name))) for name, plan in views.items()}


def start_views(
    shared: Execution, views: dict[str, Execution], sources: list[Group]
) -> Callable[[], tuple[np.ndarray, dict[str, Any]]]:
    """As `Execution.begin`. A row that any view refuses is left out of all."""
    started: dict[str, list[Group]] = {name: [] for name in views}
    with shared.naming_the_largest(sources), shared.cpu.holding_whole_images():
        for source in sources:
            for part in (
                map(shared.decoded, shared.chunks(source)) if isinstance(source.images, Encoded) else [[source]]
            ):
                for name, view in views.items():
                    started[name] += view.start(part)

    @shared.naming_the_largest(sources)
    def finish() -> tuple[np.ndarray, dict[str, Any]]:
        results = {name: view.finish(started[name]) for name, view in views.items()}
        kept = functools.reduce(np.intersect1d, [rows for rows, _ in results.values()])
        return kept, {name: pick(images, rows, kept) for name, (rows, images) in results.items()}

    return finish
