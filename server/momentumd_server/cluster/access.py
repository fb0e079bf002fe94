"""Who is calling, and what they may do. Every service and lane sets the caller before it does anything else."""

import os
from collections.abc import Iterable
from contextvars import ContextVar
from dataclasses import dataclass

from momentumd_common.credentials import AUTHORIZATION_KEY
from momentumd_common.errors import PermissionDenied, Unauthenticated
from momentumd_protos.v1.request_pb2 import Op, Request
from momentumd_protos.v1.rounds_pb2 import RoundOp
from momentumd_server.config.security import Role, Security, digest_of

# A reader may call these; any other method needs a writer.
READER_METHODS = frozenset(
    {"Hello", "GetTaskStatus", "OfferLanes", "ReportFallback", "ListNames", "ListBackupParts", "ReadBackupPart"}
    | {"GetCluster", "ListDevices", "GetStatus", "ListObjects", "Probe", "ListBackups", "ReadBackup"}
    | {"ReadVariable", "Gather", "Attend", "Freeze", "ListRules"}
    | {"Execute", "ExecuteStream", "Forward", "ForwardStream", "Open", "Step"}  # These check what is asked of them.
)


@dataclass(frozen=True, slots=True)
class Caller:
    security: Security
    digest: bytes | None

    def role(self) -> Role:
        """Looked up at every request, so a token that is withdrawn stops working on open connections too."""
        if not self.security.files.tokens:
            return Role.WRITER
        if self.digest is None:
            raise Unauthenticated("this cluster needs a token; pass token=, or set MOMENTUMD_TOKEN_FILE", "NO_TOKEN")
        if self.digest not in self.security.roles:
            raise Unauthenticated("the token is not one of this cluster's", "BAD_TOKEN")
        return self.security.roles[self.digest]


# Not set in the daemon's own chores, which need no permission.
CALLER: ContextVar[Caller | None] = ContextVar("caller", default=None)


def enter_call(security: Security, method: str, metadata: Iterable[tuple[str, str]]) -> None:
    scheme, _, token = next((value for key, value in metadata if key == AUTHORIZATION_KEY), "").partition(" ")
    CALLER.set(caller := Caller(security, digest_of(token.strip()) if scheme.lower() == "bearer" else None))
    if caller.role() is not Role.WRITER and method not in READER_METHODS:
        require_writer(f"call {method}")


def is_owner(user: int | None) -> bool:
    return user in (os.geteuid(), 0)


def require_owner(user: int | None) -> None:
    """For a daemon that is `owner_only`."""
    if not is_owner(user):
        caller = "a caller whose user is unknown" if user is None else f"user {user}"
        raise PermissionDenied(
            f"this daemon admits only its own user ({os.geteuid()}) and root, not {caller}. To let others in, start it "
            "with --token-file and give them a token; or with --insecure, which admits every user of this machine",
            "OTHER_USER",
        )


def require_writer(action: str) -> None:
    if (caller := CALLER.get()) and caller.role() is not Role.WRITER:
        raise PermissionDenied(f"a read-only token cannot {action}", "READ_ONLY")


def _only_reads(op: Op) -> bool:
    return op.kind == Op.READ or (op.kind == Op.ROUND and op.round.action == RoundOp.LOOK)


def check_request(request: Request) -> None:
    if (caller := CALLER.get()) and caller.role() is not Role.WRITER and not all(map(_only_reads, request.ops)):
        require_writer("change an object")
