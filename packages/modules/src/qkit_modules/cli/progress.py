"""Shows progress and time left on standard error."""

import contextlib
import datetime
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn

_LOG_SECONDS = 15


@contextlib.contextmanager
def progress_display() -> Iterator[Callable[[str, int, int], None]]:
    """A bar per stage on a terminal; in a log, a line now and then."""
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TextColumn("{task.fields[time]}")
    stages: dict[str, tuple[TaskID, float, int]] = {}
    reached: dict[str, int] = {}
    logged = 0.0

    with Progress(*columns, console=console, disable=not console.is_terminal) as bars:

        def update(stage: str, done: int, total: int) -> None:
            nonlocal logged
            now = time.monotonic()
            if stage not in stages or done < reached[stage]:  # a stage may run again, as for each of several models
                stages[stage], logged = (bars.add_task(stage, total=total, time=""), now, done), now
            reached[stage] = done
            task, start, first = stages[stage]
            if done == first:
                return
            seconds = (now - start) * (1 if done == total else (total - done) / (done - first))
            clock = datetime.timedelta(seconds=round(seconds))
            text = f"took {clock}" if done == total else f"{clock} left"
            bars.update(task, completed=done, time=text)
            if bars.disable and (done == total or done == first + 1 or now - logged >= _LOG_SECONDS):
                console.print(f"{stage}: {done}/{total}, {text}", highlight=False)
                logged = now

        yield update
