"""An identity file."""

import re
from dataclasses import dataclass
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
    header_digest: bytes | None = None


@dataclass(frozen=True, repr=False)
class Identity:
    """A tenant's credentials, as PEM."""

    path: Path
    key: bytes
    certificate: bytes
    outer_ca: bytes
    pins: Pins

    @classmethod
    def load(cls, path: Path) -> Self:
        try:
            text = path.read_text(encoding="utf-8")
            key, certificate, outer_ca = (pem.encode() + b"\n" for pem in PEM_BLOCK.findall(text))
            lines = dict(LINE.findall(text))
            pins = Pins(
                store=bytes.fromhex(lines["store"]),
                owners=bytes.fromhex(lines["owners"]),
                header=int(lines["header"]),
                shielded={"true": True, "false": False}[lines["shielded"]],
            )
        except (KeyError, ValueError):
            raise AgentError(f"{path} is no identity: `sealstore tenant add` makes one") from None
        return cls(path, key, certificate, outer_ca, pins)
