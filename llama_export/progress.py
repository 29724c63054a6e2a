"""Progress on standard error. The command line turns it on; a program can, by setting the logger to INFO."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from time import monotonic
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

log = logging.getLogger("llama_export")


_QUIET_SECONDS = 10


def track[Item](items: Iterable[Item], description: str, total: int, ends: bool = False) -> Iterable[Item]:
    """Show a bar on a terminal, and elsewhere a line now and then, both with the time left.

    With `ends`, the first and the last item are like each other and unlike the rest, as an embedding and a head are.
    """
    if not log.isEnabledFor(logging.INFO):
        return items
    from rich.console import Console

    log.info(description)
    console = Console(stderr=True)
    return _in_a_bar(items, total, ends, console) if console.is_terminal else _in_lines(items, total, ends)


def _in_a_bar[Item](items: Iterable[Item], total: int, ends: bool, console: "Console") -> Iterator[Item]:
    from rich.progress import BarColumn, Progress, TaskProgressColumn

    times = [monotonic()]
    with Progress(BarColumn(), TaskProgressColumn(), "{task.description}", console=console, transient=True) as bar:
        task = bar.add_task("", total=total)
        for item in items:
            yield item
            times.append(monotonic())
            bar.update(task, advance=1, description=_time_left(times, total, ends))


def _in_lines[Item](items: Iterable[Item], total: int, ends: bool) -> Iterator[Item]:
    times = [last := monotonic()]
    for done, item in enumerate(items, 1):
        yield item
        times.append(now := monotonic())
        if now - last >= _QUIET_SECONDS:
            spent = f"  {done / total:.0%} after {_duration(now - times[0])}"
            log.info(f"{spent}, {left}" if (left := _time_left(times, total, ends)) else spent)
            last = now


def _time_left(times: Sequence[float], total: int, ends: bool) -> str:
    """From the time of the start and of each item's end. The first item, which often loads things, sets no rate."""
    if not 1 < (done := len(times) - 1) < total:
        return ""
    each = (times[-1] - times[1]) / (done - 1)
    last = times[1] - times[0] if ends else each
    return f"about {_duration((total - done - 1) * each + last)} left"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
