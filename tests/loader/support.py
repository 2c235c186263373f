import itertools
import json

import torch

from preprocessors import pack


def packed(source, path, **options):
    pack(source, path, progress=False, **options)
    return path


def ids(batches):
    return [row for batch in batches for row in batch["row_id"].tolist()]


def pixels(batches):
    """Each row's id and bytes, in order."""
    return [
        (row, image.cpu().numpy().tobytes())
        for batch in batches
        for row, image in zip(batch["row_id"].tolist(), batch["image"], strict=True)
    ]


def images(batches):
    return torch.cat([batch["image"] for batch in batches])


def take(batches, count):
    return list(itertools.islice(batches, count))


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
