"""The backup programs, each with a store, home and cache of its own."""

import hashlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self, TypeVar

from .files import bytes_under
from .link import delayed

STREAM = "data"
# The privacy schemes besides the default.
SCHEMES = ["per-tenant", "epoch", "bounded", "estimated", "frequency-hiding"]


@dataclass
class Costs:
    """What a tool's processes have taken so far."""

    cpu_seconds: float = 0
    peak_kib: int = 0
    daemon_peak_kib: int = 0
    # Only of a tool that has a daemon to send to.
    bytes_sent: int = 0


class Tool(ABC):
    label: str

    def __init__(self, program: Path, folder: Path) -> None:
        self.program, self.folder = program, folder
        self.store, self.cache = folder / "store", folder / "cache"
        self.snapshots: list[str] = []
        self.costs = Costs()
        password = secrets.token_hex(16)
        self.environment = {
            "PATH": os.environ["PATH"],
            "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
            "LANG": "C.UTF-8",
            "HOME": str(folder),
            "TMPDIR": str(folder),
            "XDG_CACHE_HOME": str(self.cache),
            "SEALSTORE_HOME": str(folder / "keys"),
            "SEALSTORE_CACHE_DIR": str(self.cache),
            "RESTIC_REPOSITORY": str(self.store),
            "RESTIC_PASSWORD": password,
            "RUSTIC_REPOSITORY": str(self.store),
            "RUSTIC_PASSWORD": password,
            "BORG_REPO": str(self.store),
            "BORG_PASSPHRASE": password,
        }

    @abstractmethod
    def init(self) -> None: ...

    @abstractmethod
    def backup(self, source: Path, *, as_stream: bool) -> float:
        """Adds to `snapshots`, and returns the seconds that it took."""

    @abstractmethod
    def restore(self, snapshot: str, target: Path) -> float: ...

    @abstractmethod
    def printing(self, snapshot: str) -> list[str]:
        """The arguments that write a stream's snapshot to standard output."""

    def read(self, snapshot: str) -> float:
        """Restores a stream to /dev/null, and returns the seconds that it took."""
        return self.run(*self.printing(snapshot), output=Path(os.devnull))[0]

    def digest(self, snapshot: str) -> bytes:
        """The SHA-256 of what `read` throws away."""
        command = [str(self.program), *self.printing(snapshot)]
        with subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=self.environment
        ) as process:
            total = hashlib.sha256()
            while process.stdout and (block := process.stdout.read(1 << 20)):
                total.update(block)
        return total.digest()

    @contextmanager
    def running(self) -> Iterator[None]:
        yield

    def run(
        self,
        *arguments: str | Path,
        cwd: Path | None = None,
        stdin: Path | None = None,
        output: Path | None = None,
    ) -> tuple[float, str]:
        """Returns a command's seconds and its output."""
        command = [self.program, *arguments]
        output, errors = output or self.folder / "output", self.folder / "errors"
        with (stdin or Path(os.devnull)).open() as i, output.open("w") as o, errors.open("w") as e:
            start = time.perf_counter()
            with subprocess.Popen(
                command, stdin=i, stdout=o, stderr=e, cwd=cwd, env=self.environment
            ) as process:
                self.costs.peak_kib = max(self.costs.peak_kib, self.finish(process, errors))
            return time.perf_counter() - start, output.read_text()

    def finish(self, process: subprocess.Popen[bytes], errors: Path) -> int:
        """Waits for a process to succeed, and returns its peak resident memory in KiB."""
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != 0:
            sys.exit(f"{process.args!r} exited with {process.returncode}:\n{errors.read_text()}")
        self.costs.cpu_seconds += usage.ru_utime + usage.ru_stime
        return usage.ru_maxrss

    def stored_bytes(self) -> int:
        return bytes_under(self.store)


