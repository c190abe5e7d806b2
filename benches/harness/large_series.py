"""Series that are large enough for start-up not to count, made with the system's own programs."""

import lzma
import os
import pwd
import shutil
import subprocess
import sys
import tempfile
from functools import cmp_to_key
from pathlib import Path

from .files import finished
from .packages import WHEEL_FLAGS, download, wheel_to_tar

KERNEL_PACKAGES = ["linux-source-6.1", "linux-source-6.12"]
POSTGRES_BACKUPS, POSTGRES_SCALE, POSTGRES_TRANSACTIONS = 6, 15, 20_000
IMAGE_BYTES = 1 << 30
IMAGE_FILES = ["1.13.0", "1.13.1", "1.14.0", "1.14.1", "1.15.0"]


def run(*command: str | Path, cwd: Path | None = None, user: int | None = None) -> str:
    """Returns a command's output, and exits with its errors if it fails."""
    try:
        done = subprocess.run(
            command, cwd=cwd, user=user, capture_output=True, text=True, check=False
        )
    except FileNotFoundError:
        sys.exit(f"this series needs the program {command[0]}")
    if done.returncode != 0:
        sys.exit(f"{command[0]} exited with {done.returncode}:\n{done.stderr}")
    return done.stdout


def kernel(out: Path) -> None:
    """Every version of Debian's sources of Linux 6.1 and 6.12 that apt offers, oldest first."""
    listing = run("apt-cache", "madison", *KERNEL_PACKAGES).splitlines()
    rows = [[cell.strip() for cell in line.split("|")] for line in listing]
    packages = {version: name for name, version, origin in rows if origin.endswith("Packages")}
    if not packages:
        sys.exit(f"apt offers none of {KERNEL_PACKAGES}; run apt-get update on Debian 12 or 13")

    def order(first: str, second: str) -> int:
        is_older = ["dpkg", "--compare-versions", first, "lt", second]
        return -1 if subprocess.run(is_older, check=False).returncode == 0 else 1

    versions = sorted(packages, key=cmp_to_key(order))
    targets = [out / f"{n:02}-linux-{version}.tar" for n, version in enumerate(versions)]
    if others := sorted(set(out.glob("[0-9]*")) - set(targets)):
        sys.exit(f"apt no longer offers {others[0].name}; keep the series, or delete {out}")
    for version, target in zip(versions, targets, strict=True):
        if target.exists():
            continue
        with tempfile.TemporaryDirectory() as folder, finished(target) as partial:
            run("apt-get", "download", f"{packages[version]}={version}", cwd=Path(folder))
            run("dpkg-deb", "--extract", next(Path(folder).iterdir()), folder)
            packed = Path(folder, "usr/src", f"{packages[version]}.tar.xz")
            with lzma.open(packed) as tar, partial.open("wb") as file:
                shutil.copyfileobj(tar, file)


def postgres(out: Path) -> None:
    """Base backups of one pgbench database, with a round of transactions before each."""
    targets = [out / f"{n:02}-base.tar" for n in range(POSTGRES_BACKUPS)]
    if targets[-1].exists():
        return
    programs = Path(run("pg_config", "--bindir").strip())
    # PostgreSQL refuses to run as root.
    user = pwd.getpwnam("nobody").pw_uid if os.geteuid() == 0 else None
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, -1 if user is None else user, -1)

        def call(program: str, *arguments: str) -> None:
            run(programs / program, *arguments, cwd=Path(folder), user=user)

        call("initdb", "--no-sync", "data")
        # It listens only on a socket in its own folder.
        settings = f"-k {folder} -c listen_addresses= -c fsync=off"
        call("pg_ctl", "start", "-D", "data", "-l", "log", "-o", settings)
        try:
            call("pgbench", "-h", folder, "-i", "-s", str(POSTGRES_SCALE), "postgres")
            for n, target in enumerate(targets):
                call("pgbench", "-h", folder, "-t", str(POSTGRES_TRANSACTIONS), "postgres")
                options = ["--format=tar", "--wal-method=none", "--checkpoint=fast", "--no-sync"]
                call("pg_basebackup", "-h", folder, "-D", str(n), *options)
                with finished(target) as partial:
                    shutil.move(Path(folder, str(n), "base.tar"), partial)
        finally:
            call("pg_ctl", "stop", "-D", "data")


def image(out: Path) -> None:
    """An ext4 image of 1 GiB, which gains a SciPy build each time and ends up half empty."""
    targets = [out / f"{n:02}-ext4.img" for n in range(len(IMAGE_FILES))]
    if targets[-1].exists():
        return
    with tempfile.TemporaryDirectory() as folder:
        live = Path(folder, "live")
        run("mkfs.ext4", "-q", live, f"{IMAGE_BYTES >> 10}k")
        for n, (version, target) in enumerate(zip(IMAGE_FILES, targets, strict=True)):
            with download(f"scipy=={version}", WHEEL_FLAGS) as wheel:
                wheel_to_tar(wheel, Path(folder, "build"), day=n)
            run("debugfs", "-w", "-R", f"write build {version}.tar", live, cwd=Path(folder))
            with finished(target) as partial:
                shutil.copyfile(live, partial)
