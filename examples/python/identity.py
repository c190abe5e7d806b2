"""An identity file, and what this machine has since learnt of its store."""

import json
import os
import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from protocol import AgentError

LINE = re.compile(r"^(\w+) = (\S+)$", re.MULTILINE)
PEM_BLOCK = re.compile(r"-----BEGIN [A-Z ]+-----\n[^-]+-----END [A-Z ]+-----")


@dataclass(frozen=True)
class Pins:
    """What a server must live up to."""

    store: bytes
    owners: bytes
    header: int
    shielded: bool
    witness: bytes = b""

    def newest(self) -> Self:
        """Moves the pins on to the last state that `remember` saw."""
        path = self._state_file()
        try:
            seen = json.loads(path.read_text())
            pins = replace(self, witness=bytes.fromhex(seen["witness"]))
            if seen["header"] > self.header:
                return replace(pins, header=seen["header"], owners=bytes.fromhex(seen["owners"]))
        except FileNotFoundError:
            return self
        except (KeyError, TypeError, ValueError):
            raise AgentError(f"{path} is damaged: delete it") from None
        return pins

    def remember(self) -> None:
        """Keeps the pins, so that a later run notices a rollback."""
        path = self._state_file()
        path.parent.mkdir(parents=True, exist_ok=True)
        seen = {"header": self.header, "owners": self.owners.hex(), "witness": self.witness.hex()}
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as file:
            json.dump(seen, file)
            file.flush()
            os.fsync(file.fileno())
        Path(file.name).replace(path)

    def _state_file(self) -> Path:
        folder = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
        return Path(folder, "sealstore-python", f"{self.store.hex()}.json")


@dataclass(frozen=True, repr=False)
class Identity:
    """A tenant's credentials, as PEM."""

    path: Path
    key: bytes
    certificate: bytes
    gate_certificate: bytes
    pins: Pins

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            text = path.read_text(encoding="utf-8")
            key, certificate, gate = (block.encode() + b"\n" for block in PEM_BLOCK.findall(text))
            lines = dict(LINE.findall(text))
            pins = Pins(
                store=bytes.fromhex(lines["store"]),
                owners=bytes.fromhex(lines["owners"]),
                header=int(lines["header"]),
                shielded={"true": True, "false": False}[lines["shielded"]],
            )
        except (KeyError, ValueError):
            raise AgentError(f"{path} is no identity: `sealstore tenant add` makes one") from None
        return cls(path, key, certificate, gate, pins)
