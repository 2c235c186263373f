"""Every use of an interface that Ray keeps private. A test in tests/ray_data fails when one changes.

Each is imported inside the function that uses it, under `needed_for`, so that one that moves fails only its feature.
"""

from preprocessors.ray_data.internals.cluster import (
    agree,
    may_add,
    may_add_gpus,
    post_number,
    posted_keys,
    posted_number,
)
from preprocessors.ray_data.internals.iterators import (
    announce,
    announcement,
    change_inputs,
    latest_announcement,
    private_copy,
    share_of,
    splits_unequally,
    where_it_runs,
)
from preprocessors.ray_data.internals.plans import (
    OurStage,
    Read,
    datasources,
    known_columns,
    ordering,
    reads_a_row_a_file,
    reads_by_size,
    trace,
    unchanged_datasource,
)
from preprocessors.ray_data.internals.preprocessor import PlainPreprocessor, transform_in
from preprocessors.ray_data.internals.tasks import (
    current_task,
    execution_name,
    execution_number,
    in_worker,
    on_task_threads,
)
from preprocessors.ray_data.internals.train import RayBatches, intercept_train_calls, is_split, split_exactly
from preprocessors.ray_data.internals.watchers import (
    BlockLimiter,
    CoreFiller,
    ExecutionWatcher,
    least_block_bytes,
    watch_executions,
)

__all__ = [
    "BlockLimiter",
    "CoreFiller",
    "ExecutionWatcher",
    "OurStage",
    "PlainPreprocessor",
    "RayBatches",
    "Read",
    "agree",
    "announce",
    "announcement",
    "change_inputs",
    "current_task",
    "datasources",
    "execution_name",
    "execution_number",
    "in_worker",
    "intercept_train_calls",
    "is_split",
    "known_columns",
    "latest_announcement",
    "least_block_bytes",
    "may_add",
    "may_add_gpus",
    "on_task_threads",
    "ordering",
    "post_number",
    "posted_keys",
    "posted_number",
    "private_copy",
    "reads_a_row_a_file",
    "reads_by_size",
    "share_of",
    "split_exactly",
    "splits_unequally",
    "trace",
    "transform_in",
    "unchanged_datasource",
    "watch_executions",
    "where_it_runs",
]
