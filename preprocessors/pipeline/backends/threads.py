"""Share a range of rows among plain threads. The work itself releases the GIL."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait


class Threads:
    """The calling thread and up to `count - 1` others, which end with this object."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._pool: tuple[int, ThreadPoolExecutor] | None = None

    def share(self, work: Callable[[int, int], None], rows: int, grain: int) -> None:
        """Call `work(start, stop)` for each run of `grain` rows."""
        starts = iter(range(0, rows, grain))

        def drain() -> None:
            try:
                for start in starts:
                    work(start, min(start + grain, rows))
            finally:
                for _ in starts:  # after a failure, the other threads find nothing left
                    pass

        helpers = [self._executor().submit(drain) for _ in range(min(self.count, -(-rows // grain)) - 1)]
        try:
            drain()
        finally:
            # Running helpers write into the caller's memory. Queued ones are waiting behind another call.
            started = [helper for helper in helpers if not helper.cancel()]
            if started:
                wait(started)
        for helper in started:
            helper.result()

    def _executor(self) -> ThreadPoolExecutor:
        if self._pool is None or self._pool[0] != os.getpid():  # threads do not survive a fork
            self._pool = os.getpid(), ThreadPoolExecutor(self.count - 1, thread_name_prefix="tvprep")
        return self._pool[1]
