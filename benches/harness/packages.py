"""Real data, from PyPI."""

import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

WHEEL_FLAGS = [
    "--only-binary=:all:",
    "--python-version=3.11",
    "--platform=manylinux2014_x86_64",
]


@contextmanager
def download(requirement: str, flags: list[str]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "-qq", "--no-deps"]
        subprocess.run([*pip, "-d", folder, *flags, requirement], check=True)
        yield next(Path(folder).iterdir())


def wheel_to_tar(source: Path, target: Path, day: int) -> None:
    """Unpacks a wheel into a tar file, whose members all date from `day`."""
    with zipfile.ZipFile(source) as wheel, tarfile.open(target, "w") as tar:
        for member in sorted(wheel.infolist(), key=lambda m: m.filename):
            if not member.is_dir():
                entry = tarfile.TarInfo(member.filename)
                entry.size, entry.mtime = member.file_size, 1_700_000_000 + day * 86_400
                tar.addfile(entry, wheel.open(member))
