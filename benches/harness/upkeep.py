"""What a second tenant, `optimize` and `gc` do to a store that holds a series."""

import shutil

from .runs import Series
from .tools import Embedded, fresh

COLUMNS = [
    "second tenant, of data / of store",
    "optimized, ratio / MB/s",
    "collected, of fresh / KiB",
]


def measure(tool: Embedded, series: Series) -> list[str]:
    with tool.copied() as copy:
        added = second_tenant(copy, series)
    shared = f"{added / series.size:.3%} / {added / tool.stored_bytes():.2%}"
    return [shared, optimized(tool, series), collected(tool, series)]


def second_tenant(tool: Embedded, series: Series) -> int:
    """Returns the bytes that another tenant adds, with no cache to spare it sending any."""
    before = tool.stored_bytes()
    tool.become("second")
    with tool.running():
        for source in series.sources:
            # This fails if the cache is elsewhere, where it would spoil the figure.
            shutil.rmtree(tool.cache)
            tool.backup(source, as_stream=series.as_stream)
    return tool.stored_bytes() - before


def optimized(tool: Embedded, series: Series) -> str:
    with tool.running():
        tool.upkeep("optimize")
    ratio = series.size / tool.stored_bytes()
    with tool.running():
        return f"{ratio:.3f} / {series.speed(series.restore(tool)):.0f}"


def collected(tool: Embedded, series: Series) -> str:
    """Forgets all but the newest snapshot, and then that too."""

    def collect(count: int) -> int:
        with tool.running():
            for _ in range(count):
                tool.run(*tool.where(), "forget", tool.snapshots.pop(0))
            tool.upkeep("gc", "--now")
        return tool.stored_bytes()

    left, newest = collect(len(tool.snapshots) - 1), Series(series.sources[-1:], series.as_stream)
    with tool.running():
        newest.restore(tool)
    with fresh(Embedded, tool.program, tool.folder) as alone:
        newest.back_up(alone)
        return f"{left / alone.stored_bytes():.3f} / {collect(1) / 1024:.0f}"
