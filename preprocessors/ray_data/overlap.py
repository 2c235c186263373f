"""Prepare the next batches while the model runs."""

import functools
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import pyarrow as pa
import torch

from preprocessors.ray_data.feeding import Emit, Feeder, Transformed


def overlapped(feeder: Feeder, groups: Iterable[list[Transformed]], emit: Emit) -> Iterator[pa.Table]:
    """It is `emit` that runs on another thread, since the draws need the context that only the task's own has."""
    pipeline = feeder.processor.pipeline
    device = pipeline.result_device

    def tables(group: list[Transformed]) -> list[pa.Table]:
        return [emit(chunk, device) for chunk in group]

    if pipeline.runs_user_code(pipeline.plan()):  # It may share a generator with the model.
        yield from (table for group in groups for table in tables(group))
        return
    _model_thread().submit(torch.set_num_threads, torch.get_num_threads())  # Each thread has a count of its own.
    running: Future[list[pa.Table]] | None = None
    for group in groups:
        done = running.result() if running else []
        running = _model_thread().submit(tables, group)
        yield from done
    yield from running.result() if running else []


@functools.cache
def _model_thread() -> ThreadPoolExecutor:
    """One for the process, so that no model is called twice at once."""
    return ThreadPoolExecutor(1, "tvprep-model")
