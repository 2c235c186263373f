"""A progress bar on standard error."""

import contextlib
import functools
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress_bar(title: str, rows: int | None, show: bool) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each number of rows done."""
    if not show:
        yield lambda count: None
        return
    from rich.console import Console  # Readers should not pay for importing it.
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=4, redirect_stdout=False) as bar:
        yield functools.partial(bar.advance, bar.add_task(title, total=rows))
