"""Run Loaders for half an hour, and check that memory, threads, files and processes stay flat."""

import collections
import ctypes
import itertools
import logging
import os
import random
import sys
import time
from pathlib import Path

import torch
from torchvision.transforms import v2

from preprocessors import Loader, pack
from preprocessors.sources import open_source

PERIODS = 10  # The first is left out of the comparison: it loads kernels and builds the seek indexes.
ALLOWED_GROWTH = {"MB allocated": 5, "MB": 20, "threads": 0, "files": 0, "children": 0}


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") // 10**6


def allocated_megabytes():
    """What malloc has handed out and not got back, which shows a leak that the resident size would hide."""
    fields = ["arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"]
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = type("Info", (ctypes.Structure,), {"_fields_": [(name, ctypes.c_size_t) for name in fields]})
    return ((info := mallinfo()).uordblks + info.hblkhd) // 10**6


def usage():
    """Freed memory that glibc keeps for reuse swings by 50 MB from one moment to the next, so it is shown apart."""
    tasks, untrimmed = list(Path("/proc/self/task").iterdir()), resident_megabytes()
    ctypes.CDLL(None).malloc_trim(0)
    return {
        "MB": resident_megabytes(),
        "MB with freed": untrimmed,
        "MB allocated": allocated_megabytes(),
        "objects": sys.getallocatedblocks(),
        "threads": len(tasks),
        "files": len(os.listdir("/proc/self/fd")),
        "children": sum(len((task / "children").read_text().split()) for task in tasks),
    }


def any_transform(rng):
    """Of a new size each time, so that whatever is kept for each plan or shape would add up."""
    extra = rng.choice([v2.Identity(), v2.Identity(), v2.ColorJitter(0.4, 0.4), lambda image: image.flip(1)])
    crop = v2.RandomResizedCrop(rng.randrange(96, 225))
    return v2.Compose([v2.ToImage(), crop, extra, v2.ToDtype(torch.float32, scale=True)])


def open_loader(source, rng):
    return Loader(source, any_transform(rng), batch_size=16, shuffle=True, threads=1, on_error="skip")


def exercise(loaders, source, rng, counts):
    loader, action = loaders[source], rng.choice(["epochs", "epochs", "breaks", "edits", "restores"])
    stop = rng.randrange(1, len(loader))
    for step, batch in enumerate(loader, 1):
        counts["images"] += len(batch["image"])
        if step == stop and action == "edits":
            loader.transform = any_transform(rng)
        elif step == stop and action != "epochs":
            break
    if action == "restores":
        loaders[source] = open_loader(source, rng)
        loaders[source].load_state_dict(loader.state_dict())
    counts[action] += 1


def at_rest(loaders):
    """Usage at a point that is the same every time: after a break, with a fixed transform."""
    for loader in loaders.values():
        loader.transform = any_transform(random.Random(0))
        loader.set_epoch(loader.epoch + 1)
        list(itertools.islice(loader, 2))
    time.sleep(0.2)  # A thread that was joined stays listed for a moment.
    return usage()


def test_nothing_grows(tmp_path):
    photos, minutes, work = os.environ["TVPREP_PHOTOS"], 30, tmp_path
    logging.getLogger("tvprep").setLevel(logging.ERROR)
    (loose := work / "loose").mkdir()
    for i, path in enumerate(open_source(photos).paths.to_pylist()[:200]):
        data = Path(path).read_bytes()
        (loose / f"{i}.jpg").write_bytes(data[: len(data) // 2] if i == 7 else data)
    pack(loose, work / "packed", on_error="skip", shard_bytes=2 << 20, progress=False)

    rng, counts, samples = random.Random(0), collections.Counter(), []
    loaders = {source: open_loader(source, rng) for source in (loose, work / "packed")}
    start = time.monotonic()
    for period in range(1, PERIODS + 1):
        while time.monotonic() - start < period * minutes * 60 / PERIODS:
            exercise(loaders, rng.choice(list(loaders)), rng, counts)
        samples.append(at_rest(loaders))
        print(f"{(time.monotonic() - start) / 60:5.1f} min", samples[-1], dict(counts), flush=True)
    for name, allowed in ALLOWED_GROWTH.items():
        early, late = (max(sample[name] for sample in part) for part in (samples[1:4], samples[-3:]))
        assert late - early <= allowed, f"{name} grew from {early} to {late}"
