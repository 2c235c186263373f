"""Run by torchrun: train for two epochs, write down the rows, and then fail on one rank."""

import json
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from preprocessors import Loader
from tests.pictures import train

dataset, out = sys.argv[1:]
early = Loader(dataset, train(4), batch_size=4, shuffle=True, distributed=True, as_tuple=("image", "label", "row_id"))
undecided = Loader(dataset, batch_size=4)
dist.init_process_group("gloo")
rank = dist.get_rank()
for attempt in (lambda: Loader(dataset, batch_size=4), lambda: list(undecided)):
    with pytest.raises(ValueError, match="distributed=True"):
        attempt()

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(48, 3))
epochs = []
for _ in range(2):
    epochs.append([])
    for images, labels, rows in early:
        torch.nn.functional.cross_entropy(model(images.flatten(1)), labels).backward()
        epochs[-1].append(rows.tolist())
late = Loader(dataset, batch_size=4, shuffle=True, distributed=True)
whole = Loader(dataset, batch_size=4, distributed=False)
report = {"epochs": epochs, "seeds": [early.seed, late.seed], "steps": [len(late), len(whole)]}
Path(out, f"{rank}.json").write_text(json.dumps(report))

late.transform = lambda image: image if rank == 0 or image.height != 28 else 1 / 0
for _ in late:
    dist.barrier()