class Embedded(Tool):
    label = "sealstore, embedded"
    # The daemon's settings, where they are not the defaults.
    settings: tuple[str, ...] = ()
    mode, privacy = "enclave-encrypted", "exact"

    def __init__(self, program: Path, folder: Path) -> None:
        super().__init__(program, folder)
        self.tenant, self.identity = "first", folder / "first.identity"

    def init(self) -> None:
        kind = ["--mode", self.mode, "--privacy", self.privacy]
        self.run("init", "--store", self.store, *kind, *self.settings)
        self.become(self.tenant)

    def become(self, tenant: str) -> None:
        """Adds a tenant, and acts as it from now on."""
        self.tenant, self.identity = tenant, self.folder / f"{tenant}.identity"
        where = ["--store", str(self.store), *self.settings]
        self.run("tenant", "add", tenant, "--out", self.identity, *where)

    def where(self) -> list[str]:
        return ["--store", str(self.store), "--tenant", self.tenant, *self.settings]

    def upkeep(self, *command: str) -> None:
        self.run("--store", self.store, *self.settings, *command)

    @contextmanager
    def copied(self) -> Iterator[Self]:
        """The same tenant of a copy of the store, which must be closed."""

        def copy_file(source: str, target: str) -> None:
            # Containers never change, so the two can share them.
            is_shared = Path(source).is_relative_to(self.store / "containers")
            (os.link if is_shared else shutil.copy2)(source, target)

        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            for name in ("store", "keys", "cache"):
                shutil.copytree(self.folder / name, Path(folder, name), copy_function=copy_file)
            copy = type(self)(self.program, Path(folder))
            copy.settings, copy.tenant, copy.identity = self.settings, self.tenant, self.identity
            yield copy

    def stats(self) -> dict[str, int]:
        return dict(json.loads(self.run("--store", self.store, "--json", "stats")[1]))

    def backup(self, source: Path, *, as_stream: bool) -> float:
        command = [*self.where(), "--json", "backup", "--name", STREAM]
        if as_stream:
            seconds, output = self.run(*command, "-", stdin=source)
        else:
            seconds, output = self.run(*command, source.name, cwd=source.parent)
        saved = json.loads(output)
        self.snapshots.append(saved["id"])
        self.costs.bytes_sent += saved["bytes_sent"]
        return seconds

    def restore(self, snapshot: str, target: Path) -> float:
        return self.run(*self.where(), "restore", snapshot, target)[0]

    def printing(self, snapshot: str) -> list[str]:
        return [*self.where(), "cat", snapshot]


