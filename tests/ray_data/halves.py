"""What CPU tasks and a GPU actor do, in this process."""

from dataclasses import replace

import pyarrow as pa

from preprocessors.ray_data import wire_format


def send(preprocessor, table, batch_size=None, decoder="cpu"):
    return pa.concat_tables(wire_format.send(preprocessor.stages.feeder, table, batch_size, decoder == "gpu"))


def receive(preprocessor, sent, **options):
    feeder = replace(preprocessor.stages.feeder, processor=preprocessor.processor.with_options(**options))
    return wire_format.receive(feeder, sent)().merged()
