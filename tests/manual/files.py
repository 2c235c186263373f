"""The files that the manual and the examples take a reader to have, drawn and tiny."""

import io
import tarfile

from tests.pictures import encoded, noise
from tests.storage.annotated import coco_file, coco_images

CLASSES = ["cat", "dog"]


def draw(folder):
    for split, count in ("train", 6), ("valid", 2):
        for i in range(count):
            path = folder / "photos" / split / CLASSES[i % 2] / f"{i}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(encoded(noise(56, 64 + 2 * i, seed=i), "JPEG"))
    photos = [path.relative_to(folder) for path in sorted(folder.glob("photos/train/*/*"))]
    for split in "train2017", "val2017":
        coco_images(folder / "coco" / split)
        coco_file(folder / f"coco/annotations/instances_{split}.json")

    for name, data in {
        "images/0.jpg": encoded(noise(56, 64), "JPEG"),
        "masks/0.png": encoded(noise(56, 64)[..., 0] // 64),
    }.items():
        (folder / "scenes" / name).parent.mkdir(parents=True)
        (folder / "scenes" / name).write_bytes(data)

    jpeg = (folder / photos[0]).read_bytes()
    (folder / "shards").mkdir()
    with tarfile.open(folder / "shards/0.tar", "w") as tar:
        for name, data in {"0.jpg": jpeg, "0.cls": b"1", "0.txt": b"a dog"}.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
