import functools
import io
import itertools
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from tests.pictures import decoded, encoded, noise


@functools.cache
def photo(row, format="JPEG"):
    return encoded(noise(12, 16, seed=row % 50), format)


def write_tar(path, members, **options):
    """`members` are pairs of a name and its bytes, or TarInfos."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, options.pop("mode", "w"), **options) as tar:
        for member in members.items() if isinstance(members, dict) else members:
            if isinstance(member, tarfile.TarInfo):
                tar.addfile(member)
            else:
                (info := tarfile.TarInfo(member[0])).size = len(member[1])
                tar.addfile(info, io.BytesIO(member[1]))
    return path


def samples(rows):
    return [
        (f"{row:05}.{suffix}", data) for row in rows for suffix, data in (("jpg", photo(row)), ("cls", b"%d" % row))
    ]


def table(rows):
    cell = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    images = pa.array([{"bytes": photo(row), "path": f"{row}.jpg"} for row in rows], cell)
    return pa.table({"image": images, "label": pa.array(rows, pa.int64())})


def shards(kind, folder, counts, group=4):
    """Each row's label is its number."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, rows in enumerate(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(counts)]))):
        if kind == "tar":
            write_tar(folder / f"{number:03}.tar", samples(rows))
        else:
            pq.write_table(table(rows), folder / f"{number:03}.parquet", row_group_size=group)
    return folder


def column(batches, name="label"):
    """It asks for no length, as `list(loader)` would."""
    values = (batch[name] for batch in batches)
    return [cell for each in values for cell in (each.tolist() if torch.is_tensor(each) else each)]


def checked_labels(batches):
    """Of batches in which each image is its label's."""
    labels = []
    for batch in batches:
        for image, label in zip(batch["image"], batch["label"].tolist(), strict=True):
            assert (image.int() - decoded(photo(label)).int()).abs().max() <= 1
            labels.append(label)
    return labels
