"""Kill a writer at random moments."""

import collections
import multiprocessing
import random
import shutil
import signal
import time

from preprocessors import storage
from tests.storage.drawn import class_folder, contents, open_source, pack, picture

OPTIONS = {"shard_bytes": 6000, "threads": 2, "overwrite": True}


def start_writer(source, path):
    writer = multiprocessing.get_context("fork").Process(target=pack, args=(source, path), kwargs=OPTIONS)
    writer.start()
    return writer


def what_opens(path, names):
    try:
        fingerprint = open_source(path).fingerprint
    except (FileNotFoundError, storage.DatasetError):
        return "nothing"
    assert storage.verify(path, progress=False) == []
    return names[fingerprint]


def kill_writers(work, kills, seed=0):
    """Half of them replace an older dataset, and some are reruns. Returns how often each dataset then opened."""
    source, out, rng = work / "in", work / "out", random.Random(seed)
    class_folder(source, 60)
    older, unbroken = pack([picture(0)], work / "older"), pack(source, work / "unbroken", **OPTIONS)
    names = {storage.describe(path)["fingerprint"]: path.name for path in (older, unbroken)}
    start = time.monotonic()
    start_writer(source, out).join()
    duration, outcomes = time.monotonic() - start, collections.Counter()
    while outcomes.total() < kills:
        shutil.rmtree(out)
        if replaces := rng.random() < 0.5:
            shutil.copytree(older, out)
        for _ in range(min(rng.choice([1, 1, 2]), kills - outcomes.total())):
            writer = start_writer(source, out)
            time.sleep(rng.uniform(0, duration * 1.2))
            writer.kill()
            writer.join()
            assert writer.exitcode in (0, -signal.SIGKILL)
            found = what_opens(out, names)
            assert found in ("unbroken", "older" if replaces else "nothing")
            if writer.exitcode:
                outcomes[found] += 1
            else:
                duration *= 0.9
        assert contents(pack(source, out, **OPTIONS)) == contents(unbroken)
    return outcomes
