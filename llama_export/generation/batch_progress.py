"""How many of a batch's prompts are done, on standard error. Standard output is left alone: results may go there."""

import sys
from collections.abc import Iterable, Iterator
from time import monotonic

_SECONDS_BETWEEN_LINES = 10


def counted[Item](endings: Iterable[Item], total: int) -> Iterator[Item]:
    """A bar on a terminal. Elsewhere, a line now and then, and one at the end."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
            yield from bar.track(endings, total, description="Prompts")
        return
    started = shown = monotonic()
    for done, ending in enumerate(endings, 1):
        if (now := monotonic()) - shown >= _SECONDS_BETWEEN_LINES or done == total:
            print(f"{done:,} of {total:,} prompts done in {now - started:.0f} s", file=sys.stderr, flush=True)
            shown = now
        yield ending
