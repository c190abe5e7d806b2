"""Finds, sizes and compares the files that are backed up."""

import hashlib
import os
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

REFERENCE_SERIES = ["source", "binary", "database", "random"]
LARGE_SERIES = ["kernel", "postgres", "image"]


def series(corpus: Path, name: str) -> list[Path]:
    files = sorted((corpus / name).resolve().glob("[0-9]*"))
    if not files:
        sys.exit(
            f"{corpus / name} has no backups. Name the folder that holds the series' folders, "
            "and choose among them with --series; benches/corpus builds the usual ones"
        )
    return files


@contextmanager
def finished(target: Path) -> Iterator[Path]:
    """A file to write, which gets the name `target` only once it is whole."""
    partial = target.with_name(".partial")
    yield partial
    partial.rename(target)


def bytes_under(path: Path) -> int:
    files = (file for file in (path, *path.rglob("*")) if file.is_file() and not file.is_symlink())
    return sum(file.stat().st_size for file in files)


def digest(path: Path) -> bytes:
    """Covers a file's bytes; in a tree, also each entry's name, mode, owner and time."""
    if path.is_symlink():
        return os.fsencode(path.readlink())
    if path.is_file():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    total = hashlib.sha256()
    for entry in sorted(path.iterdir()):
        status = entry.lstat()
        facts = (entry.name, status.st_mode, status.st_uid, status.st_gid, status.st_mtime_ns)
        total.update(repr((facts, digest(entry))).encode())
    return total.digest()


def unpacked(archive: Path, folder: Path) -> Path:
    if not tarfile.is_tarfile(archive):
        sys.exit(f"{archive} is no tar file, so it cannot be unpacked")
    with tarfile.open(archive) as tar:
        tar.extractall(folder / archive.stem, filter="data")
    return folder / archive.stem
