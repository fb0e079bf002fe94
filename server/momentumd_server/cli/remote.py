"""Reaches a running cluster, for the commands that act on one."""

import os
from typing import Annotated, Any

from momentumd._connection import Connection
from momentumd._transport.blocking import run_now
from momentumd_server.cli.options import option, sharing

_DEFAULT_TARGET = "127.0.0.1:2222"
_CONNECT_TIMEOUT_S = 3.0  # Someone at a terminal wants to hear soon that nothing is there.


class Remote:
    def __init__(
        self,
        target: Annotated[
            str | None, option("--target", "Any task. Else TF_CONFIG, or 127.0.0.1:2222.", metavar="HOST:PORT")
        ] = None,
        timeout: Annotated[float, option("--timeout", "How long to wait for the cluster.", metavar="SECONDS")] = 30.0,
    ) -> None:
        self.connection = Connection(
            target or (None if "TF_CONFIG" in os.environ else _DEFAULT_TARGET), None, timeout, "auto"
        )
        run_now(self.connection.open(self.connection.deadline(min(timeout, _CONNECT_TIMEOUT_S))))

    def call(self, method: str, request: Any) -> Any:
        return run_now(self.connection.session.call(method, request, self.connection.deadline(None)))


with_remote = sharing(Remote, lambda remote: remote, failure_status=1)
