"""Backs a series up and restores it, with the clock running."""

import os
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from .files import bytes_under, digest
from .tools import STREAM, Tool


@dataclass
class Series:
    sources: list[Path]
    as_stream: bool = True

    def __post_init__(self) -> None:
        self.size = sum(map(bytes_under, self.sources))
        self.digests = [digest(source) for source in self.sources]

    def speed(self, seconds: float) -> float:
        """In MB/s."""
        return self.size / 1e6 / seconds

    def back_up(self, tool: Tool) -> float:
        """Returns the seconds that it took. The tool must be running."""
        seconds = 0.0
        for source in self.sources:
            warm(source)
            os.sync()
            seconds += tool.backup(source, as_stream=self.as_stream)
        return seconds

    def restore(self, tool: Tool) -> float:
        """Checks the tool's last snapshots, and returns the seconds until they were on disk."""
        seconds, snapshots = 0.0, tool.snapshots[-len(self.sources) :]
        for source, snapshot, wanted in zip(self.sources, snapshots, self.digests, strict=True):
            with tempfile.TemporaryDirectory(dir=tool.folder) as target:
                os.sync()
                seconds += tool.restore(snapshot, Path(target))
                # sealstore has synced what it restored, and the others have not.
                start = time.perf_counter()
                os.sync()
                seconds += time.perf_counter() - start
                if digest(Path(target, STREAM if self.as_stream else source.name)) != wanted:
                    sys.exit(f"{tool.label} did not restore {source} exactly")
        return seconds

    def read(self, tool: Tool) -> float:
        """Returns the seconds that restoring the tool's last streams to /dev/null took."""
        os.sync()
        return sum(map(tool.read, tool.snapshots[-len(self.sources) :]))

    def check_reading(self, tool: Tool) -> None:
        """Fails unless the commands of `read` give the sources exactly."""
        if list(map(tool.digest, tool.snapshots[-len(self.sources) :])) != self.digests:
            sys.exit(f"{tool.label} did not print {self.sources[0].parent} exactly")


def warm(source: Path) -> None:
    """Brings a source into the page cache, for every tool alike."""
    buffer = bytearray(1 << 20)
    for path in (source, *source.rglob("*")):
        if path.is_file() and not path.is_symlink():
            with path.open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass


def start_up(tool: Tool) -> tuple[float, float]:
    """The seconds that a backup of one byte takes, and a restore of it."""
    (tool.folder / "byte").write_bytes(b"1")
    byte = Series([tool.folder / "byte"])
    with tool.running():
        backups, restores = zip(
            *((byte.back_up(tool), byte.restore(tool)) for _ in range(5)), strict=True
        )
    return statistics.median(backups), statistics.median(restores)


def heading(left: list[str], right: list[str]) -> None:
    """Starts a Markdown table, with columns that are aligned to the left and to the right."""
    print()
    row(*left, *right)
    row(*["---"] * len(left), *["--:"] * len(right))


def row(*cells: str) -> None:
    print("|", " | ".join(cells), "|", flush=True)
