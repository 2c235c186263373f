"""Refuse each file of a folder in a process that has little memory and processor time to spare.

python -m tests.formats.capped FOLDER
"""

import json
import resource
import sys
import tempfile
from pathlib import Path

import PIL.Image
import torch
from torchvision.transforms import v2

from preprocessors import BadRowError, Loader, Pipeline, pack
from tests.codecs.pictures import draw, save
from tests.formats.routes import class_each

SPARE_BYTES, SPARE_SECONDS = 256 << 20, 5
TRANSFORM = v2.Compose([v2.CenterCrop(8), v2.ToDtype(torch.float32)])


def causes(path):
    """What each way of reading says of the one file in its class folder."""
    said = []
    with tempfile.TemporaryDirectory() as place:
        for read in (
            lambda: Pipeline(TRANSFORM, threads=1)([path]),
            lambda: list(Loader(path.parents[1], TRANSFORM, batch_size=1, threads=1)),
            lambda: pack(path.parents[1], place, threads=1, progress=False),
        ):
            try:
                read()
                said.append("accepted")
            except BadRowError as error:
                said.append(str(error))
    return said


def main(folder):
    PIL.Image.MAX_IMAGE_PIXELS = None  # as many programs have it
    with tempfile.TemporaryDirectory() as place:  # compile, and start the threads, before the caps
        assert causes(class_each(Path(place), [save(draw(70, 70))]) / "0000/0.jpg") == ["accepted"] * 3
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    seconds = int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2])) + 1 + SPARE_SECONDS
    resource.setrlimit(resource.RLIMIT_AS, (mapped + SPARE_BYTES,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    print(json.dumps({path.name: causes(path) for path in Path(folder).glob("*/images/*/*")}))


if __name__ == "__main__":
    main(sys.argv[1])
