"""CPU time to pack and read a COCO file, and ten times it: `python release_tests/coco_scale.py JSON IMAGES`."""

import json
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from preprocessors import pack
from preprocessors.sources import open_source


def repeated(document: dict, times: int) -> dict:
    images = [image | {"id": f"{image['id']}-{k}"} for k in range(times) for image in document["images"]]
    annotations = [a | {"image_id": f"{a['image_id']}-{k}"} for k in range(times) for a in document["annotations"]]
    return document | {"images": images, "annotations": annotations}


def main(annotations: str, images: str) -> None:
    document = json.loads(Path(annotations).read_bytes())
    with tempfile.TemporaryDirectory() as folder:
        file, out = Path(folder, "all.json"), Path(folder, "packed")
        options = {"image_folder": images, "overwrite": True, "progress": False}
        pack(annotations, out, **options)  # loads the kernels
        for targets in (["boxes"], ["boxes", "masks"], ["mask"]):
            for times in (1, 10):
                file.write_text(json.dumps(repeated(document, times)))
                start = time.process_time()
                facts = pack(file, out, targets=targets, **options)
                packing, source = (time.process_time() - start) / facts["rows"], open_source(out)
                source.read(np.arange(len(source)))
                start = time.process_time()
                for rows in np.random.default_rng(0).integers(len(source), size=(200, 16)):
                    source.read(rows)
                reading = (time.process_time() - start) / 3200
                print(
                    f"{'+'.join(targets):12} {len(source):6,} rows of {source.nbytes / len(source) / 1000:.0f} KB: "
                    f"{packing * 1e3:.1f} ms to pack a row, {reading * 1e6:.0f} µs to read it"
                )


if __name__ == "__main__":
    main(*sys.argv[1:])
