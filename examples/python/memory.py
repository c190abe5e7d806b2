"""The newest state that this machine has seen of a store, by which a rollback shows."""

import os
import sqlite3
from dataclasses import replace
from pathlib import Path

from identity import Pins

MAX_WITNESSES = 16


class Memory:
    """One session's view. It is kept in SQLite, since runs may overlap."""

    def __init__(self, store: bytes) -> None:
        state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
        folder = Path(state, "sealstore-python")
        folder.mkdir(parents=True, exist_ok=True)
        self._database = sqlite3.connect(folder / f"{store.hex()}.sqlite")
        self._database.executescript(
            "create table if not exists headers(serial integer primary key, digest, owners);"
            "create table if not exists witnesses(witness primary key);"
        )
        rows = self._database.execute("select witness from witnesses limit ?", [MAX_WITNESSES])
        self.witnesses: list[bytes] = [witness for (witness,) in rows]

    def close(self) -> None:
        self._database.close()

    def tighten(self, pins: Pins) -> Pins:
        """Moves an identity's pins on to the newest header seen."""
        newest = "select * from headers where serial >= ? order by serial desc"
        if row := self._database.execute(newest, [pins.header]).fetchone():
            return replace(pins, header=row[0], header_digest=row[1], owners=row[2])
        return pins

    def keep_header(self, pins: Pins) -> None:
        with self._database as database:
            row = (pins.header, pins.header_digest, pins.owners)
            database.execute("insert or ignore into headers values (?, ?, ?)", row)

    def keep_witness(self, witness: bytes) -> None:
        """Replaces only the witnesses that this session presented or received."""
        with self._database as database:
            replaced = [(old,) for old in self.witnesses]
            database.executemany("delete from witnesses where witness = ?", replaced)
            database.execute("insert or ignore into witnesses values (?)", [witness])
        self.witnesses = [witness]
