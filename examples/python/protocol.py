"""The protocol's messages, compiled in memory from the .proto files, and the agent's one error."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import grpc

__all__ = ["AgentError", "authority", "require", "service", "session"]

if TYPE_CHECKING:
    from sealstore.v1 import authority_pb2 as authority
    from sealstore.v1 import service_pb2 as service
    from sealstore.v1 import session_pb2 as session
else:
    sys.path.append(str(Path(__file__).resolve().parents[2] / "proto"))
    authority = grpc.protos("sealstore/v1/authority.proto")
    service = grpc.protos("sealstore/v1/service.proto")
    session = grpc.protos("sealstore/v1/session.proto")


class AgentError(Exception):
    """Why the agent cannot go on, in one line."""


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise AgentError(otherwise)