class Served(Embedded):
    label = "sealstore, daemon"
    # Unless it is None, clients go through a relay that makes a round trip take so long.
    round_trip_seconds: float | None = None

    def where(self) -> list[str]:
        return ["--server", self.url, "--identity", str(self.identity), "--allow-unshielded"]

    def upkeep(self, *command: str) -> None:
        self.run("--server", self.url, "--allow-unshielded", *command)

    def metric(self, name: str) -> float:
        """The sum of the running daemon's samples of this name."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self.metrics_url) as page:
            samples = (line.rsplit(" ", 1) for line in page.read().decode().splitlines())
            values = [float(each[1]) for each in samples if each[0].split("{")[0] == name]
        if not values:
            sys.exit(f"the daemon has no metric {name}")
        return sum(values)

    @contextmanager
    def running(self) -> Iterator[None]:
        serve = ["serve", "--store", str(self.store), "--listen", "127.0.0.1:0", "--json"]
        serve += ["--upkeep", "off", "--metrics", "127.0.0.1:0", *self.settings]
        log = self.folder / "log"
        start = time.perf_counter()
        with log.open("w") as errors:
            daemon = subprocess.Popen(
                [self.program, *serve], env=self.environment, stdout=subprocess.PIPE, stderr=errors
            )
        with daemon, ExitStack() as stack:
            try:
                line = daemon.stdout and daemon.stdout.readline()
                if not line:
                    sys.exit(f"the daemon did not start:\n{log.read_text()}")
                self.start_seconds, self.pid = time.perf_counter() - start, daemon.pid
                announcement = json.loads(line)
                self.metrics_url: str = announcement["metrics"]
                port = int(announcement["address"].rsplit(":", 1)[1])
                if self.round_trip_seconds is not None:
                    port = stack.enter_context(delayed(port, self.round_trip_seconds))
                self.url = f"https://127.0.0.1:{port}"
                yield
            finally:
                daemon.terminate()
            self.costs.daemon_peak_kib = max(self.costs.daemon_peak_kib, self.finish(daemon, log))


class Relayed(Served):
    label = "sealstore, relay at 0 ms"
    round_trip_seconds = 0.0


class Distant(Served):
    label = "sealstore, relay at 50 ms"
    round_trip_seconds = 0.05


class Simulated(Served):
    label = "sealstore, simulator"


def under_scheme(scheme: str) -> type[Served]:
    class Private(Served):
        label, privacy = f"sealstore, {scheme}", scheme

    return Private


class ClientEncrypted(Served):
    label, mode = "sealstore, client-encrypted", "client-encrypted"


class ClientCompressed(ClientEncrypted):
    label = "sealstore, client-encrypted and compressed"

    def init(self) -> None:
        super().init()
        self.run("--store", self.store, "encryption", "set", "--compress", "on")


class Restic(Tool):
    label = "restic"

    def init(self) -> None:
        self.run("init")

    def backup(self, source: Path, *, as_stream: bool) -> float:
        command = ["backup", "--json", "--quiet"]
        if as_stream:
            seconds, output = self.run(
                *command, "--stdin", "--stdin-filename", STREAM, stdin=source
            )
        else:
            seconds, output = self.run(*command, source.name, cwd=source.parent)
        self.snapshots.append(json.loads(output.splitlines()[-1])["snapshot_id"])
        return seconds

    def restore(self, snapshot: str, target: Path) -> float:
        return self.run("restore", snapshot, "--target", target)[0]

    def printing(self, snapshot: str) -> list[str]:
        return ["dump", snapshot, STREAM]


class Rustic(Tool):
    label = "rustic"

    def init(self) -> None:
        self.run("init")

    def backup(self, source: Path, *, as_stream: bool) -> float:
        command = ["backup", "--json", "--no-progress"]
        if as_stream:
            # Without --force, 0.11.4 takes a stream for unchanged and keeps the earlier content.
            command += ["--force", "--stdin-filename", STREAM, "-"]
            seconds, output = self.run(*command, stdin=source)
        else:
            seconds, output = self.run(*command, source.name, cwd=source.parent)
        self.snapshots.append(json.loads(output)["id"])
        return seconds

    def restore(self, snapshot: str, target: Path) -> float:
        return self.run("restore", "--no-progress", snapshot, target)[0]

    def printing(self, snapshot: str) -> list[str]:
        return ["dump", "--no-progress", f"{snapshot}:{STREAM}"]


class Borg(Tool):
    # Its default is lz4, where the other tools have zstd.
    label = "borg, zstd 3"

    def init(self) -> None:
        self.run("init", "--encryption", "repokey")

    def backup(self, source: Path, *, as_stream: bool) -> float:
        self.snapshots.append(f"::{len(self.snapshots)}")
        command = ["create", "--compression", "zstd,3", "--stdin-name", STREAM, self.snapshots[-1]]
        if as_stream:
            return self.run(*command, "-", stdin=source)[0]
        return self.run(*command, source.name, cwd=source.parent)[0]

    def restore(self, snapshot: str, target: Path) -> float:
        return self.run("extract", snapshot, cwd=target)[0]

    def printing(self, snapshot: str) -> list[str]:
        return ["extract", "--stdout", snapshot]


T = TypeVar("T", bound=Tool)


@contextmanager
def fresh(kind: type[T], program: Path, scratch: Path, *settings: str) -> Iterator[T]:
    """A tool with a new store. `settings` are for sealstore's daemon."""
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch.resolve()) as folder:
        tool = kind(program.resolve(), Path(folder))
        if isinstance(tool, Embedded):
            tool.settings = settings
        tool.init()
        yield tool
