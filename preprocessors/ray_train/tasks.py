"""What the Ray Data route adds to a Dataset's tasks."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import pyarrow as pa
import xxhash
from ray.data import Dataset

from preprocessors.ray_data import internals, wire_format
from preprocessors.ray_data.feeding import Feeder
from preprocessors.ray_data.streams.identities import IDENTITY, identities_of
from preprocessors.ray_data.streams.order import current_pass
from preprocessors.ray_train.ledger import Ledger

_GOLDEN = (5**0.5 - 1) / 2  # Its multiples lie as far apart as any can.


def without_seen_rows(dataset: Dataset, id_column: str | None, shuffles: bool) -> Dataset:
    """They are left out before the split, so any number of ranks get equal shares of the rest."""

    def identify_rows(block: pa.Table) -> pa.Table:
        if shuffles and len(block):  # An equal split drops the last rows, which must not be the same in each epoch.
            cut = int(current_pass().epoch * _GOLDEN % 1 * len(block))
            block = pa.concat_tables([block[cut:], block[:cut]])
        identities, task = identities_of(block, id_column), internals.current_task()
        block = block.append_column(IDENTITY, pa.array(identities))
        if not (ledger := current_pass().ledger):
            return block
        execution = internals.execution_name()
        assert task and execution
        count = task.notes[IDENTITY] = task.notes.get(IDENTITY, 0) + 1
        name = task.number, count, xxhash.xxh3_64_intdigest(identities.tobytes())
        return block.take(Ledger(ledger).unseen(execution, name, identities))

    return dataset.map_batches(identify_rows, batch_size=None, batch_format="pyarrow", zero_copy_batch=True)


def with_first_half(dataset: Dataset, feeder: Feeder, keeps_files: bool, unused: Collection[str]) -> Dataset:
    """Crops take the place of the images."""
    processor = feeder.processor

    def prepare_images(block: pa.Table) -> Iterator[pa.Table]:
        epoch = current_pass().epoch if processor.epoch is None else processor.epoch
        now = replace(feeder, processor=replace(processor, epoch=epoch))
        for chunk in wire_format.send(now, block, None, keeps_files):
            yield chunk.drop_columns([name for name in unused if name not in processor.columns.outputs])

    return dataset.map_batches(prepare_images, batch_size=None, batch_format="pyarrow", zero_copy_batch=True)
