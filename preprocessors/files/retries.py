"""Ask a store again while it is busy. pyarrow's own attempts at S3 are over within a few seconds."""

import functools
import random
import re
import sys
import time
from collections.abc import Callable
from typing import ParamSpec, TypeVar

PATIENCE = 120.0  # seconds from the first attempt, after which no other begins
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 16.0
# pyarrow has a store's status only in the text of its error.
_BUSY = "AWS Error (SLOW_DOWN|SERVICE_UNAVAILABLE|INTERNAL_FAILURE|THROTTLING)", r"HTTP status (429|50[0234])"

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def retrying(request: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """For a request that can safely be repeated."""

    @functools.wraps(request)
    def patient(*arguments: Arguments.args, **options: Arguments.kwargs) -> Result:
        deadline, pause = time.monotonic() + PATIENCE, _FIRST_PAUSE
        while True:
            try:
                return request(*arguments, **options)
            except OSError as error:
                if time.monotonic() >= deadline or not _may_pass(str(error)):
                    raise
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))  # so that workers do not come back together
            pause = min(2 * pause, _LONGEST_PAUSE)

    return patient


def _may_pass(message: str) -> bool:
    return any(pattern in message or _matches(pattern, message) for pattern in (*_BUSY, *_rays_patterns()))


def _matches(pattern: str, message: str) -> bool:
    try:
        return re.search(pattern, message) is not None
    except re.error:  # Ray takes plain text too.
        return False


def _rays_patterns() -> list[str]:
    ray_data = sys.modules.get("ray.data")
    if ray_data is None or not sys.modules["ray"].is_initialized():
        return []
    return ray_data.DataContext.get_current().retried_io_errors
